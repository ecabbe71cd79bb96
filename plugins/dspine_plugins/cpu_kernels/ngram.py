"""The CPU kernel of `find_ngram_match`. A task is one request."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dspine_plugins.ngram import CASES, LONGEST_MATCH, MATCH_LENGTHS

from .intrinsics import floats, inline, ints
from .sampling_metadata import TEMPERATURE, settings_of
from .threads import NUM_TOKENS, Kernel, addresses, next_task, take_arguments

_KINDS = CASES[1]


@inline
def _longest_match(text: Any, last: int) -> tuple[int, int]:
    """Return the length of the longest suffix that also occurs earlier, and where its latest occurrence ends."""
    best_length = 0
    best_end = last - 1
    for end in range(last - 1, -1, -1):
        length = 0
        while length < min(LONGEST_MATCH, end + 1) and text[end - length] == text[last - length]:
            length += 1
        if length > best_length:
            best_length = length
            best_end = end
            if length == LONGEST_MATCH:
                break
    return best_length, best_end


@Kernel
def _find_match(arguments: Any) -> None:
    others = take_arguments(arguments, 16)
    edges, candidates, context_lens, req_indices, history, sampling_metadata, case_probs = others[:7]
    tokens, candidate_indices, cases, draft_probs, copy_probs, depth, k, history_width, draft_len = others[7:]
    request = next_task(arguments)
    while request < arguments[NUM_TOKENS]:
        req_index = ints(req_indices)[request]
        last = np.int64(ints(context_lens)[request])
        text = ints(history + 4 * req_index * history_width)
        match_len, match_end = _longest_match(text, last)
        mode = int(settings_of(sampling_metadata, req_index)[TEMPERATURE] > 0)
        parent_index = 0
        for step in range(draft_len):
            token = text[match_end + 1 + step % (last - match_end)]
            position = request * depth + step
            index = 0 if step < depth else k
            while index < k and ints(candidates)[position * k + index] != token:
                index += 1
            kind = 2 if step >= depth or parent_index == k else int(index == k)
            length = min(match_len + step, MATCH_LENGTHS - 1) if match_len else 0
            at = request * draft_len + step
            ints(tokens)[at] = token
            ints(candidate_indices)[at] = index
            ints(cases)[at] = (mode * _KINDS + kind) * MATCH_LENGTHS + length
            floats(draft_probs)[at] = 0 if kind else np.exp(floats(edges)[(position * k + parent_index) * k + index])
            floats(copy_probs)[at] = floats(case_probs)[ints(cases)[at]]
            parent_index = index
        request = next_task(arguments)


def accepts(inputs: Sequence[Tensor]) -> bool:
    return inputs[0].dtype is torch.float32 and all(indices.dtype is torch.int32 for indices in inputs[1:5])


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, draft_len: int) -> None:
    requests, depth, k = inputs[1].shape
    sizes = depth, k, inputs[4].shape[1], draft_len
    _find_match.run(*addresses(*inputs, *outputs), *sizes, num_tokens=requests, work_per_token=inputs[4].shape[1])
