"""The CPU kernel of `gated_injection`. It is six launches: three products, and the steps around them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dspine_plugins.injection import TINY
from dspine_plugins.norm import SQUARES_GROUP

from . import rows
from .intrinsics import floats, inline, ints, sigmoid
from .threads import NUM_TOKENS, Kernel, addresses, as_float, float_argument, next_task, take_arguments

_OUTPUTS_PER_TASK = 32


@inline
def root_mean_square(address: int, size: int) -> Any:
    mean_square = rows.mean_square(address, size)
    return np.sqrt(np.float32(TINY) if mean_square < np.float32(TINY) else mean_square)


@inline
def gated_message(gate: int, parent_terms: int, parent_factor: Any, bias: int, out: int, rank: int) -> None:
    """The parent's gate term and value are multiplied by `parent_factor` first."""
    for index in range(rank):
        parent_gate = floats(parent_terms)[index] * parent_factor
        value = floats(parent_terms)[rank + index] * parent_factor
        floats(out)[index] = sigmoid(floats(gate)[index] + parent_gate + floats(bias)[index]) * value


@inline
def _code_factor(residual: int, hidden: int, code: int, code_size: int, eps: Any) -> Any:
    """Both normalisations of a code only scale it, so they can follow the products."""
    residual_factor = np.float32(1) / (root_mean_square(residual, hidden) + eps)
    length = np.sqrt(rows.dot(code, code, code_size)) * residual_factor
    return residual_factor * np.sqrt(np.float32(code_size)) / (length + eps)


@Kernel
def _add(arguments: Any) -> None:
    x, residual, before, hidden = take_arguments(arguments, 4)
    if next_task(arguments) == 0:
        rows.add(x, residual, before, arguments[NUM_TOKENS] * hidden)


@Kernel
def _linear(arguments: Any) -> None:
    x, weight, out, inputs, outputs = take_arguments(arguments, 5)
    first = next_task(arguments) * _OUTPUTS_PER_TASK
    while first < outputs:
        for output in range(first, min(first + _OUTPUTS_PER_TASK, outputs)):
            rows.dot_each(x, arguments[NUM_TOKENS], inputs, weight + 4 * output * inputs, out + 4 * output, 4 * outputs)
        first = next_task(arguments) * _OUTPUTS_PER_TASK


@Kernel
def _send_messages(arguments: Any) -> None:
    others = take_arguments(arguments, 13)
    before, codes, terms, anchors, parent_table, bias, gates, messages, block, hidden, code, rank, eps = others
    token = next_task(arguments)
    while token < arguments[NUM_TOKENS]:
        gate = gates + 4 * token * rank
        message = messages + 4 * token * rank
        factor = _code_factor(before + 4 * token * hidden, hidden, codes + 4 * token * code, code, as_float(eps))
        rows.scale(terms + 12 * token * rank, factor, gate, rank)
        request, position = divmod(token, block)
        parent_terms = parent_table + 8 * ints(anchors)[request] * rank
        factor = np.float32(1)
        if position > 1:
            parent = token - 1
            parent_terms = terms + 4 * (3 * parent + 1) * rank
            factor = _code_factor(before + 4 * parent * hidden, hidden, codes + 4 * parent * code, code, as_float(eps))
        gated_message(gate, parent_terms, factor, bias, message, rank)
        if position == 0:
            rows.fill(message, rank, 0)
        token = next_task(arguments)


@Kernel
def _finish(arguments: Any) -> None:
    """`after` holds the projected messages when this starts."""
    before, after, norm, weighted, squares, hidden = take_arguments(arguments, 6)
    groups = -(-hidden // SQUARES_GROUP)
    token = next_task(arguments)
    while token < arguments[NUM_TOKENS]:
        offset = 4 * token * hidden
        rows.scale(after + offset, root_mean_square(before + offset, hidden), after + offset, hidden)
        rows.add(before + offset, after + offset, after + offset, hidden)
        for feature in range(hidden):
            floats(weighted + offset)[feature] = floats(after + offset)[feature] * floats(norm)[feature]
        for group in range(groups):
            start = after + offset + 4 * group * SQUARES_GROUP
            size = min(SQUARES_GROUP, hidden - group * SQUARES_GROUP)
            floats(squares)[token * groups + group] = rows.dot(start, start, size)
        token = next_task(arguments)


def accepts(inputs: Sequence[Tensor]) -> bool:
    x, residual, anchors, *weights = inputs
    return anchors.dtype is torch.int32 and all(tensor.dtype is torch.float32 for tensor in (x, residual, *weights))


def scratch(inputs: Sequence[Tensor], **attributes: float) -> list[tuple[int, torch.dtype]]:
    """These are each token's code, its three terms and the message to it."""
    requests, block, _ = inputs[0].shape
    num_terms, code = inputs[5].shape
    return [(requests * block * size, torch.float32) for size in (code, num_terms, num_terms // 3)]


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, eps: float) -> None:
    x, residual, anchors, parent_table, read, mix, bias, write, norm = addresses(*inputs)
    weighted, squares, after, before, gates = addresses(*outputs)
    codes, terms, messages = addresses(*workspace)
    requests, block, hidden = inputs[0].shape
    code = inputs[4].shape[0]
    rank = inputs[6].shape[0]
    num_tokens = requests * block

    def linear(source: int, weight: int, out: int, in_features: int, out_features: int) -> None:
        work = in_features * out_features
        _linear.run(source, weight, out, in_features, out_features, num_tokens=num_tokens, work_per_token=work)

    _add.run(x, residual, before, hidden, num_tokens=num_tokens, work_per_token=0)
    linear(before, read, codes, hidden, code)
    linear(codes, mix, terms, code, 3 * rank)
    tensors = before, codes, terms, anchors, parent_table, bias, gates, messages
    sizes = block, hidden, code, rank
    _send_messages.run(*tensors, *sizes, float_argument(eps), num_tokens=num_tokens, work_per_token=hidden)
    linear(messages, write, after, rank, hidden)
    _finish.run(before, after, norm, weighted, squares, hidden, num_tokens=num_tokens, work_per_token=hidden)
