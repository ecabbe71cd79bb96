"""Sharing attention's work between programs by the lengths of the requests, which only the device knows.

A request's tokens are cut into query tiles. A tile with more than twice its share of all the keys is split between
several programs, at the bounds of segments. Each program works this out for itself, from the same few numbers.
"""

import triton
import triton.language as tl

from .attention_softmax import SHORTEST_SEGMENT, segment_index, segment_len
from .common import BLOCK_REQUESTS


@triton.jit
def describe_requests(batch: tl.tuple, requests: tl.tensor, A: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return each request's first token, its number of tokens, its context's length, and the range of keys to read.

    The padding at the end of the batch counts as request number `num_requests`, and any later request is empty.
    """
    context_lens, query_ranges, num_requests, num_tokens = batch
    is_real = requests < num_requests
    if A.query_len > 0:
        query_start = requests * A.query_len
        query_len = tl.where(is_real, A.query_len, 0)
    else:
        has_previous = (requests > 0) & (requests <= num_requests)
        previous_end = tl.load(query_ranges + 2 * requests - 1, mask=has_previous, other=num_tokens)
        query_start = tl.where(requests == 0, 0, previous_end)
        query_len = tl.load(query_ranges + 2 * requests + 1, mask=is_real, other=num_tokens) - query_start
    context_len = tl.load(context_lens + requests, mask=is_real, other=0)

    key_start = 0 * context_len
    if A.window > 0:
        key_start = tl.maximum(context_len - A.window + 1, 0) // A.block_n * A.block_n
    # The nodes of a tree share only the tiles that lie wholly in the context.
    key_end = context_len // A.block_n * A.block_n if A.trees else tl.where(is_real, context_len + query_len, 0)
    return query_start, query_len, context_len, key_start, key_end


@triton.jit
def segments_between(key_start: tl.tensor, key_end: tl.tensor) -> tl.tensor:
    return segment_index(key_end - 1) - segment_index(key_start) + 1


@triton.jit
def part_start(key_start: tl.tensor, part: tl.tensor, share: tl.tensor) -> tl.tensor:
    """Return where one part of a split tile begins, which is at the first segment that starts within its share."""
    position = key_start + part * share
    length = segment_len(position)
    return tl.where(part == 0, key_start, tl.cdiv(position, length) * length)


@triton.jit
def find_work(
    batch: tl.tuple, program: tl.tensor, num_shares: tl.tensor, num_slots: tl.tensor, A: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return this program's request, its index among that request's programs, and how the request is split.

    That is its number of parts, the keys in a share, and its first slot in the workspace. A request is left whole if
    `num_slots` has no room for a state of each of its tokens in each of its segments.
    """
    num_requests = batch[2]
    BLOCK_Q: tl.constexpr = A.block_m // A.group
    all_keys = tl.zeros((), tl.int64)
    for start in range(0, num_requests, BLOCK_REQUESTS):
        _, query_lens, _, key_starts, key_ends = describe_requests(batch, start + tl.arange(0, BLOCK_REQUESTS), A)
        all_keys += tl.sum(tl.cdiv(query_lens, BLOCK_Q).to(tl.int64) * (key_ends - key_starts))
    share = tl.maximum(tl.cdiv(all_keys, num_shares).to(tl.int32), SHORTEST_SEGMENT)

    request = 0
    earlier_programs = 0
    first_slot = 0
    num_parts = 0
    scanned = 0
    # The scan goes on while all the programs of every request so far come before this one.
    while (request == scanned) & (scanned <= num_requests):
        requests = scanned + tl.arange(0, BLOCK_REQUESTS)
        _, query_lens, _, key_starts, key_ends = describe_requests(batch, requests, A)
        is_long = key_ends - key_starts > 2 * share
        slots = tl.where(is_long, query_lens * segments_between(key_starts, key_ends), 0)
        is_split = is_long & (first_slot + tl.cumsum(slots, 0) <= num_slots)
        parts = tl.where(is_split, tl.cdiv(key_ends - key_starts, share), 1)
        programs = tl.cdiv(query_lens, BLOCK_Q) * parts
        is_earlier = earlier_programs + tl.cumsum(programs, 0) <= program
        request += tl.sum(is_earlier.to(tl.int32))
        earlier_programs += tl.sum(tl.where(is_earlier, programs, 0))
        first_slot += tl.sum(tl.where(is_earlier, slots, 0))
        num_parts = tl.sum(tl.where(requests == request, parts, 0))
        scanned += BLOCK_REQUESTS
    return request, program - earlier_programs, num_parts, share, first_slot
