"""The interface between a round and a drafter."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dspine_plugins.attention import AttentionMetadata
from dspine_runtime.batch.request_states import Batch, RequestStates

from .calibration import Calibration


class Tree(NamedTuple):
    """One draft tree for each request.

    Node 0 is the anchor, the request's newest token. A parent comes before its children, so the first n nodes are a
    tree for any n.
    """

    tokens: Tensor
    """[requests, nodes] holds the token of each node."""
    parents: Tensor
    """[requests, nodes] holds the index of each node's parent. The anchor is its own parent."""
    scores: Tensor
    """[requests, nodes] holds the log-probability that each node is accepted. No node scores above an earlier one."""
    logits: Tensor | None = None
    """[requests, ...] holds the draft model's output. If it is not finite, the tree is valid but a poor guess."""
    calibration_features: Callable[[Tensor], Tensor] | None = None
    """Given the tokens that the round emitted, this returns the input of `Calibration.learn` for each request."""

    @classmethod
    def without_drafts(cls, anchors: Tensor) -> "Tree":
        """Make the trees of plain decoding, which hold only the anchors."""
        zeros = torch.zeros_like(anchors)[:, None]
        return cls(tokens=anchors[:, None], parents=zeros, scores=zeros.float())


class TargetHiddenStates(NamedTuple):
    """What a drafter is told about one forward pass of the target."""

    aux_hidden_states: list[Tensor]
    """There is one [tokens, hidden] tensor for each of the drafter's `target_layer_ids`."""
    positions: Tensor
    """[tokens] holds each token's position in its sequence."""
    slot_mapping: Tensor
    """[tokens] holds each token's slot in the drafter's KV cache. Rejected drafts map to the null page."""
    req_indices: Tensor
    """[requests] says which requests took part."""
    idle: bool = False
    """This is True after a round in which this drafter did not draft."""
    prompt: tuple[Tensor, AttentionMetadata] | None = None
    """After a prefill pass, this holds the pass's token ids and its attention metadata."""


class Drafter(Protocol):
    """Proposes draft trees. It owns its model and its KV cache, if it has any."""

    @property
    def depth(self) -> int:
        """The greatest depth of any node that it proposes."""

    @property
    def target_layer_ids(self) -> Sequence[int]:
        """The target's layers whose hidden states `update_context` needs."""

    @property
    def kv_caches(self) -> Tensor | None:
        """The drafter's KV cache, [layers, pages, page size, ...], or None if it keeps none."""

    @property
    def calibration(self) -> Calibration | None:
        """The model that learns from `Tree.calibration_features`, or None if the drafter learns nothing."""

    def update_context(self, state: RequestStates, hidden_states: TargetHiddenStates, /) -> None:
        """Take in the tokens that the target has just processed. This is called after every prefill pass and round."""

    def propose(self, state: RequestStates, batch: Batch, useful_depth: int, /) -> Tree:
        """Draft a tree for each request. The drafter may save work by guessing no further than `useful_depth`.

        On a GPU this is captured in a CUDA graph, so it must not synchronise.
        """
