"""The target's choice of a token at each row.

Requests live in slots. `controls` [slots, len(Controls)] float32 and `keys` [slots, 2] int32 hold their settings, and
`owners` [rows] names the slot of each row. A row at position p chooses the token for position p + 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .noise import gumbel
from .operator import like_first, operator

NO_TOKEN = -1
"""The choice of a row whose logits hold NaN or +inf, or allow nothing."""


class Controls(NamedTuple):
    """One row of `controls`. The defaults decode greedily."""

    temperature: float = 0
    top_k: float = torch.inf
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    min_length: float = 0  # No stop token is chosen for a position below this.


def penalize(logits: Tensor, counts: Tensor, prompted: Tensor, controls: Tensor) -> Tensor:
    """Apply the three penalties, given how often each token was generated and whether the prompt holds it."""
    *_, repetition, presence, frequency, _ = controls[..., None].unbind(-2)
    repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
    return torch.where(prompted | (counts > 0), repeated, logits) - frequency * counts - presence * (counts > 0)


@operator(shapes=like_first, dtypes=(torch.float32,), kernel="adjust")
def adjust_logits(
    logits: Tensor,
    tokens: Tensor,
    parents: Tensor,
    positions: Tensor,
    owners: Tensor,
    controls: Tensor,
    bias: Tensor,
    counts: Tensor,
    prompted: Tensor,
    stops: Tensor,
) -> Tensor:
    """Apply each request's logit bias, penalties and minimum length to its rows.

    `bias`, `counts`, `prompted` and `stops` are [slots, vocabulary]. `counts` covers the committed output, and each row
    adds the drafts on its own path, found through `parents` [rows], in which a root is its own parent.
    """
    generated = counts[owners]
    for row, (token, parent) in enumerate(zip(tokens.tolist(), parents.tolist())):
        if parent != row:
            generated[row] = generated[parent]
            generated[row, token] += 1
    settings = controls[owners]
    adjusted = penalize(logits + bias[owners], generated, prompted[owners], settings)
    too_early = positions + 1 < settings[:, Controls._fields.index("min_length")]
    return adjusted.masked_fill_(stops[owners] & too_early[:, None], -torch.inf)


@operator(shapes=lambda logits, *_, greedy: [logits[:1]], dtypes=(torch.int32,), kernel="sample")
def sample(
    logits: Tensor, positions: Tensor, owners: Tensor, controls: Tensor, keys: Tensor, *, greedy: bool
) -> Tensor:
    """Choose argmax(logits / temperature + noise) among the tokens that pass top-k, then top-p, then min-p.

    Ties go to the lower id, and tokens with equal logits pass or fail a filter together.
    `greedy` promises that every temperature is 0.
    """
    top, picks = logits.max(-1)
    if not greedy:
        vocabulary = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
        noise: dict[tuple[int, int], Tensor] = {}  # The siblings in a tree share theirs.
        rows = zip(owners.tolist(), positions.tolist(), controls[owners].tolist(), top.isfinite().tolist())
        for row, (owner, position, settings, finite) in enumerate(rows):
            if finite and Controls(*settings).temperature > 0:
                if (owner, position) not in noise:
                    noise[owner, position] = gumbel(keys[owner], positions[row] + 1, vocabulary)
                picks[row] = _draw(logits[row].float(), top[row], noise[owner, position], Controls(*settings))
    return torch.where(top.isfinite(), picks, NO_TOKEN).int()


def _draw(logits: Tensor, top: Tensor, noise: Tensor, controls: Controls) -> Tensor:
    """Needs no sort. If the winner fails a filter, so does all that is no likelier: try again among the rest."""
    scores = logits / controls.temperature + noise
    pick = scores.argmax()
    if controls.top_k >= len(logits) and controls.top_p >= 1 and controls.min_p <= 0:
        return pick
    weights = ((logits - top) / controls.temperature).exp()
    allowed = torch.inf
    if controls.top_p < 1:
        floor = logits.topk(int(controls.top_k)).values[-1] if controls.top_k < len(logits) else -torch.inf
        allowed = controls.top_p * float((weights * (logits >= floor)).sum())
    while True:
        likelier = logits > logits[pick]
        if (
            likelier.sum() < controls.top_k
            and (weights * likelier).sum() <= allowed
            and weights[pick] >= controls.min_p
        ):
            return pick
        pick = scores.where(likelier, -torch.inf).argmax()
