"""The CPU kernel of `select_tree`. A task is one request."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dspine_plugins.select import MIN_PROB

from .intrinsics import allocate, doubles, floats, free, inline, ints, longs
from .threads import NUM_TOKENS, Kernel, addresses, next_task, take_arguments

_NONE = -1


@inline
def _cheapest(costs: Any, count: int) -> int:
    """Return the first index of the lowest cost. NaN marks a child that is taken or does not exist."""
    best = _NONE
    for index in range(count):
        if not np.isnan(costs[index]) and (best == _NONE or costs[index] < costs[best]):
            best = index
    return best


@Kernel
def _select_tree(arguments: Any) -> None:
    others = take_arguments(arguments, 15)
    edges, candidates, anchors, ngram_tokens, ngram_indices, draft_probs, copy_probs = others[:7]
    all_tokens, all_parents, all_scores, depth, k, ngram_len, nodes, chain = others[7:]
    # A cost is a path's negative log-probability. Child k is an n-gram token that is not among the candidates.
    child_costs = allocate(8 * nodes * (k + 5))  # [nodes, k + 1]
    best_costs = doubles(child_costs + 8 * nodes * (k + 1))  # This is the cost of each node's best unused child.
    best_children = longs(child_costs + 8 * nodes * (k + 2))
    depths = longs(child_costs + 8 * nodes * (k + 3))
    ngram_children = longs(child_costs + 8 * nodes * (k + 4))  # This says which child continues the n-gram draft.

    request = next_task(arguments)
    while request < arguments[NUM_TOKENS]:
        token = ints(anchors)[request]
        parent = index = level = 0
        cost = 0.0
        on_ngram = True
        for node in range(nodes):
            ints(all_tokens)[request * nodes + node] = token
            ints(all_parents)[request * nodes + node] = parent
            floats(all_scores)[request * nodes + node] = -cost
            depths[node] = level

            costs = doubles(child_costs + 8 * node * (k + 1))
            step = request * ngram_len + level
            has_ngram_child = on_ngram and level < ngram_len
            copy_prob = np.float64(floats(copy_probs)[step]) if has_ngram_child else 0.0
            cost_without_copying = cost - np.log(1 - copy_prob)
            logprobs = floats(edges + 4 * ((request * depth + level) * k + index) * k)
            for child in range(k + 1):
                is_scored = level < depth and index < k and child < k
                costs[child] = cost_without_copying - logprobs[child] if is_scored else np.nan
            ngram_children[node] = ints(ngram_indices)[step] if has_ngram_child else _NONE
            if has_ngram_child:
                prob = copy_prob + (1 - copy_prob) * floats(draft_probs)[step]
                costs[ngram_children[node]] = cost - np.log(max(prob, MIN_PROB))

            for changed in (parent, node):
                changed_costs = doubles(child_costs + 8 * changed * (k + 1))
                best = _cheapest(changed_costs, k + 1)
                best_children[changed] = best
                best_costs[changed] = np.nan if best == _NONE or (chain and changed != node) else changed_costs[best]
            parent = _cheapest(best_costs, node + 1)
            if parent == _NONE:  # The edges hold NaN, or too few paths. The last node is then repeated.
                parent = ints(all_parents)[request * nodes + node]
                cost = np.inf
                continue
            index = best_children[parent]
            cost = best_costs[parent]
            doubles(child_costs)[parent * (k + 1) + index] = np.nan
            level = depths[parent] + 1
            on_ngram = index == ngram_children[parent]
            if on_ngram:
                token = ints(ngram_tokens)[request * ngram_len + level - 1]
            else:
                token = ints(candidates)[(request * depth + level - 1) * k + index]
        request = next_task(arguments)
    free(child_costs)


def accepts(inputs: Sequence[Any]) -> bool:
    return inputs[0].dtype is torch.float32 and all(tokens.dtype is torch.int32 for tokens in inputs[1:3])


def launch(
    inputs: Sequence[Any], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, nodes: int, chain: bool
) -> None:
    requests, depth, k = inputs[1].shape
    ngram_len = 0 if inputs[3] is None else inputs[3].shape[1]
    sizes = depth, k, ngram_len, nodes, chain
    _select_tree.run(*addresses(*inputs, *outputs), *sizes, num_tokens=requests, work_per_token=8 * nodes * k)
