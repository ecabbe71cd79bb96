"""The CPU kernel of `replay_path`, and the steps of the recurrence that `gdn.py` shares with it.

A state always advances one token at a time, by `advance_row`. So it has the same bits however its tokens arrived.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dspine_plugins.gdn import GDNSizes

from . import rows
from .intrinsics import exp_of_negative, floats, fma, inline, ints
from .threads import NUM_TOKENS, Kernel, addresses, next_task, take_arguments
from .vectors import LANES, broadcast, load, multiply_add, store


class Layout(NamedTuple):
    """A layer's sizes, and the widths and offsets that follow from them, in values."""

    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    width: int
    channels: int
    conv_state: int  # The offset of the convolution's state in a request's state.
    state_width: int
    log_updates: int  # The offsets of two parts of a token's log. Its keys start at `channels`.
    log_step_decays: int
    log_width: int

    @classmethod
    def of(cls, sizes: GDNSizes) -> "Layout":
        state = sizes.state_parts[0], sum(sizes.state_parts)
        log = sum(sizes.log_parts[:2]), sum(sizes.log_parts[:3]), sum(sizes.log_parts)
        return cls(*sizes, sizes.channels, *state, *log)


LAYOUT_FIELDS = len(Layout._fields)


@inline
def read_layout(values: Any) -> Layout:
    return Layout(
        values[0], values[1], values[2], values[3], values[4], values[5], values[6], values[7], values[8], values[9],
        values[10],
    )  # fmt: skip


@inline
def key_offset(layout: Layout, value_head: int) -> int:
    """Where a value head's key starts among a token's keys, in values."""
    return value_head // (layout.value_heads // layout.key_heads) * layout.key_dim


@inline
def advance_row(source: int, decay: Any, update: Any, key: int, destination: int, size: int) -> None:
    """Store `decay * source + update * key`, which is one value feature's row of the state after one more token."""
    for offset in range(0, 4 * rows.in_vectors(size), 4 * LANES):
        decayed = load(source + offset) * broadcast(decay)
        store(destination + offset, multiply_add(broadcast(update), load(key + offset), decayed))
    for index in range(rows.in_vectors(size), size):
        floats(destination)[index] = fma(update, floats(key)[index], floats(source)[index] * decay)


@inline
def shift_conv_state(layout: Layout, state: int, conv_inputs: int) -> None:
    """Drop the oldest of the convolution's inputs from a request's `state`, and append a token's."""
    oldest = state + 4 * layout.conv_state
    kept = (layout.width - 2) * layout.channels
    rows.copy(oldest + 4 * layout.channels, oldest, kept)
    rows.copy(conv_inputs, oldest + 4 * kept, layout.channels)


@Kernel
def _replay(arguments: Any) -> None:
    """A task is one head of one layer of one request. One more task for each layer has the convolution's state."""
    others = take_arguments(arguments, 9 + LAYOUT_FIELDS)
    logs, states, paths, req_indices, emitted, layers, logged_tokens, max_requests, steps = others[:9]
    layout = read_layout(others[9:])
    tasks_per_layer = layout.value_heads + 1
    task = next_task(arguments)
    while task < arguments[NUM_TOKENS] * layers * tasks_per_layer:
        request_and_layer, head = divmod(task, tasks_per_layer)
        request, layer = divmod(request_and_layer, layers)
        state = states + 4 * (layer * max_requests + ints(req_indices)[request]) * layout.state_width
        for step in range(ints(emitted)[request]):
            log = logs + 4 * (layer * logged_tokens + ints(paths)[request * steps + step]) * layout.log_width
            if head == layout.value_heads:
                shift_conv_state(layout, state, log)
                continue
            decay = exp_of_negative(floats(log)[layout.log_step_decays + head])
            key = log + 4 * (layout.channels + key_offset(layout, head))
            for feature in range(head * layout.value_dim, (head + 1) * layout.value_dim):
                row = state + 4 * feature * layout.key_dim
                advance_row(row, decay, floats(log)[layout.log_updates + feature], key, row, layout.key_dim)
        task = next_task(arguments)


def accepts(inputs: Sequence[Tensor]) -> bool:
    return all(indices.dtype is torch.int32 for indices in inputs[2:])


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], **attributes: int) -> None:
    logs, states, path = inputs[:3]
    layers, logged_tokens, _ = logs.shape
    requests, steps = path.shape
    layout = Layout.of(GDNSizes(**attributes))
    sizes = layers, logged_tokens, states.shape[1], steps
    _replay.run(*addresses(*inputs), *sizes, *layout, num_tokens=requests, work_per_token=layers * layout.state_width)
