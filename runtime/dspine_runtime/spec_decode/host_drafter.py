"""A drafter for chains that the host supplies, such as those from a remote draft server."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from dspine_runtime.batch.request_states import Batch, RequestStates
from dspine_runtime.core.limits import Limits
from dspine_runtime.utils.device import upload

from .calibration import Calibration
from .drafter import TargetHiddenStates, Tree

_LOG_PROBABILITY_A_STEP = -0.3  # The host gives no scores, so each draft is taken to be accepted three times in four.


class HostDrafter:
    """It owns one chain for each request index. It has no model, and so no KV cache."""

    target_layer_ids = ()
    kv_caches: Tensor | None = None
    calibration: Calibration | None = None

    def __init__(self, depth: int, limits: Limits, device: torch.device) -> None:
        self.depth = depth
        # Column 0 holds the number of nodes in the chain, and the others hold its drafts.
        self._chains = torch.zeros(limits.max_batch_size + 1, depth + 1, dtype=torch.int32, device=device)
        self._nodes = torch.arange(depth + 1, dtype=torch.int32, device=device)

    def set_drafts(self, state: RequestStates, drafts: Mapping[int, Sequence[int]]) -> None:
        """Store the chains that the next round will verify, by request index."""
        padded = [[len(chain) + 1, *chain, *[0] * (self.depth - len(chain))] for chain in drafts.values()]
        req_indices = upload([*drafts], state.device)
        chains = upload(padded, state.device)
        self._chains[req_indices] = chains
        state.max_tree_sizes[req_indices] = chains[:, 0]

    def update_context(self, state: RequestStates, hidden_states: TargetHiddenStates) -> None:
        """There is no context to update."""

    def propose(self, state: RequestStates, batch: Batch, useful_depth: int) -> Tree:
        chains = self._chains[batch.req_indices]
        tokens = batch.anchors[:, None].where(self._nodes == 0, chains)
        parents = (self._nodes - 1).clamp(min=0).expand_as(tokens)
        scores = (_LOG_PROBABILITY_A_STEP * self._nodes).where(self._nodes < chains[:, :1], -torch.inf)
        return Tree(tokens, parents, scores)
