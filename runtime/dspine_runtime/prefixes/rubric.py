"""What the target is asked about an answer, and how much of the answer its replies keep."""

from collections.abc import Sequence
from typing import NamedTuple

from ..params import PrefixVerification
from ..text.tokenizer import Tokenizer

_LABELS = ("Yes", "No")
_LONGEST_SUFFIX = 1024


class Rubric(NamedTuple):
    suffix: list[int]  # Ends the answer's turn, asks the question, and opens the reply.
    yes: int
    no: int

    @classmethod
    def write(cls, tokenizer: Tokenizer, question: str) -> "Rubric":
        """The suffix is the end that two conversations share, if they differ only in the answer before the question."""
        if not tokenizer.has_template:
            raise ValueError("prefix_verification needs a model that has a chat template")
        turns = [[("user", "Hi"), ("assistant", mark), ("user", question)] for mark in "07"]
        first, second = (
            tokenizer.encode_chat(
                [{"role": r, "content": c} for r, c in own], {"enable_thinking": False}, _LONGEST_SUFFIX
            )
            for own in turns
        )
        shared = next(count for count, (a, b) in enumerate(zip(reversed(first), reversed(second))) if a != b)
        return cls(first[-shared:], *(tokenizer.first_token(label) for label in _LABELS))


class Judgement(NamedTuple):
    drafted: int  # Tokens in the small model's answer.
    kept: int  # Those that the output starts with.
    scores: dict[int, float]  # By the length of each prefix, the target's chance of saying that it is correct.


def cut_points(length: int, spacing: int) -> list[int]:
    return [*range(spacing, length, spacing), length]


def judge(answer: Sequence[int], scores: dict[int, float], rule: PrefixVerification) -> Judgement:
    """The last cut is the whole answer, which only `full` can keep."""
    *prefixes, (_, last) = scores.items()
    kept = 0
    for cut, score in prefixes:
        if not score >= rule.prefix:
            break
        kept = cut
    return Judgement(len(answer), len(answer) if last >= rule.full else kept, scores)
