"""Paged attention under a tree mask. The same mask covers draft trees, draft blocks and prefill."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from torch import Tensor

from .accept import MAX_NODES
from .attention_reference import PLAIN_SOFTMAX, Softmax, reference_attention
from .operator import Shape, is_traced, operator

may_split = ContextVar("may_split", default=True)
"""Whether the GPU kernel may share a long request's keys between programs."""


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """Says which request each token of a forward pass belongs to, and what it attends to. All tensors are int32.

    The requests' tokens lie back to back from index 0, and any tokens after the last request are padding.
    """

    page_table: Tensor
    """[requests, pages] holds the KV cache pages of each request, like vLLM's block table."""
    context_lens: Tensor
    """[requests] counts the tokens that were in the KV cache before this pass."""
    query_ranges: Tensor
    """[requests, 2] holds the start and the end of each request's tokens, like vLLM's `query_start_loc` in pairs."""
    positions: Tensor
    """[tokens] holds each token's position in its sequence. Siblings in a tree have the same one."""
    dfs_ranges: Tensor
    """[tokens, 2] holds the times at which a depth-first walk enters and leaves each token.

    Token i attends to token j of the same request when enter[j] <= enter[i] < leave[j]: j is i or an ancestor of i.
    """
    prefill: bool = False
    """This is True for a chunk of a prompt, which has many tokens, none of which attends to a later one."""
    slot_mapping: Tensor | None = None
    """[tokens] holds the KV slots, in order behind the context, that the tokens are written to before they attend.

    It is None if the pass only reads the KV cache.
    """
    nodes: int = MAX_NODES
    """Outside prefill, this is the most tokens that a request has in this pass."""


def paged_attention(
    qkv: Tensor, kv_cache: Tensor, metadata: AttentionMetadata, window: int, softmax: Softmax = PLAIN_SOFTMAX
) -> Tensor:
    """Call `tree_attention` with the tensors of `metadata`.

    Where the operator would run its reference, the reference gets `metadata` itself, so that all the layers of a pass
    share their masks and page look-ups.
    """
    if not is_traced(qkv) and tree_attention.choose((qkv, kv_cache)) == "reference":
        return reference_attention(qkv, kv_cache, metadata, window, softmax)
    return tree_attention(
        qkv,
        kv_cache,
        metadata.page_table,
        metadata.context_lens,
        metadata.query_ranges,
        metadata.positions,
        metadata.dfs_ranges,
        softmax.sinks,
        window=window,
        prefill=metadata.prefill,
        nodes=metadata.nodes,
        scale=softmax.scale,
        soft_cap=softmax.soft_cap,
    )


@contextlib.contextmanager
def without_splitting() -> Iterator[None]:
    """Make the GPU kernel keep each request's keys in one program, as it does by itself only in a large batch."""
    token = may_split.set(False)
    try:
        yield
    finally:
        may_split.reset(token)


def attention_shape(qkv: Shape, kv_cache: Shape, *_: Shape, **__: object) -> list[Shape]:
    num_q_heads = qkv[1] - 2 * kv_cache[3]
    return [(qkv[0], num_q_heads, qkv[2])]


@operator(shapes=attention_shape)
def tree_attention(
    qkv: Tensor,
    kv_cache: Tensor,
    page_table: Tensor,
    context_lens: Tensor,
    query_ranges: Tensor,
    positions: Tensor,
    dfs_ranges: Tensor,
    sinks: Tensor | None = None,
    *,
    window: int,
    prefill: bool,
    nodes: int,
    scale: float = 0.0,
    soft_cap: float = 0.0,
) -> Tensor:
    """Each token attends to its request's cached context, to itself and to its ancestors in this pass.

    `qkv` is [tokens, heads, dim], as in `norm_rope`. `kv_cache` is [pages, page size, 2, kv heads, dim] and is only
    read. `AttentionMetadata` describes the other inputs. A token sees the last `window` positions, including its own,
    and 0 means no limit. Padding gives zeros. Outside prefill, a token's NaN reaches only the tokens that attend to it.
    `Softmax` describes `sinks`, `scale` and `soft_cap`.
    """
    metadata = AttentionMetadata(page_table, context_lens, query_ranges, positions, dfs_ranges, prefill)
    return reference_attention(qkv, kv_cache, metadata, window, Softmax(scale, soft_cap, sinks))
