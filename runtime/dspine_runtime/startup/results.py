"""What the checks at start-up found."""

from typing import Literal, NamedTuple

Outcome = Literal["passed", "remembered", "fallback"]


class Check(NamedTuple):
    """One row of `llm.setup.checks`, and of the table that `dspine doctor` prints."""

    name: str  # An operator, or one of "drafter", "CUDA graphs", "generation" and "batch invariance".
    outcome: Outcome
    detail: str
