"""The sizes that an engine is set up for. `llm.limits` shows them."""

import math
from dataclasses import dataclass

from dspine_runtime.utils.errors import check_integer

PAGE_SIZE = 16
DEFAULT_BATCH_SIZE = 32
GPU_BATCH_SIZE = 256  # On a GPU with the memory for it, the default is as large as this.
DEFAULT_NUM_TOKENS = 2048
CPU_NUM_TOKENS = 512  # A larger prefill pass outgrows a CPU's caches, and is slower for each token.
MAX_BATCH_SIZE = 1024


@dataclass(frozen=True)
class Limits:
    """What vLLM keeps in `SchedulerConfig` and `CacheConfig`. The scheduler and the model runner share one."""

    max_batch_size: int
    max_seq_len: int
    max_num_tokens: int  # The most prompt tokens in one prefill pass.
    kv_cache_tokens: int
    page_size: int = PAGE_SIZE
    prefix_cache_tokens: int = 0  # The most tokens that are kept for later requests. 0 turns prefix caching off.
    window: int = 0  # The drafter's sliding window, if it has pages of its own.
    window_pages: int = 0  # The number of those pages.
    recurrent: bool = False  # The target is a hybrid, with recurrent layers.
    snapshots: int = 0  # How many recurrent states the prefix cache keeps.
    lag: int = 0  # How many output tokens the drafter's KV cache may be behind the target's.
    max_round_tokens: int = 0  # The most that one round verifies. With 0, every request may have the largest tree.

    @property
    def pages(self) -> int:
        """The pages that requests can hold. The KV cache has one more, the null page."""
        return self.kv_cache_tokens // self.page_size

    @property
    def capacity(self) -> int:
        """The longest sequence, with its prompt."""
        return min(self.max_seq_len, self.pages * self.page_size)

    @property
    def table_width(self) -> int:
        """The number of columns in the page table."""
        return math.ceil(self.capacity / self.page_size)


def check_limits(max_positions: int, **given: int | None) -> dict[str, int]:
    """The limits that a user gave, validated for a model that holds `max_positions` tokens."""
    ranges = {
        "max_batch_size": (1, MAX_BATCH_SIZE),
        "max_seq_len": (2, max_positions),
        "kv_cache_tokens": (PAGE_SIZE, math.inf),
        "prefix_cache_tokens": (0, math.inf),
    }
    return {
        name: check_integer(name, value, *ranges.get(name, (1, math.inf)))
        for name, value in given.items()
        if value is not None
    }


def default_limits(max_positions: int) -> dict[str, int]:
    return {"max_batch_size": DEFAULT_BATCH_SIZE, "max_seq_len": max_positions, "max_num_tokens": DEFAULT_NUM_TOKENS}


def full_cache_tokens(sizes: dict[str, int]) -> int:
    """The most KV cache that a full batch can use."""
    return sizes["max_batch_size"] * math.ceil(sizes["max_seq_len"] / PAGE_SIZE) * PAGE_SIZE
