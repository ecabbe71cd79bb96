"""The drafter's two graphs, with their inputs and the ranges of their sizes. Both export routes start from these."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dspine_plugins.accept import MAX_NODES
from dspine_runtime.backends.parity import PARITY_CACHE_TOKENS
from dspine_runtime.config.drafters.block import SHORTEST_BLOCK, BlockConfig
from dspine_runtime.core.limits import PAGE_SIZE, full_cache_tokens
from dspine_runtime.layers.linear import fuse_quantized
from dspine_runtime.layers.weight_loader import Reader
from dspine_runtime.models.drafters.block import ContextGraph
from dspine_runtime.models.drafters.registry import make_block_graph

_MAX_ELEMENTS = 2**31 - 1  # One TensorRT tensor can have at most this many elements.


class Axis(NamedTuple):
    """A dynamic size, from `minimum` to `maximum`. TensorRT tunes its kernels for `optimum`."""

    name: str
    optimum: int
    maximum: int
    minimum: int = 1


class Input(NamedTuple):
    name: str
    dtype: torch.dtype
    axes: tuple[int | Axis, ...]

    def shape(self, size_of: Callable[[Axis], int]) -> tuple[int, ...]:
        return tuple(size_of(axis) if isinstance(axis, Axis) else axis for axis in self.axes)

    @property
    def profile(self) -> tuple[tuple[int, ...], ...]:
        """The minimum, optimum and maximum shapes, for a TensorRT optimisation profile."""
        minimum = self.shape(lambda axis: axis.minimum)
        optimum = self.shape(lambda axis: min(axis.optimum, axis.maximum))
        maximum = self.shape(lambda axis: axis.maximum)
        return minimum, optimum, maximum


class Graph(NamedTuple):
    """A module to export, with the description of its inputs and the names of its outputs."""

    name: str
    module: nn.Module
    inputs: list[Input]
    outputs: list[str]

    def tracing_arguments(self) -> tuple[tuple[Tensor, ...], Any]:
        """Example inputs and their `dynamic_shapes`. The examples are never read, so they take no real memory."""
        device = next(self.module.parameters()).device
        shapes = torch.export.ShapesCollection()
        axes = {axis for spec in self.inputs for axis in spec.axes if isinstance(axis, Axis)}
        symbols = {axis: torch.export.Dim(axis.name, min=axis.minimum, max=max(axis.maximum, 3)) for axis in axes}
        # No example has size 1 on a dynamic axis, because tracing treats that size as a constant.
        example_shapes = [spec.shape(lambda axis: axis.minimum + 1) for spec in self.inputs]
        examples = tuple(
            torch.empty(shape, dtype=spec.dtype, device=device) for spec, shape in zip(self.inputs, example_shapes)
        )
        for spec, example in zip(self.inputs, examples):
            shapes[example] = {index: symbols[axis] for index, axis in enumerate(spec.axes) if isinstance(axis, Axis)}
        return examples, shapes.dynamic_shapes(self.module, examples)


def max_cache_tokens(config: BlockConfig, limits: dict[str, int]) -> int:
    """The largest KV cache that the block engine accepts: all that the limits can use, if TensorRT can address it."""
    addressable = (_MAX_ELEMENTS // (PAGE_SIZE * math.prod(config.decoder.kv_slot_shape)) - 1) * PAGE_SIZE
    return min(max(full_cache_tokens(limits), PARITY_CACHE_TOKENS), addressable)


def context_graph(config: BlockConfig, read: Reader, limits: dict[str, int]) -> Graph:
    module = ContextGraph(config, read).eval()
    tokens = Axis("tokens", 64, max(limits["max_num_tokens"], limits["max_batch_size"] * MAX_NODES))
    inputs = [
        Input("aux_hidden_states", module.norm.dtype, (tokens, len(config.target_layer_ids) * config.decoder.hidden)),
        Input("rotation", torch.float32, (tokens, 2, config.decoder.head_dim)),
    ]
    return Graph("context", module, inputs, ["kv"])


def block_graph(config: BlockConfig, read: Reader, limits: dict[str, int]) -> Graph:
    module = make_block_graph(config, read).eval()
    fuse_quantized(module)
    decoder = config.decoder
    requests = Axis("requests", 1, limits["max_batch_size"])
    block: int | Axis = config.block
    if config.has_short_blocks and config.block > SHORTEST_BLOCK:
        block = Axis("block", config.block, config.block, SHORTEST_BLOCK)
    width = math.ceil(limits["max_seq_len"] / PAGE_SIZE)
    pages = Axis("pages", width + 1, max_cache_tokens(config, limits) // PAGE_SIZE + 1)
    dtype = module.layers.first_norm.dtype
    rows = config.head_rows
    token_ids = [Input("token_ids", torch.int32, (rows, 1))] if config.reduced_vocabulary else []
    if config.coarse_head:
        search_head = [
            Input("search_head", torch.int32, (rows, decoder.hidden // 4)),
            Input("search_scales", torch.float32, (rows, 1)),
        ]
    else:
        search_head = [Input("search_head", dtype, (rows, decoder.hidden))]
    inputs = [
        Input("embeddings", dtype, (requests, block, decoder.hidden)),
        Input("rotation", torch.float32, (requests, block, 2, decoder.head_dim)),
        Input("anchors", torch.int32, (requests,)),
        Input("context_lens", torch.int32, (requests,)),
        Input("page_table", torch.int32, (requests, Axis("table_width", width, width))),
        Input("head", dtype, (rows, decoder.hidden)),
        *(Input(name, dtype, shape) for name, shape in config.table_shapes.items()),
        *token_ids,
        *search_head,
        *(
            Input(f"kv_cache_{layer}", dtype, (pages, PAGE_SIZE, *decoder.kv_slot_shape))
            for layer in range(decoder.layers)
        ),
    ]
    return Graph("block", module, inputs, module.outputs)
