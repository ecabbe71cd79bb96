"""The CPU kernels of `mixture_of_experts`. A token has a slot for each of its experts, in the order of their ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dspine_plugins.experts import are_panels
from dspine_plugins.panel_gemm import panel_in_features

from . import rows
from .bfloat16 import are_floats, computes_in_float32
from .intrinsics import allocate, exp_of_negative, floats, fma, free, inline, ints, longs, sigmoid
from .panels import FORMATS, INTEGER_ELEMENTS, PANEL_WIDTH, multiply_panels, panel_layout, to_int16, tokens_per_block
from .swiglu import activate
from .threads import NUM_TOKENS, Kernel, addresses, next_task, take_arguments
from .tile import Element

_TASKS_PER_THREAD = 8  # If fewer experts are chosen than this needs, each is cut into runs of panels.


@inline
def _is_ranked_before(logits: Any, first: int, second: int) -> bool:
    first_logit = -np.inf if np.isnan(logits[first]) else logits[first]
    second_logit = -np.inf if np.isnan(logits[second]) else logits[second]
    return bool(first_logit > second_logit)


@Kernel
def _route(arguments: Any) -> None:
    """A task is one token."""
    router_logits, expert_ids, slot_weights, routed, top_k, shared, renormalize = take_arguments(arguments, 7)
    token = next_task(arguments)
    while token < arguments[NUM_TOKENS]:
        logits = floats(router_logits + 4 * token * (routed + (shared > 0)))
        chosen = ints(expert_ids + 4 * token * (top_k + shared))
        weights = floats(slot_weights + 4 * token * (top_k + shared))
        for expert in range(routed):  # This is an insertion sort that keeps only the best.
            rank = min(expert, top_k)
            while rank > 0 and _is_ranked_before(logits, expert, chosen[rank - 1]):
                if rank < top_k:
                    chosen[rank] = chosen[rank - 1]
                rank -= 1
            if rank < top_k:
                chosen[rank] = expert

        largest = logits[chosen[0]]
        total = np.float32(0)
        for index in range(top_k if renormalize else routed):
            total += exp_of_negative(logits[chosen[index] if renormalize else index] - largest)
        for rank in range(top_k):
            weights[rank] = exp_of_negative(logits[chosen[rank]] - largest) / total
        for index in range(shared):
            chosen[top_k + index] = routed + index
            weights[top_k + index] = sigmoid(logits[routed])
        token = next_task(arguments)


@inline
def _list_chosen(expert_ids: Any, num_slots: int, num_experts: int, chosen: Any) -> int:
    """Fill `chosen` with the experts that have any slot, and return their number."""
    for expert in range(num_experts):
        chosen[expert] = 0
    for slot in range(num_slots):
        chosen[expert_ids[slot]] = 1
    count = 0
    for expert in range(num_experts):
        if chosen[expert]:
            chosen[count] = expert
            count += 1
    return count


def _make_kernel(element: Element, weight_bits: int) -> Callable[[Any], None]:
    tile_tokens, input_bytes = panel_layout(element)
    is_integer = element in INTEGER_ELEMENTS

    def grouped_gemm(arguments: Any) -> None:
        """A task gathers one expert's inputs, and multiplies them by a run of its panels.

        With `is_down`, `x` holds each slot's gate and up projections. Otherwise it has a row for each token.
        """
        sizes = take_arguments(arguments, 12)
        x, panels, scales, out, expert_ids = sizes[:5]
        num_experts, slots_per_token, inputs, outputs, groups, is_down, threads = sizes[5:]
        num_slots = arguments[NUM_TOKENS] * slots_per_token
        num_panels = -(-outputs // PANEL_WIDTH)
        block_size = tokens_per_block(input_bytes * inputs, tile_tokens)

        sums = allocate(4 * tile_tokens * PANEL_WIDTH + 12 * block_size + 4 * num_experts)
        out_rows = sums + 4 * tile_tokens * PANEL_WIDTH
        token_scales = out_rows + 8 * block_size
        chosen = ints(token_scales + 4 * block_size)
        block = allocate(4 * (block_size + 1) * inputs)
        unrounded = block + 4 * block_size * inputs
        num_chosen = _list_chosen(ints(expert_ids), num_slots, num_experts, chosen)
        runs = min(-(-_TASKS_PER_THREAD * threads // max(num_chosen, 1)), num_panels)

        task = next_task(arguments)
        while task < num_chosen * runs:
            index, run = divmod(task, runs)
            expert = chosen[index]
            weights = panels + expert * num_panels * PANEL_WIDTH * inputs * weight_bits // 8
            matrix = weights, scales + 4 * expert * groups * outputs, inputs, outputs, groups
            panel_range = num_panels * run // runs, num_panels * (run + 1) // runs
            count = 0
            for slot in range(num_slots):
                if ints(expert_ids)[slot] == expert:
                    row = block + input_bytes * count * inputs
                    values = unrounded if is_integer else row
                    if is_down:
                        activate(x + 8 * slot * inputs, values, inputs)
                    else:
                        rows.copy(x + 4 * (slot // slots_per_token) * inputs, values, inputs)
                    if is_integer:
                        floats(token_scales)[count] = to_int16(values, row, inputs)
                    longs(out_rows)[count] = out + 4 * slot * outputs
                    count += 1
                if count == block_size or (count > 0 and slot == num_slots - 1):
                    multiply_panels(element, (block, token_scales, out_rows, count), matrix, panel_range, sums)
                    count = 0
            task = next_task(arguments)
        free(block)
        free(sums)

    return grouped_gemm


@Kernel
def _sum_experts(arguments: Any) -> None:
    """A task is one token."""
    slot_outputs, slot_weights, output, slots_per_token, hidden = take_arguments(arguments, 5)
    token = next_task(arguments)
    while token < arguments[NUM_TOKENS]:
        out = floats(output + 4 * token * hidden)
        for index in range(hidden):
            out[index] = 0
        for slot in range(token * slots_per_token, (token + 1) * slots_per_token):
            weight = floats(slot_weights)[slot]
            values = floats(slot_outputs + 4 * slot * hidden)
            for index in range(hidden):
                out[index] = fma(weight, values[index], out[index])
        token = next_task(arguments)


_KERNELS = {
    dtype: Kernel(_make_kernel(element, 4 if element == "int4" else 8 * dtype.itemsize), element)
    for dtype, element in FORMATS.items()
}


def accepts(inputs: Sequence[Tensor]) -> bool:
    x, router_logits, gate_up = inputs[:3]
    return are_floats(x, router_logits) and are_panels(gate_up) and gate_up.shape[3] == PANEL_WIDTH


def scratch(inputs: Sequence[Tensor], *, top_k: int, shared: int, **unused: Any) -> list[tuple[int, torch.dtype]]:
    x, _, _, _, gate_up_scales = inputs[:5]
    num_slots = len(x) * (top_k + shared)
    widths = 1, gate_up_scales.shape[2], x.shape[1]
    return [(num_slots, torch.int32), *((num_slots * width, torch.float32) for width in widths)]


@computes_in_float32(except_inputs=[2, 3])
def launch(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor],
    *, top_k: int, shared: int, renormalize: bool, **unused: Any,
) -> None:  # fmt: skip
    x, router_logits, gate_up, down, gate_up_scales, down_scales = inputs[:6]
    expert_ids, slot_weights, projections, slot_outputs = workspace
    num_tokens, hidden = x.shape
    num_experts = len(gate_up)
    slots_per_token = top_k + shared

    def multiply(source: Tensor, panels: Tensor, scales: Tensor, out: Tensor) -> None:
        in_features = panel_in_features(panels[0])
        _, groups, out_features = scales.shape
        is_down = source is projections
        _KERNELS[panels.dtype].run(
            *addresses(source, panels, scales, out, expert_ids),
            *(num_experts, slots_per_token, in_features, out_features, groups, is_down, torch.get_num_threads()),
            num_tokens=num_tokens,
            work_per_token=slots_per_token * in_features * out_features,
        )

    _route.run(
        *addresses(router_logits, expert_ids, slot_weights),
        *(num_experts - shared, top_k, shared, renormalize),
        num_tokens=num_tokens,
        work_per_token=16 * num_experts,
    )
    multiply(x, gate_up, gate_up_scales, projections)
    multiply(projections, down, down_scales, slot_outputs)
    _sum_experts.run(
        *addresses(slot_outputs, slot_weights, outputs[0]),
        *(slots_per_token, hidden),
        num_tokens=num_tokens,
        work_per_token=slots_per_token * hidden,
    )
