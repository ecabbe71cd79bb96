"""The CPU kernel of `gdn_chains` and `gdn_trees`, in two launches: the convolution, and then the delta rule.

The delta rule is the plain recurrence. A tree's node starts from its parent's state, so it gets the bits of a chain.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dspine_plugins.gdn import L2_NORM_EPS, GDNSizes

from . import rows
from .bfloat16 import are_floats, computes_in_float32
from .gdn_replay import LAYOUT_FIELDS, Layout, advance_row, key_offset, read_layout, shift_conv_state
from .intrinsics import allocate, compiled, exp_of_negative, finite_or_zero, floats, free, inline, ints, sigmoid
from .norm import normalize
from .threads import NUM_TOKENS, REQUESTS, Kernel, addresses, as_float, float_argument, next_task, take_arguments

_FEATURES_AT_ONCE = 16  # The rows of a state are independent, and this many keep the processor's pipeline full.


@inline
def _projected_width(layout: Layout) -> int:
    return layout.channels + layout.value_heads * (layout.value_dim + 2)


@inline
def _mask_nan(value: Any, is_tree: bool) -> Any:
    """A tree's NaN is left out of the arithmetic, and is put back in the outputs of the tokens that follow from it."""
    return finite_or_zero(value) if is_tree else value


@compiled
def _activate(layout: Layout, out: int) -> None:
    """Apply SiLU to a token's convolved channels, and normalise its queries and keys."""
    values = floats(out)
    for channel in range(layout.channels):
        values[channel] *= sigmoid(values[channel])
    for head in range(2 * layout.key_heads):
        address = out + 4 * head * layout.key_dim
        factor = np.float32(1) / np.sqrt(rows.dot(address, address, layout.key_dim) + np.float32(L2_NORM_EPS))
        if head < layout.key_heads:
            factor /= np.sqrt(np.float32(layout.key_dim))
        rows.scale(address, factor, address, layout.key_dim)


@Kernel
def _convolve(arguments: Any) -> None:
    """A task is one token. Padding gets zeros in `out`."""
    others = take_arguments(arguments, 10 + LAYOUT_FIELDS)
    projected, conv, states, query_ranges, req_indices, parents, logs, convolved, not_finite, out = others[:10]
    layout = read_layout(others[10:])
    channels = layout.channels
    projected_width = _projected_width(layout)
    is_tree = parents != 0
    request = 0
    token = next_task(arguments)
    while token < arguments[NUM_TOKENS]:
        while request < arguments[REQUESTS] and token >= ints(query_ranges)[2 * request + 1]:
            request += 1
        if request == arguments[REQUESTS] or token < ints(query_ranges)[2 * request]:
            values = layout.value_heads * layout.value_dim
            rows.fill(out + 4 * token * values, values, 0)
            token = next_task(arguments)
            continue
        first = ints(query_ranges)[2 * request]
        after_conv_state = states + 4 * (ints(req_indices)[request] + 1) * layout.state_width
        sums = convolved + 4 * token * channels
        rows.fill(sums, channels, 0)
        # `source` climbs through the token's ancestors. Below `first`, it counts back through the request's state.
        source = token
        for tap in range(layout.width - 1, -1, -1):
            in_pass = source >= first
            row = (
                projected + 4 * source * projected_width
                if in_pass
                else after_conv_state + 4 * (source - first) * channels
            )
            for channel in range(channels):
                value = _mask_nan(floats(row)[channel], is_tree and in_pass)
                floats(sums)[channel] += value * floats(conv)[channel * layout.width + tap]
            source = ints(parents)[source] if is_tree and source > first else source - 1
        _activate(layout, sums)

        if is_tree:
            own = projected + 4 * token * projected_width
            log = logs + 4 * token * layout.log_width
            ints(not_finite)[token] = not rows.is_finite(own, projected_width)
            for channel in range(channels):
                floats(log)[channel] = finite_or_zero(floats(own)[channel])
            keys = layout.key_heads * layout.key_dim
            rows.copy(sums + 4 * keys, log + 4 * channels, keys)
        token = next_task(arguments)


@inline
def _softplus(x: Any) -> Any:
    return x if x > 20 else np.float32(np.log1p(np.exp(x)))


@Kernel
def _delta_rule(arguments: Any) -> None:
    """A task is one head of one request. One more task for each chain advances the convolution's state."""
    others = take_arguments(arguments, 13 + LAYOUT_FIELDS)
    projected, rates, norm, states, query_ranges, req_indices, parents, logs, convolved, not_finite, out = others[:11]
    nodes, eps = others[11:13]
    layout = read_layout(others[13:])
    heads = layout.value_heads
    key_dim = layout.key_dim
    value_dim = layout.value_dim
    keys = layout.key_heads * key_dim
    projected_width = _projected_width(layout)
    is_tree = parents != 0
    block_bytes = 4 * _FEATURES_AT_ONCE * key_dim
    node_states = allocate(nodes * block_bytes + 12 * arguments[NUM_TOKENS])  # Each node has a block of rows.
    decays = floats(node_states + nodes * block_bytes)
    betas = floats(node_states + nodes * block_bytes + 4 * arguments[NUM_TOKENS])
    has_nan_input = ints(node_states + nodes * block_bytes + 8 * arguments[NUM_TOKENS])

    task = next_task(arguments)
    while task < arguments[REQUESTS] * (heads + 1):
        request, head = divmod(task, heads + 1)
        task = next_task(arguments)
        first = ints(query_ranges)[2 * request]
        end = ints(query_ranges)[2 * request + 1]
        state = states + 4 * ints(req_indices)[request] * layout.state_width
        if head == heads:
            for token in range(end if is_tree else max(first, end - layout.width + 1), end):
                shift_conv_state(layout, state, projected + 4 * token * projected_width)
            continue

        for token in range(first, end):
            gates = floats(projected + 4 * ((token + 1) * projected_width - 2 * heads + head))
            log_decay = floats(rates)[head] * _softplus(_mask_nan(gates[heads], is_tree) + floats(rates)[heads + head])
            decays[token] = exp_of_negative(log_decay)
            betas[token] = sigmoid(_mask_nan(gates[0], is_tree))
            has_nan_input[token] = is_tree and ints(not_finite)[token]
            if is_tree:
                floats(logs)[token * layout.log_width + layout.log_step_decays + head] = log_decay
                if token > first:
                    has_nan_input[token] |= has_nan_input[ints(parents)[token]]

        for block in range(head * value_dim, (head + 1) * value_dim, _FEATURES_AT_ONCE):
            for token in range(first, end):
                source = destination = state + 4 * block * key_dim
                if is_tree:
                    destination = node_states + (token - first) * block_bytes
                    if token > first:
                        source = node_states + (ints(parents)[token] - first) * block_bytes
                query = convolved + 4 * (token * layout.channels + key_offset(layout, head))
                key = query + 4 * keys
                values = floats(convolved + 4 * (token * layout.channels + 2 * keys))
                for feature in range(block, min(block + _FEATURES_AT_ONCE, (head + 1) * value_dim)):
                    offset = 4 * (feature - block) * key_dim
                    update = betas[token] * (values[feature] - decays[token] * rows.dot(source + offset, key, key_dim))
                    advance_row(source + offset, decays[token], update, key, destination + offset, key_dim)
                    floats(out)[token * heads * value_dim + feature] = rows.dot(destination + offset, query, key_dim)
                    if is_tree:
                        floats(logs)[token * layout.log_width + layout.log_updates + feature] = update

        for token in range(first, end):
            attended = out + 4 * (token * heads + head) * value_dim
            normalize(attended, norm, attended, value_dim, as_float(eps))
            gates = floats(projected + 4 * (token * projected_width + layout.channels + head * value_dim))
            for feature in range(value_dim):
                floats(attended)[feature] *= gates[feature] * sigmoid(gates[feature])
            if has_nan_input[token]:
                rows.fill(attended, value_dim, np.nan)
    free(node_states)


def accepts(inputs: Sequence[Tensor]) -> bool:
    return are_floats(*inputs[:4]) and all(indices.dtype is torch.int32 for indices in inputs[5:9])


def scratch(inputs: Sequence[Tensor], **attributes: float) -> list[tuple[int, torch.dtype]]:
    """These are each token's convolved channels, and whether any of its inputs is not finite."""
    projected, conv = inputs[:2]
    return [(len(projected) * len(conv), torch.float32), (len(projected), torch.int32)]


@computes_in_float32()
def launch(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    workspace: Sequence[Tensor],
    *,
    key_heads: int,
    key_dim: int,
    eps: float,
    nodes: int = 0,
) -> None:
    projected, conv, rates, norm, state, query_ranges, req_indices = inputs[:7]
    parents, _, log = inputs[7:] if nodes else (None, None, None)
    layout = Layout.of(GDNSizes.of(conv, rates, norm, key_heads, key_dim))
    shared = addresses(state, query_ranges, req_indices, parents, log, *workspace, *outputs)
    counts = {"num_tokens": len(projected), "requests": len(query_ranges)}
    _convolve.run(*addresses(projected, conv), *shared, *layout, work_per_token=conv.numel(), **counts)
    others = nodes, float_argument(eps), *layout
    _delta_rule.run(*addresses(projected, rates, norm), *shared, *others, work_per_token=layout.state_width, **counts)
