"""N-gram (prompt-lookup) drafts: the tokens that followed the same suffix earlier in the prompt or the output."""

from typing import NamedTuple

import torch
from torch import Tensor

from .operator import operator

LONGEST_MATCH = 32
"""The search compares at most this many tokens, which bounds its cost."""
MATCH_LENGTHS = 64
"""A match grows as its draft is accepted. Lengths from 0 to one less than this are told apart."""
CASES = (2, 3, MATCH_LENGTHS)
"""The shape of the table of cases that an n-gram draft token can be in. Each case has a learned copy probability.

Axis 0 says whether the request is greedy or sampled. Axis 1 says whether the token is among the drafter's candidates
(0), is not (1), or follows a parent that the drafter has not scored (2). Axis 2 is the number of tokens that match
before it, and is 0 if there is no match.
"""


class NgramMatch(NamedTuple):
    """One n-gram draft for each request. Each field is [requests, draft_len]."""

    tokens: Tensor
    candidate_indices: Tensor  # This is the token's index among the k candidates of its depth, or k if it is absent.
    cases: Tensor  # This is a flat index into a table of shape `CASES`.
    draft_probs: Tensor  # This is the drafter's probability for the token given the one before, or 0 if it has none.
    copy_probs: Tensor  # This is the probability that the target goes on copying, in the token's case.


@operator(
    shapes=lambda edges, *_, draft_len: [(edges[0], draft_len)] * 5,
    dtypes=(torch.int32, torch.int32, torch.int32, None, None),
)
def find_ngram_match(
    edges: Tensor,
    candidates: Tensor,
    context_lens: Tensor,
    req_indices: Tensor,
    history: Tensor,
    sampling_metadata: Tensor,
    case_probs: Tensor,
    *,
    draft_len: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Find the latest earlier occurrence of each request's longest suffix, and return the fields of `NgramMatch`.

    `history` [max requests, tokens] holds each request's token ids, with the anchor at index `context_lens`. A draft
    that runs into the end of the text goes on by repeating itself. `edges` comes from `score_edges`. `case_probs`
    has the shape `CASES`, and holds the copy probability of each case.
    """
    _, depth, k = candidates.shape
    temperatures = sampling_metadata[req_indices, 0].tolist()
    requests = zip(edges, candidates.tolist(), context_lens.tolist(), req_indices.tolist(), temperatures)
    drafts = []
    for request_edges, ids, context_len, req_index, temperature in requests:
        text = history[req_index, : context_len + 1]
        match_len, match_end = _longest_match(text)
        continuation = text[match_end + 1 : match_end + 1 + draft_len].tolist()
        mode = int(temperature > 0)
        steps = []
        parent_index = 0
        for step in range(draft_len):
            token = continuation[step % len(continuation)]
            index = ids[step].index(token) if step < depth and token in ids[step] else k
            kind = 2 if step >= depth or parent_index == k else int(index == k)
            length = min(match_len + step, MATCH_LENGTHS - 1) if match_len else 0
            case = (mode * CASES[1] + kind) * MATCH_LENGTHS + length
            draft_prob = float(request_edges[step, parent_index, index].exp()) if kind == 0 else 0.0
            steps.append((token, index, case, draft_prob))
            parent_index = index
        drafts.append(list(zip(*steps)))
    tokens, candidate_indices, cases, draft_probs = zip(*drafts)
    return (
        req_indices.new_tensor(tokens),
        req_indices.new_tensor(candidate_indices),
        req_indices.new_tensor(cases),
        edges.new_tensor(draft_probs),
        case_probs.take(req_indices.new_tensor(cases, dtype=torch.int64)),
    )


def _longest_match(text: Tensor) -> tuple[int, int]:
    """Return the length of the longest suffix that also occurs earlier, and where its latest occurrence ends."""
    ends = (text[:-1] == text[-1]).nonzero()
    if not len(ends):
        return 0, len(text) - 2
    back = torch.arange(min(LONGEST_MATCH, len(text)), device=text.device)
    is_equal = (text[ends - back] == text[-1 - back]) & (ends >= back)
    match_lens = is_equal.cumprod(1).sum(1)
    # One number orders the matches by length first, and by position second.
    best = (match_lens * len(text) + ends[:, 0]).max()
    return divmod(int(best), len(text))
