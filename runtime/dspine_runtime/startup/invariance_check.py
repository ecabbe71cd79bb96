"""Checking on this card that a token's logits have the same bits however it is computed."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dspine_plugins.accept import AcceptCounts
from dspine_plugins.attention import without_splitting
from dspine_plugins.gdn_replay import replay_path
from dspine_plugins.log_sum_exp import log_sum_exp
from dspine_plugins.operator import Call, Operator, intercept_kernels
from dspine_plugins.sample import sample
from dspine_runtime.core.round_shapes import RoundShape, RoundShapes, batch_buckets
from dspine_runtime.executor.output_layout import AcceptResult
from dspine_runtime.executor.round import PackedTokens, RoundExecutor, Trace
from dspine_runtime.layers.attention_metadata import prefill_metadata
from dspine_runtime.layers.linear import Linear
from dspine_runtime.spec_decode.drafter import Tree
from dspine_runtime.utils.device import upload
from dspine_runtime.utils.measurements import measured_once

from .dummy_batch import CONTEXTS, DummyBatch, prefill_sizes
from .fallbacks import kernel_source_digest

_REQ_INDEX = 1
_PATH_TOKENS = 6  # After the dummy request's context, this many reach into the next tile of keys.


def find_variance(executor: RoundExecutor, shapes: RoundShapes) -> str | None:
    """Say why the target is not batch-invariant on this card, or return None. The executor must be idle."""
    with DummyBatch(executor, CONTEXTS[:1]) as batch:
        passes = _Passes(executor, batch, shapes)
        if replaced := passes.replaced_operators():
            return f"PyTorch runs {replaced[0]}"
        target = executor.target
        tilings = [module.tilings for module in target.modules() if isinstance(module, Linear)]
        sizes = passes.trees, passes.chunk_sizes, passes.context_len
        key = kernel_source_digest(), target.config, target.embedding.dtype, tilings, sizes
        return measured_once("invariance", key, executor.state.device, passes.first_difference) or None


class _Passes:
    """It computes the logits of the same few tokens in every way that serving can, each time from the same context."""

    def __init__(self, executor: RoundExecutor, batch: DummyBatch, shapes: RoundShapes) -> None:
        self._executor = executor
        self._upload = partial(upload, device=executor.state.device)
        self._first_state = executor.cache.states[:, _REQ_INDEX].clone()
        self.context_len = batch.contexts[0]
        room = batch.capacities[0] - self.context_len
        self._text = executor.state.tokens[_REQ_INDEX, self.context_len : batch.capacities[0]].tolist()
        self._path = self._text[:_PATH_TOKENS]
        self.chunk_sizes = [size for size in prefill_sizes(executor.limits) if size <= room]
        sized = [shape for size in batch_buckets(executor.limits.max_batch_size) for shape in shapes.for_batch(size)]
        # Each kernel is specialised for powers of two, so one shape stands for all those that round up alike.
        by_tiles = {
            (_ceil_log2(shape.num_tokens), _ceil_log2(shape.num_tokens // shape.requests)): shape for shape in sized
        }
        self.trees = list(by_tiles.values())

    def replaced_operators(self) -> list[str]:
        """The operators whose kernels have failed, and that affect an answer. References promise no order of sums."""
        operators: set[Operator] = set()

        def record(call: Call) -> None:
            operators.add(call.operator)
            call.run()

        with intercept_kernels(record):
            for shape in (RoundShape.plain(1), self.trees[-1]):
                self._in_tree(shape)
        computing = [operator for operator in operators if torch.int32 not in operator.dtypes]
        computing += [sample, log_sum_exp]
        if self._executor.limits.recurrent and self._executor.drafter:
            computing.append(replay_path)
        return sorted(operator.name for operator in computing if operator.fallback)

    def first_difference(self) -> str:
        """Return an empty string if there is none."""
        expected = self._decoded()
        for way, logits in self._other_ways():
            if not torch.equal(logits.view(torch.int32), expected[: len(logits)].view(torch.int32)):
                return f"logits differ between plain decoding and {way}"
        return ""

    def _other_ways(self) -> Iterator[tuple[str, Tensor]]:
        for shape in self.trees:
            way = f"a round of {shape.num_tokens} tokens"
            yield way, self._in_tree(shape)
            with without_splitting():
                unsplit = self._in_tree(shape)
            yield f"{way} whose attention is not split", unsplit
        for size in self.chunk_sizes:
            yield f"a prefill of {size} tokens", self._prefilled(size)
        with without_splitting():
            unsplit = self._prefilled(self.chunk_sizes[-1])
        yield "a prefill whose attention is not split", unsplit
        if self._executor.drafter:
            yield "a step after accepted drafts", self._after_commit(max(self.trees, key=lambda shape: shape.nodes))

    def _decoded(self) -> Tensor:
        self._rewind()
        logits = []
        for token in self._path:
            logits.append(self._step(token))
            self._executor.state.context_lens[_REQ_INDEX].add_(1)
        return torch.cat(logits)

    def _step(self, token: int) -> Tensor:
        return self._verify([token], [0], RoundShape.plain(1))[0]

    def _in_tree(self, shape: RoundShape) -> Tensor:
        return self._verify_path(shape)[0]

    def _after_commit(self, shape: RoundShape) -> Tensor:
        """Accept the start of the path in a tree, and decode the next token from the caches that this leaves."""
        executor = self._executor
        logits, packed, trace = self._verify_path(shape)
        steps = executor.output_layout(shape.nodes, shape.sampler_mode).steps
        emitted = min(len(logits), len(self._path) - 1, steps)
        path = np.zeros((shape.requests, steps))
        path[0, :emitted] = 2 * np.arange(emitted)
        counts = np.zeros((shape.requests, len(AcceptCounts._fields)))
        counts[0] = AcceptCounts(emitted, accepted=0, drafted=0, remaining=1, failed=0)
        accepted_nodes = self._upload(path)
        accepted = AcceptResult(accepted_nodes, packed.tokens[accepted_nodes], self._upload(counts))
        executor.commit(accepted, packed, trace)
        executor.state.context_lens[_REQ_INDEX].add_(emitted)
        return torch.cat((logits[:emitted], self._step(self._path[emitted])))

    def _verify_path(self, shape: RoundShape) -> tuple[Tensor, PackedTokens, Trace]:
        """The path's nodes alternate with other children of the root, so they do not lie in their positions' slots."""
        self._rewind()
        size = min(2 * len(self._path) - 1, shape.nodes, shape.num_tokens, len(self._text))
        tokens = [0 if node % 2 else self._path[node // 2] for node in range(size)]
        parents = [0 if node % 2 else max(node - 2, 0) for node in range(size)]
        logits, packed, trace = self._verify(tokens, parents, shape)
        return logits[:size:2], packed, trace

    def _verify(self, tokens: list[int], parents: list[int], shape: RoundShape) -> tuple[Tensor, PackedTokens, Trace]:
        """The request comes first, and the rest of the round is padding."""
        executor = self._executor
        executor.state.max_tree_sizes[_REQ_INDEX].fill_(len(tokens))
        executor.state.remaining[_REQ_INDEX].fill_(1)
        batch = executor.state.gather(self._upload([_REQ_INDEX] + [0] * (shape.requests - 1)))
        padding = [0] * (shape.nodes - len(tokens))
        tree_tokens = self._upload([tokens + padding] * shape.requests)
        tree_parents = self._upload([parents + padding] * shape.requests)
        tree = Tree(tree_tokens, tree_parents, scores=torch.zeros_like(tree_tokens, dtype=torch.float32))
        packed, attn_metadata = executor.select(tree, batch, shape)
        logits, trace = executor.verify(packed, attn_metadata)
        return logits, packed, trace

    def _prefilled(self, size: int) -> Tensor:
        self._rewind()
        executor = self._executor
        req_indices = self._upload([_REQ_INDEX])
        page_table = executor.state.page_table[req_indices]
        attn_metadata = prefill_metadata(page_table, [self.context_len], [size], page_size=executor.limits.page_size)
        caches, _ = executor.cache.by_layer(req_indices, attn_metadata.positions, nodes=1)
        hidden, _ = executor.target(self._upload(self._text[:size]), attn_metadata, caches, ())
        return executor.target.head(hidden[: len(self._path)])

    def _rewind(self) -> None:
        self._executor.state.context_lens[_REQ_INDEX].fill_(self.context_len)
        self._executor.cache.states[:, _REQ_INDEX].copy_(self._first_state)


def _ceil_log2(size: int) -> int:
    return (size - 1).bit_length()
