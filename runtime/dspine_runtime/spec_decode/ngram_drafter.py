"""A drafter with no model, which proposes what followed the request's latest tokens where they occurred before."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dspine_plugins.ngram import MATCH_LENGTHS, NgramMatch
from dspine_runtime.batch.request_states import Batch, RequestStates

from .calibration import Calibration, ngram_features
from .drafter import TargetHiddenStates, Tree
from .tree_builder import Drafting, match_ngrams


class NgramDrafter:
    """It proposes one chain for each request, and owns the `Calibration` that scores the chain's tokens."""

    target_layer_ids = ()
    kv_caches: Tensor | None = None

    def __init__(self, drafting: Drafting, device: torch.device) -> None:
        self.depth = drafting.max_draft_tokens
        self.calibration = Calibration(depth=0, k=0, ngram_len=self.depth, device=device, learns=drafting.calibrate)
        self._parents = torch.arange(-1, self.depth, dtype=torch.int32, device=device).clamp(min=0)

    def update_context(self, state: RequestStates, hidden_states: TargetHiddenStates) -> None:
        """The only context is the request's tokens, which `state` already holds."""

    def propose(self, state: RequestStates, batch: Batch, useful_depth: int) -> Tree:
        match = self._find_match(state, batch)
        has_match = match.cases % MATCH_LENGTHS > 0
        copy_probs = match.copy_probs.where(has_match, 0)
        scores = F.pad(copy_probs.log().cumsum(1), (1, 0))
        tokens = torch.cat((batch.anchors[:, None], match.tokens), 1)
        calibration_features = partial(ngram_features, match) if self.calibration.learns else None
        return Tree(tokens, self._parents.expand_as(tokens), scores, calibration_features=calibration_features)

    def _find_match(self, state: RequestStates, batch: Batch) -> NgramMatch:
        """The search expects a draft model's candidate tokens. There is no such model, so -1 stands in for them."""
        candidates = batch.anchors.new_full((len(batch.anchors), 1, 1), -1)
        edges = torch.zeros_like(candidates[..., None], dtype=torch.float32)
        return match_ngrams(state, batch, candidates, edges, self.calibration, self.depth)
