"""Building draft trees from a drafter's candidates and their transition logits."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dspine_plugins.edges import score_edges
from dspine_plugins.ngram import NgramMatch, find_ngram_match
from dspine_plugins.select import select_tree
from dspine_runtime.batch.request_states import Batch, RequestStates
from dspine_runtime.checkpoints.drafters.lm import MAX_DEPTH, LMDraftConfig
from dspine_runtime.checkpoints.drafters.registry import DraftConfig
from dspine_runtime.core.round_shapes import RoundShapes

from .calibration import Calibration
from .drafter import Tree


@dataclass(frozen=True)
class Drafting:
    """The options of `LLM` that shape its draft trees, after their defaults have been resolved."""

    speculation: str = "off"
    max_draft_tokens: int = 0
    draft_precision: str | None = None
    copy_drafts: bool = False  # This adds n-gram (prompt-lookup) drafts.
    calibrate: bool = False

    @property
    def shapes(self) -> RoundShapes:
        return RoundShapes(self.max_draft_tokens + 1, adaptive=self.speculation == "auto")


class TreeBuilder:
    """Turns a drafter's logits into acceptance probabilities, adds n-gram drafts, and keeps the likeliest nodes.

    It owns the `Calibration` that gives those probabilities.
    """

    def __init__(self, config: DraftConfig, drafting: Drafting, device: torch.device) -> None:
        self.num_nodes = drafting.max_draft_tokens + 1
        self._chain = drafting.speculation == "chain"
        self._ngram_len = drafting.max_draft_tokens if drafting.copy_drafts else 0
        if isinstance(config, LMDraftConfig):
            # A language model's next pass is padded to the longest path that a round can accept, so that is bounded.
            self._ngram_len = min(self._ngram_len, MAX_DEPTH)
        self.depth = max(config.depth, self._ngram_len)
        self.calibration = Calibration(
            config.depth, config.candidates, self._ngram_len, device, learns=drafting.calibrate
        )

    def build(
        self,
        state: RequestStates,
        batch: Batch,
        candidates: Tensor,
        transitions: Tensor,
        confidence: Tensor | None = None,
    ) -> Tree:
        """Build a tree for each request.

        `candidates` [requests, depth, k] holds the k tokens that may appear at each depth. `transitions`
        [requests, depth, k, k] holds the logit of each candidate (last axis) after each candidate of the depth before.
        """
        edges, features = self._score_edges(state, batch, candidates, transitions, confidence)
        match = None
        ngram_inputs: tuple[Tensor | None, ...] = (None, None, None, None)
        if self._ngram_len:
            match = match_ngrams(state, batch, candidates, edges, self.calibration, self._ngram_len)
            ngram_inputs = (match.tokens, match.candidate_indices, match.draft_probs, match.copy_probs)
        tokens, parents, scores = select_tree(
            edges, candidates, batch.anchors, *ngram_inputs, nodes=self.num_nodes, chain=self._chain
        )
        calibration_features = None
        if self.calibration.learns:
            calibration_features = partial(self.calibration.collect_features, candidates, features, match)
        return Tree(tokens, parents, scores, transitions, calibration_features)

    def best_child(self, state: RequestStates, batch: Batch, candidates: Tensor, logits: Tensor) -> Tensor:
        """Return the index of the anchor's child that `build` would rank first. Both tensors are [requests, k]."""
        transitions = logits[:, None, None].expand(-1, -1, logits.shape[1], -1)
        edges, _ = self._score_edges(state, batch, candidates[:, None], transitions, None)
        return edges[:, 0, 0].argmax(-1)

    def _score_edges(
        self, state: RequestStates, batch: Batch, candidates: Tensor, transitions: Tensor, confidence: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return score_edges(
            transitions,
            confidence,
            candidates,
            batch.context_lens,
            batch.req_indices,
            self.calibration.weights,
            state.sampling_metadata,
            state.seeds,
            state.bias,
            state.counts,
            state.prompt_mask,
        )


def match_ngrams(
    state: RequestStates, batch: Batch, candidates: Tensor, edges: Tensor, calibration: Calibration, draft_len: int
) -> NgramMatch:
    """Find each request's n-gram draft, and where its tokens are among a drafter's `candidates`."""
    fields = find_ngram_match(
        edges,
        candidates,
        batch.context_lens,
        batch.req_indices,
        state.tokens,
        state.sampling_metadata,
        calibration.copy_probs,
        draft_len=draft_len,
    )
    return NgramMatch(*fields)
