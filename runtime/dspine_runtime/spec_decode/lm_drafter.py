"""A small language model as the drafter. It drafts a chain, one pass for each token, with runners-up as branches."""

import torch
from torch import Tensor

from dspine_plugins.operator import is_traced
from dspine_plugins.top_k import top_k
from dspine_runtime.batch.kv_cache import allocate_kv_caches
from dspine_runtime.batch.request_states import Batch, RequestStates
from dspine_runtime.checkpoints.drafters.lm import MAX_DEPTH, LMDraftConfig
from dspine_runtime.core.limits import Limits
from dspine_runtime.layers.attention_metadata import tree_metadata
from dspine_runtime.models.causal_lm import CausalLM

from .drafter import TargetHiddenStates, Tree
from .tree_builder import TreeBuilder

_MAX_DEFERRED_TOKENS = 16
"""On the CPU a pass over one token costs about as much as one over several, so plain rounds' tokens are batched."""
LAG = MAX_DEPTH + 1 + _MAX_DEFERRED_TOKENS
"""The drafter's KV cache is never more than this many tokens behind the target's."""


class LMDrafter:
    """The `Drafter` for a causal language model. It owns the model's KV cache, and knows how far each request fills it.

    The tokens that a round emits enter that cache in the first pass of the next round, which has to run for the anchor
    anyway.
    """

    target_layer_ids = ()

    def __init__(
        self, config: LMDraftConfig, model: CausalLM, tree_builder: TreeBuilder, limits: Limits, vocabulary: int
    ) -> None:
        """`vocabulary` is the target's size. The two models may pad the same tokenizer to different sizes."""
        self.config = config
        self.model = model
        self.tree_builder = tree_builder
        self.depth = tree_builder.depth
        self.calibration = tree_builder.calibration if tree_builder.calibration.learns else None
        self.kv_caches = allocate_kv_caches(config.decoder, limits.pages, limits.page_size, model.embedding)
        self.fixed_shapes = self.kv_caches.is_cuda or is_traced(self.kv_caches)
        """CUDA graphs need tensor shapes that do not depend on the data, so on a GPU every pass is padded."""
        self._limits = limits
        self._vocabulary = min(vocabulary, config.decoder.vocabulary)
        self._layer_kv_caches = self.kv_caches.unbind()
        self._num_cached = torch.zeros(limits.max_batch_size + 1, dtype=torch.int32, device=self.kv_caches.device)
        """For each request index, this counts the tokens in the drafter's KV cache."""

    def update_context(self, state: RequestStates, hidden_states: TargetHiddenStates) -> None:
        """Prefill along with the target, and keep up during rounds with no drafts."""
        if hidden_states.prompt:
            tokens, attn_metadata = hidden_states.prompt
            self.model(tokens.clamp(max=self._vocabulary - 1), attn_metadata, self._layer_kv_caches, ())
            query_lens = attn_metadata.query_ranges.diff()[:, 0]
            self._num_cached[hidden_states.req_indices] = attn_metadata.context_lens + query_lens
        elif hidden_states.idle:
            batch = state.gather(hidden_states.req_indices)
            num_cached = self._num_cached[batch.req_indices]
            # With fixed shapes, every plain round caches one token. Otherwise the tokens wait until there are many.
            num_missing = (batch.context_lens - num_cached).clamp(0, 1 if self.fixed_shapes else LAG)
            if self.fixed_shapes or num_missing.max() >= _MAX_DEFERRED_TOKENS:
                self._catch_up(state, batch, num_cached, num_missing, max_query_len=1)

    def propose(self, state: RequestStates, batch: Batch, useful_depth: int) -> Tree:
        running = state.remaining[batch.req_indices] > 0
        max_query_len = self.depth + 1 if self.fixed_shapes else LAG + 1
        seq_lens = batch.context_lens + 1
        num_missing = (seq_lens - self._num_cached[batch.req_indices]).clamp(1, max_query_len).where(running, 0)
        hidden = self._catch_up(state, batch, seq_lens - num_missing, num_missing, max_query_len)

        k = self.config.candidates
        candidate_indices = torch.arange(k, device=running.device)
        chain_index = torch.zeros_like(batch.req_indices)  # This says which candidate the chain took last.
        candidates = []
        transitions = []
        for step in range(1, self.config.depth + 1):
            logits = self.model.head(hidden)[:, : self._vocabulary]
            ids = top_k(logits, k=k)
            candidate_logits = logits.gather(1, ids.long()).float()
            candidates.append(ids)
            # The model has seen only the chain's token, so the children of every other parent get equal logits.
            on_chain = candidate_indices == chain_index[:, None]
            transitions.append(candidate_logits[:, None].where(on_chain[..., None], 0))
            if step < self.config.depth:
                positions = batch.context_lens + step
                at_parent = batch._replace(context_lens=positions - 1)
                chain_index = self.tree_builder.best_child(state, at_parent, ids, candidate_logits)
                fits = running & (positions < self._limits.capacity)
                hidden = self._forward(ids.gather(1, chain_index[:, None]), batch, positions, fits.int())
        return self.tree_builder.build(state, batch, torch.stack(candidates, 1), torch.stack(transitions, 1))

    def _catch_up(
        self, state: RequestStates, batch: Batch, starts: Tensor, query_lens: Tensor, max_query_len: int
    ) -> Tensor:
        """Run `_forward` on `query_lens` of each request's committed tokens, beginning at `starts`."""
        width = max_query_len if self.fixed_shapes else max(int(query_lens.max()), 1)
        positions = starts[:, None] + torch.arange(width, device=starts.device)
        tokens = state.tokens[batch.req_indices[:, None], positions.clamp(max=self._limits.capacity)]
        num_cached = self._num_cached[batch.req_indices]
        self._num_cached[batch.req_indices] = torch.where(query_lens > 0, starts + query_lens, num_cached)
        return self._forward(tokens, batch, starts, query_lens)

    def _forward(self, tokens: Tensor, batch: Batch, starts: Tensor, query_lens: Tensor) -> Tensor:
        """Cache the first `query_lens` of each request's `tokens`, and return the last one's final hidden state."""
        chain_parents = (torch.arange(tokens.shape[1], dtype=torch.int32, device=tokens.device) - 1).clamp(min=0)
        trees = tree_metadata(
            tokens.clamp(max=self._vocabulary - 1),
            chain_parents.expand_as(tokens),
            query_lens,
            starts,
            batch.req_indices,
            batch.page_table,
            num_tokens=tokens.numel() if self.fixed_shapes else max(int(query_lens.sum()), 1),
            page_size=self._limits.page_size,
        )
        hidden, _ = self.model(trees.tokens, trees.attn_metadata, self._layer_kv_caches, ())
        last_tokens = (trees.attn_metadata.query_ranges[:, 1] - 1).clamp(min=0)
        return hidden[last_tokens]
