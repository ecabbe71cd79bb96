"""Replaying a model's layers, or a drafter's pass, from a recorded graph of CPU kernels."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dspine_plugins.attention import AttentionMetadata

if TYPE_CHECKING:
    from dspine_plugins.cpu_kernels.graph import FixedShapeCpuGraph

MOST_TOKENS = 64  # With more tokens than this, the kernels take so long that the Python around them does not matter.

Outputs = tuple[Tensor, list[Tensor]]
RunLayers = Callable[[Tensor, Tensor, AttentionMetadata], Outputs]
"""It takes the embeddings, the rotation and the attention metadata."""


class LayersGraph:
    """It owns a `CpuGraph` of one model's layers over one KV cache, and the buffers that the graph reads."""

    def __init__(self, run: RunLayers, embeddings: Tensor, rotation: Tensor, metadata: AttentionMetadata) -> None:
        """The tensors are examples, which give the buffers their shapes. Raises NotRecordable."""
        from dspine_plugins.cpu_kernels.graph import CpuGraph

        examples = _inputs(embeddings, rotation, metadata)
        self._buffers = [example.new_zeros(MOST_TOKENS, *example.shape[1:]) for example in examples]
        embeddings, rotation, page_table, context_lens, query_ranges, positions, dfs_ranges, slots = self._buffers
        metadata = AttentionMetadata(page_table, context_lens, query_ranges, positions, dfs_ranges, slot_mapping=slots)
        self._graph = CpuGraph(lambda: run(embeddings, rotation, metadata), MOST_TOKENS)

    @classmethod
    def record(
        cls, run: RunLayers, embeddings: Tensor, rotation: Tensor, metadata: AttentionMetadata
    ) -> "LayersGraph | None":
        """Return None if any of the layers' work is not a CPU kernel, as with biases or bfloat16."""
        from dspine_plugins.cpu_kernels.graph import NotRecordable

        try:
            return cls(run, embeddings, rotation, metadata)
        except NotRecordable:
            return None

    def replay(self, embeddings: Tensor, rotation: Tensor, metadata: AttentionMetadata) -> Outputs:
        for buffer, tensor in zip(self._buffers, _inputs(embeddings, rotation, metadata)):
            buffer[: tensor.shape[0]] = tensor
        num_tokens = embeddings.shape[0]
        self._graph.replay(num_tokens, requests=metadata.page_table.shape[0])
        hidden, aux_hidden_states = self._graph.result
        return hidden[:num_tokens].clone(), [states[:num_tokens].clone() for states in aux_hidden_states]


class GraphedFunction:
    """Calls a function of tensors through a `FixedShapeCpuGraph` for each of its inputs' shapes, which it owns."""

    def __init__(self) -> None:
        self._graphs: dict[tuple[torch.Size, ...], tuple[list[Tensor], FixedShapeCpuGraph[Any] | None]] = {}

    def call(self, function: Callable[..., tuple[Tensor, ...]], *inputs: Tensor) -> tuple[Tensor, ...]:
        """`function` must be the same in every call."""
        from dspine_plugins.cpu_kernels.graph import FixedShapeCpuGraph, NotRecordable

        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._graphs:
            buffers = [tensor.clone() for tensor in inputs]
            try:
                self._graphs[shapes] = buffers, FixedShapeCpuGraph(partial(function, *buffers))
            except NotRecordable:
                self._graphs[shapes] = buffers, None
        buffers, graph = self._graphs[shapes]
        if graph is None:
            return function(*inputs)
        for buffer, tensor in zip(buffers, inputs):
            buffer.copy_(tensor)
        graph.replay()
        return tuple(output.clone() for output in graph.result)


def suits_a_graph(metadata: AttentionMetadata) -> bool:
    """Whether a pass is a small round of inference."""
    is_small = max(metadata.positions.shape[0], metadata.page_table.shape[0]) <= MOST_TOKENS
    is_round = not metadata.prefill and metadata.slot_mapping is not None
    return is_small and is_round and torch.is_inference_mode_enabled()


def _inputs(embeddings: Tensor, rotation: Tensor, metadata: AttentionMetadata) -> list[Tensor]:
    assert metadata.slot_mapping is not None
    return [
        embeddings,
        rotation,
        metadata.page_table,
        metadata.context_lens,
        metadata.query_ranges,
        metadata.positions,
        metadata.dfs_ranges,
        metadata.slot_mapping,
    ]
