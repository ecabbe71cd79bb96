"""The CPU kernel of `transition_cache`. A task is one draft position of one request."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import rows
from .injection import gated_message, root_mean_square
from .intrinsics import allocate, floats, free, inline, ints, prefetch
from .threads import NUM_TOKENS, Kernel, addresses, as_float, float_argument, next_task, take_arguments


@inline
def _prefetch_rows(table: int, tokens: Any, count: int, width: int) -> None:
    for index in range(count):
        for offset in range(0, 4 * width, 64):
            prefetch(table + 4 * tokens[index] * width + offset)


@Kernel
def _transitions(arguments: Any) -> None:
    others = take_arguments(arguments, 17)
    before, gate, projected, anchors, candidates, head, parent_table, child_table, gram, bias, norm, out = others[:12]
    block, hidden, rank, k, norm_eps = others[12:]
    depth = block - 1
    messages = allocate(4 * (2 * k * rank + hidden + k))  # [k, rank]
    through_gram = messages + 4 * k * rank  # [k, rank]
    normed = through_gram + 4 * k * rank
    base_logits = floats(normed + 4 * hidden)

    task = next_task(arguments)
    while task < arguments[NUM_TOKENS] // block * depth:
        request, position = divmod(task, depth)
        token = request * block + position + 1
        u = before + 4 * token * hidden
        logits = out + 4 * task * k * k
        children = ints(candidates + 4 * task * k)
        # At depth 0 every parent is the anchor, so one row is computed and then copied.
        parents = ints(candidates + 4 * (task - 1) * k) if position else ints(anchors + 4 * request)
        num_parents = k if position else 1
        _prefetch_rows(parent_table, parents, num_parents, 2 * rank)
        _prefetch_rows(child_table, children, k, rank)

        scale = root_mean_square(u, hidden)
        for parent in range(num_parents):
            message = messages + 4 * parent * rank
            parent_terms = parent_table + 8 * parents[parent] * rank
            gated_message(gate + 4 * token * rank, parent_terms, np.float32(1), bias, message, rank)
            rows.scale(message, scale, message, rank)
        for index in range(rank):  # The Gram matrix is symmetric, so its rows serve as its columns.
            rows.dot_each(messages, num_parents, rank, gram + 4 * index * rank, through_gram + 4 * index, 4 * rank)
        for index in range(hidden):
            floats(normed)[index] = floats(u)[index] * floats(norm)[index]
        for child in range(k):
            _prefetch_rows(head, ints(candidates + 4 * (task * k + child + 1)), min(k - child - 1, 1), hidden)
            child_row = child_table + 4 * children[child] * rank
            rows.dot_each(messages, num_parents, rank, child_row, logits + 4 * child, 4 * k)
            base_logits[child] = rows.dot(normed, head + 4 * children[child] * hidden, hidden)

        for parent in range(num_parents):
            message = messages + 4 * parent * rank
            added_squares = np.float32(2) * rows.dot(message, projected + 4 * token * rank, rank)
            added_squares += rows.dot(message, through_gram + 4 * parent * rank, rank)
            mean_square = scale * scale + added_squares / np.float32(hidden)
            mean_square = np.float32(0) if mean_square < 0 else mean_square
            factor = np.float32(1) / np.sqrt(mean_square + as_float(norm_eps))
            row = floats(logits + 4 * parent * k)
            for child in range(k):
                row[child] = (row[child] + base_logits[child]) * factor
        for parent in range(num_parents, k):
            rows.copy(logits, logits + 4 * parent * k, k)
        task = next_task(arguments)
    free(messages)


def accepts(inputs: Sequence[Tensor]) -> bool:
    are_int32 = all(tokens.dtype is torch.int32 for tokens in inputs[3:5])
    return are_int32 and all(tensor.dtype is torch.float32 for tensor in (*inputs[:3], *inputs[5:]))


def launch(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, norm_eps: float
) -> None:
    requests, block, hidden = inputs[0].shape
    rank = inputs[1].shape[2]
    k = inputs[4].shape[2]
    sizes = block, hidden, rank, k, float_argument(norm_eps)
    work = k * rank * (rank + k)
    _transitions.run(*addresses(*inputs, *outputs), *sizes, num_tokens=requests * block, work_per_token=work)
