"""Exact top-k without a sort. The k largest logits lie in the k chunks that have the largest maxima."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launching import Launchable
from .common import INF, block_size
from .synchronization import arrival_counters, finishes_last, wait_for_inputs

CHUNK = 128
"""A token's last program holds k chunks of this many logits in registers."""
_CHUNKS_PER_PROGRAM = 32
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def _load_chunks(
    logits: tl.tensor, chunks: tl.tensor, VOCABULARY: tl.constexpr, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the ids and the logits of `chunks`.

    NaN and -inf become the lowest finite value, so that -inf can mark an id that does not exist or is already taken.
    """
    ids = chunks[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    token_logits = logits + tl.program_id(0).to(tl.int64) * VOCABULARY
    values = tl.load(token_logits + ids, mask=ids < VOCABULARY, other=0.0).to(tl.float32)
    values = tl.where(values > _LOWEST, values, _LOWEST)
    return ids, tl.where(ids < VOCABULARY, values, -INF)


@Launchable
@triton.jit
def _top_k(
    logits: tl.tensor, maxima: tl.tensor, counters: tl.tensor, out: tl.tensor,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, K: tl.constexpr,
    CHUNKS_PER_PROGRAM: tl.constexpr, BLOCK_C: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program stores the maxima of some chunks of one token's logits. The last to finish chooses the ids."""
    wait_for_inputs(PDL)
    chunks = tl.program_id(1) * CHUNKS_PER_PROGRAM + tl.arange(0, CHUNKS_PER_PROGRAM)
    _, values = _load_chunks(logits, chunks, VOCABULARY, CHUNK)
    tl.store(maxima + tl.program_id(0) * CHUNKS + chunks, tl.max(values, 1), mask=chunks < CHUNKS)
    if finishes_last(counters + tl.program_id(0), tl.num_programs(1)):
        _store_best_ids(logits, maxima, out, VOCABULARY, CHUNK, CHUNKS, K, BLOCK_C)


@triton.jit
def _store_best_ids(
    logits: tl.tensor, maxima: tl.tensor, out: tl.tensor,
    VOCABULARY: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, K: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """Find the token's K best chunks, and then the K best ids in those."""
    chunks = tl.arange(0, BLOCK_C)
    offs_k = tl.arange(0, K)
    chunk_maxima = tl.load(maxima + tl.program_id(0) * CHUNKS + chunks, mask=chunks < CHUNKS, other=-INF)
    chosen = tl.full((K,), CHUNKS, tl.int32)
    for rank in range(min(K, CHUNKS)):
        best = tl.argmax(chunk_maxima, 0)
        chosen = tl.where(offs_k == rank, best, chosen)
        chunk_maxima = tl.where(chunks == best, -INF, chunk_maxima)

    ids, values = _load_chunks(logits, chosen, VOCABULARY, CHUNK)
    for rank in range(K):
        best = tl.min(tl.where(values == tl.max(values), ids, VOCABULARY))
        chosen = tl.where(offs_k == rank, best, chosen)
        values = tl.where(ids == best, -INF, values)
    num_smaller = tl.sum((chosen[None, :] < chosen[:, None]).to(tl.int32), 1)
    tl.store(out + tl.program_id(0) * K + num_smaller, chosen)


def scratch(inputs: Sequence[Tensor], *, k: int) -> list[tuple[int, torch.dtype]]:
    vocabulary = inputs[0].shape[-1]
    num_tokens = inputs[0].numel() // vocabulary
    return [(num_tokens * triton.cdiv(vocabulary, CHUNK), torch.float32)]


def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Sequence[Tensor], *, k: int) -> None:
    vocabulary = inputs[0].shape[-1]
    num_tokens = inputs[0].numel() // vocabulary
    chunks = triton.cdiv(vocabulary, CHUNK)
    _top_k[num_tokens, triton.cdiv(chunks, _CHUNKS_PER_PROGRAM)](
        *inputs, *workspace, arrival_counters(inputs[0].device), *outputs,
        vocabulary, CHUNK, chunks, k, _CHUNKS_PER_PROGRAM, block_size(chunks),
    )  # fmt: skip
