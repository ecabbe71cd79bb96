"""The two passes that advance requests: the speculative round, and prefill."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dspine_plugins.accept import MAX_NODES, AcceptCounts, accept
from dspine_plugins.attention import AttentionMetadata
from dspine_plugins.commit import commit_path
from dspine_plugins.pack import NULL_PAGE
from dspine_plugins.sample import Adjustments, sample
from dspine_runtime.batch.kv_cache import KVCache
from dspine_runtime.batch.request_states import Batch, RequestStates
from dspine_runtime.core.limits import Limits
from dspine_runtime.core.round_shapes import RoundShape, SamplerMode
from dspine_runtime.core.scheduler_output import PrefillChunk
from dspine_runtime.layers.attention_metadata import tree_metadata
from dspine_runtime.models.causal_lm import CausalLM
from dspine_runtime.spec_decode.drafter import Drafter, TargetHiddenStates, Tree
from dspine_runtime.utils.device import upload
from dspine_runtime.utils.nvtx import nvtx_range

from .grammar_mask import GrammarMasker
from .output_layout import AcceptResult, OutputLayout
from .prefill_batch import PrefillBatch, pack_chunks, shape_of
from .token_budget import cut_by_price, share_token_budget


class PackedTokens(NamedTuple):
    """The nodes of every request's tree, laid back to back. Each is a token at which the target samples."""

    tokens: Tensor  # [tokens]
    parents: Tensor  # [tokens]: the index of each node's parent. A root is its own parent.
    positions: Tensor  # [tokens]
    token_to_req: Tensor  # [tokens]: the request index of each node.
    slot_mapping: Tensor  # [tokens]: where each node's keys and values were written.
    query_ranges: Tensor  # [requests, 2]: the first node of each request, and the one after its last.
    req_indices: Tensor  # [requests]
    nodes: int = 1  # The most nodes that any tree can have.


class Trace(NamedTuple):
    """What verification leaves behind for the commit."""

    aux_hidden_states: list[Tensor]  # The target's hidden states at the layers that the drafter reads.
    recurrent_log: Tensor | None  # What each node wrote in a hybrid model's recurrent layers.


class RoundExecutor:
    """It owns the models, their KV caches and the requests' state on the device, and runs passes over them.

    It works only on tensors, and never waits for the device unless a grammar or `draft_prices` needs the host. So a
    whole round can be captured in a CUDA graph.
    """

    def __init__(
        self, target: CausalLM, drafter: Drafter | None, limits: Limits, ngram_drafter: Drafter | None = None
    ) -> None:
        """`ngram_drafter` stands in for `drafter` in the rounds that are `ngram_only`."""
        self.target = target
        self.drafter = drafter
        self.ngram_drafter = ngram_drafter
        self.limits = limits
        self.depth = drafter.depth if drafter else 0
        self._target_layer_ids = drafter.target_layer_ids if drafter else ()
        device = target.embedding.device
        vocabulary = target.config.vocabulary
        self.cache = KVCache(target.config, limits, target.embedding)
        self.state = RequestStates(limits, vocabulary, self.depth + 1, device)
        most_tokens = limits.max_round_tokens or limits.max_batch_size * (MAX_NODES if drafter else 1)
        self.grammar_masker = GrammarMasker(most_tokens, vocabulary, self.depth, device)

    def round(self, req_indices: Tensor, shape: RoundShape, draft_prices: np.ndarray | None = None) -> Tensor:
        """Advance some requests by one or more tokens each. `OutputLayout` describes the result."""
        output_layout = self.output_layout(shape.nodes, shape.sampler_mode, shape.ngram_only)
        device = self.state.device
        with nvtx_range("draft", device):
            batch = self.state.gather(req_indices)
            tree = self.draft(batch, shape)
        with nvtx_range("select", device):
            packed, attn_metadata = self.select(tree, batch, shape, draft_prices)
        with nvtx_range("verify", device):
            logits, trace = self.verify(packed, attn_metadata)
        with nvtx_range("accept", device):
            accepted = self.accept(logits, packed, output_layout, shape.guided)
        with nvtx_range("commit", device):
            self.commit(accepted, packed, trace, shape.ngram_only)
            return output_layout.write(accepted, logits, tree)

    def draft(self, batch: Batch, shape: RoundShape) -> Tree:
        """Guess a tree of continuations for each request. A plain round's tree is only its root."""
        drafter = self.drafter_for(shape.ngram_only)
        if not drafter or shape.nodes == 1:
            return Tree.without_drafts(batch.anchors)
        if self.limits.window:
            batch = batch._replace(page_table=self.state.draft_table[batch.req_indices])
        tree = drafter.propose(self.state, batch, shape.useful_depth)
        return self.grammar_masker.prune_and_jump_forward(tree) if shape.guided else tree

    def select(
        self, tree: Tree, batch: Batch, shape: RoundShape, draft_prices: np.ndarray | None = None
    ) -> tuple[PackedTokens, AttentionMetadata]:
        """Spend the token budget on the likeliest nodes of any request, and pack them for the target."""
        sizes = batch.max_tree_sizes.clamp(max=shape.nodes)
        num_tokens = shape.num_tokens
        if shape.nodes > 1 and draft_prices is not None:
            sizes, num_tokens = cut_by_price(tree.scores, sizes, draft_prices)
        elif shape.nodes > 1 and num_tokens < shape.requests * shape.nodes:
            sizes = share_token_budget(tree.scores, sizes, num_tokens)

        tokens, parents, token_to_req, slot_mapping, attn_metadata = tree_metadata(
            tree.tokens,
            tree.parents,
            sizes,
            batch.context_lens,
            batch.req_indices,
            batch.page_table,
            num_tokens=num_tokens,
            page_size=self.limits.page_size,
        )
        positions = attn_metadata.positions
        query_ranges = attn_metadata.query_ranges
        if shape.guided:
            self.grammar_masker.read_trees(tokens, parents, query_ranges)
        packed = PackedTokens(
            tokens, parents, positions, token_to_req, slot_mapping, query_ranges, batch.req_indices, shape.nodes
        )
        return packed, attn_metadata

    def verify(self, packed: PackedTokens, attn_metadata: AttentionMetadata) -> tuple[Tensor, Trace]:
        """Run the target once over every node, and return the logits after each."""
        caches, recurrent_log = self.cache.by_layer(packed.req_indices, packed.parents, packed.nodes)
        hidden, aux_hidden_states = self.target(packed.tokens, attn_metadata, caches, self._target_layer_ids)
        return self.target.head(hidden), Trace(aux_hidden_states, recurrent_log)

    def accept(
        self, logits: Tensor, packed: PackedTokens, output_layout: OutputLayout, guided: bool = False
    ) -> AcceptResult:
        """Sample the target's token after every node, and follow each tree for as long as a child holds that token."""
        state = self.state
        allowed = self.grammar_masker.bitmask(len(logits)) if guided else None
        adjustments: tuple[Tensor, ...] = ()
        if output_layout.sampler_mode is SamplerMode.FULL:
            adjustments = Adjustments(
                packed.tokens, packed.parents, state.bias, state.counts, state.prompt_mask, state.stop_mask
            )
        target_token_ids = sample(
            logits,
            packed.positions,
            packed.token_to_req,
            state.sampling_metadata,
            state.seeds,
            allowed,
            *adjustments,
            greedy=output_layout.sampler_mode is SamplerMode.GREEDY,
        )
        path, tokens, accept_counts = accept(
            target_token_ids,
            packed.tokens,
            packed.parents,
            packed.query_ranges,
            packed.req_indices,
            state.remaining,
            state.stop_mask,
            steps=output_layout.steps,
        )
        state.advance(packed.req_indices, tokens, accept_counts)
        return AcceptResult(path, tokens, accept_counts)

    def commit(self, accepted: AcceptResult, packed: PackedTokens, trace: Trace, ngram_only: bool = False) -> None:
        """Move the accepted nodes' keys and values into sequence order, and bring the drafter's cache up to date.

        The drafter is kept up to date in plain rounds too, so that it can resume at any time.
        """
        if not self.drafter:
            return
        is_plain = packed.nodes == 1
        slot_mapping = packed.slot_mapping
        if not is_plain:
            emitted = AcceptCounts(*accepted.accept_counts.unbind(1)).emitted
            slot_mapping = commit_path(slot_mapping, self.cache.kv_caches, accepted.path, packed.query_ranges, emitted)
            self.cache.replay(trace.recurrent_log, accepted.path, packed.req_indices, emitted)
        draft_slots = self._draft_slot_mapping(slot_mapping, packed.token_to_req, packed.positions)
        hidden_states = TargetHiddenStates(
            trace.aux_hidden_states, packed.positions, draft_slots, packed.req_indices, idle=is_plain or ngram_only
        )
        self.drafter.update_context(self.state, hidden_states)

    def prefill(self, chunks: Sequence[PrefillChunk], sampler_mode: SamplerMode, guided: bool = False) -> Tensor:
        """Cache a chunk of each request's tokens, and sample the first token of those whose prompt that completes."""
        shape = shape_of(chunks)
        batch = PrefillBatch.view(upload(pack_chunks(chunks, shape), self.state.device), shape)
        return self.prefill_batch(batch, sampler_mode, guided)

    def prefill_batch(self, batch: PrefillBatch, sampler_mode: SamplerMode, guided: bool = False) -> Tensor:
        """Do the work of `prefill`, on chunks that are already on the device."""
        state = self.state
        page_size = self.limits.page_size
        output_layout = self.output_layout(1, sampler_mode)
        req_indices = batch.req_indices
        positions = batch.positions
        # Each chunk's last token is a tree of one node. Sampling reads neither a root's token nor its slot.
        roots = batch.roots
        last_tokens = PackedTokens(
            roots, roots, batch.last_positions, req_indices, roots, batch.root_ranges, req_indices
        )
        with nvtx_range("prefill", state.device):
            if guided:
                self.grammar_masker.read_trees(roots, roots, batch.root_ranges)
            tokens = state.tokens[batch.token_to_req, positions]
            slot_mapping = (
                state.page_table[batch.token_to_req, positions // page_size] * page_size + positions % page_size
            )
            attn_metadata = batch.attn_metadata(state.page_table[req_indices], slot_mapping)
            caches, _ = self.cache.by_layer(req_indices, roots, nodes=1)
            hidden, aux_hidden_states = self.target(tokens, attn_metadata, caches, self._target_layer_ids)
            if self.drafter:
                draft_slots = self._draft_slot_mapping(slot_mapping, batch.token_to_req, positions)
                hidden_states = TargetHiddenStates(
                    aux_hidden_states, positions, draft_slots, req_indices, prompt=(tokens, attn_metadata)
                )
                self.drafter.update_context(state, hidden_states)
            logits = self.target.head(hidden[batch.last_tokens])
            return output_layout.write(self.accept(logits, last_tokens, output_layout, guided), logits)

    def drafter_for(self, ngram_only: bool) -> Drafter | None:
        return self.ngram_drafter if ngram_only else self.drafter

    def output_layout(self, nodes: int, sampler_mode: SamplerMode, ngram_only: bool = False) -> OutputLayout:
        drafter = self.drafter_for(ngram_only)
        calibration = drafter.calibration if drafter and nodes > 1 else None
        feature_width = calibration.width if calibration else 0
        steps = min(nodes, self.depth + 1)
        return OutputLayout(steps, nodes, feature_width, sampler_mode, self.target.config.vocabulary)

    @property
    def paged_caches(self) -> list[Tensor]:
        """The target's KV cache, and the drafter's if it has one."""
        if self.drafter and self.drafter.kv_caches is not None:
            return [self.cache.kv_caches, self.drafter.kv_caches]
        return [self.cache.kv_caches]

    def clear(self, requests: int, pages: int) -> None:
        """Zero the first requests' recurrent states and the first pages, so that a dummy run reads no NaN."""
        self.cache.states[:, : requests + 1].zero_()
        for kv_caches in self.paged_caches:
            kv_caches[:, : pages + 1].zero_()

    def _draft_slot_mapping(self, slot_mapping: Tensor, token_to_req: Tensor, positions: Tensor) -> Tensor:
        """The slots in the drafter's KV cache for the tokens that the target has at `slot_mapping`."""
        if not self.limits.window:
            return slot_mapping
        page_size = self.limits.page_size
        draft_pages = self.state.draft_table[token_to_req, positions // page_size]
        is_dropped = slot_mapping // page_size == NULL_PAGE
        return slot_mapping.where(is_dropped, draft_pages * page_size + positions % page_size)
