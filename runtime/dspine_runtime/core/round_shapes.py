"""The sizes that rounds and short prefill passes come in. On a GPU, each has a CUDA graph of its own."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from dspine_runtime.sampling_params import SamplingParams

from .limits import Limits

_FREE_TOKENS = 128  # A GPU verifies about this many tokens in the time that it takes to read the weights for one.
_MOST_TOKENS_A_REQUEST = 16  # In a larger batch, bigger trees than this never pay for themselves.
_FREE_DRAFT_REQUESTS = 16  # For more requests than this, a block drafter's time grows with the length of its block.
_SHORT_PREFILLS = (64, 128, 256)  # For more tokens than these, the GPU takes longer than the host takes to launch.
_SHORT_PREFILL_REQUESTS = 8


class SamplerMode(IntEnum):
    """How much of the sampler a batch needs. Each mode can also serve the requests of the modes before it."""

    GREEDY = 0
    SAMPLED = 1
    FULL = 2  # It adds logit bias, penalties, a minimum length and logprobs.

    @classmethod
    def needed_by(cls, params: SamplingParams) -> "SamplerMode":
        if params.adjusts_logits or params.logprobs is not None:
            return cls.FULL
        return cls.SAMPLED if params.effective_temperature else cls.GREEDY


class RoundShape(NamedTuple):
    """Everything about a round that a captured CUDA graph fixes."""

    requests: int  # The batch size, with any padding.
    num_tokens: int  # The token budget: how many tree nodes the target verifies, over all the requests.
    nodes: int  # The size of each request's tree before it is cut to fit the budget. With 1, nothing is drafted.
    sampler_mode: SamplerMode = SamplerMode.GREEDY
    guided: bool = False  # Some request has a grammar, so the host takes part in the round.
    ngram_only: bool = False  # The drafter's model is paused, and only n-grams draft. No CUDA graph has this.

    @classmethod
    def plain(cls, requests: int) -> "RoundShape":
        """An ordinary decoding step, with one token for each request."""
        return cls(requests, requests, 1)

    @property
    def useful_depth(self) -> int:
        """How deep a drafter need guess. In a large batch, few trees get more than twice their share of the budget."""
        if self.requests <= _FREE_DRAFT_REQUESTS:
            return self.nodes - 1
        return min(2 * self.num_tokens // self.requests, self.nodes) - 1


class PrefillShape(NamedTuple):
    """The size of a prefill pass, with any padding."""

    requests: int
    num_tokens: int


def short_prefills(limits: Limits) -> list[PrefillShape]:
    """The prefill passes that have CUDA graphs, in ascending order."""
    requests = min(_SHORT_PREFILL_REQUESTS, limits.max_batch_size)
    return [
        PrefillShape(requests, size) for size in sorted({min(size, limits.max_num_tokens) for size in _SHORT_PREFILLS})
    ]


@dataclass(frozen=True)
class RoundShapes:
    """The shapes that one engine may use."""

    nodes: int  # The largest tree, with its root.
    adaptive: bool = False  # The planner chooses among several token budgets. Otherwise every tree is verified whole.

    def budgets(self, requests: int) -> list[int]:
        """The token budgets that a drafting round may have, in ascending order."""
        whole_trees = requests * self.nodes
        if not self.adaptive:
            return [whole_trees]
        largest = min(whole_trees, max(_MOST_TOKENS_A_REQUEST * requests, _FREE_TOKENS))
        smallest = min(2 * requests, whole_trees)
        return sorted({max(largest // divisor, smallest) for divisor in (4, 2, 1)})

    def for_batch(self, requests: int) -> list[RoundShape]:
        """The plain round, and then a drafting round for each budget."""
        shapes = [RoundShape.plain(requests)]
        if self.nodes > 1:
            shapes += [RoundShape(requests, budget, self.nodes) for budget in self.budgets(requests)]
        return shapes

    def largest(self, requests: int) -> RoundShape:
        """The round that needs the most memory."""
        return self.for_batch(requests)[-1]._replace(sampler_mode=SamplerMode.FULL, guided=True)


def batch_buckets(most: int) -> list[int]:
    """The sizes that batches are padded to: 1, 2, 4, 8, 12, 16, 24, 32, 48 and so on, ending at `most`."""
    powers = [1 << exponent for exponent in range(most.bit_length())]
    halfway = [3 * power // 2 for power in powers if power >= 8]
    return sorted({size for size in (*powers, *halfway) if size < most} | {most})
