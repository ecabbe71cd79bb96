"""The chunks of a prefill pass as one int32 vector, which reaches the device in one copy and can feed a CUDA graph."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dspine_plugins.attention import AttentionMetadata
from dspine_plugins.pack import PADDING_REQ_INDEX
from dspine_runtime.core.round_shapes import PrefillShape
from dspine_runtime.core.scheduler_output import PrefillChunk
from dspine_runtime.layers.attention_metadata import lay_out_chunks

_ALIGNMENT = 4  # Triton compiles a kernel again for a tensor that does not start at a multiple of 16 bytes.
_NO_CHUNK = PrefillChunk(PADDING_REQ_INDEX, start=0, end=0, is_last=False)


class PrefillBatch(NamedTuple):
    """Views of that vector. `AttentionMetadata` describes those that are not described here."""

    req_indices: Tensor  # [requests]
    context_lens: Tensor  # [requests]
    query_ranges: Tensor  # [requests, 2]
    last_tokens: Tensor  # [requests]: the index of each chunk's last token in the pass.
    last_positions: Tensor  # [requests]: that token's position.
    roots: Tensor  # [requests]: counts from 0.
    root_ranges: (
        Tensor  # [requests, 2]: a range that holds the root if the chunk completes its prompt, or else is empty.
    )
    token_to_req: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    dfs_ranges: Tensor  # [tokens, 2]

    @classmethod
    def view(cls, vector: Tensor, shape: PrefillShape) -> "PrefillBatch":
        requests, num_tokens = shape
        shapes = [
            *[(requests,), (requests,), (requests, 2), (requests,), (requests,), (requests,), (requests, 2)],
            *[(num_tokens,), (num_tokens,), (num_tokens, 2)],
        ]
        fields = []
        start = 0
        for sizes in shapes:
            size = int(np.prod(sizes))
            fields.append(vector[start : start + size].view(sizes))
            start += size + -size % _ALIGNMENT
        return cls(*fields)

    def attn_metadata(self, page_table: Tensor, slot_mapping: Tensor) -> AttentionMetadata:
        tensors = page_table, self.context_lens, self.query_ranges, self.positions, self.dfs_ranges
        return AttentionMetadata(*tensors, prefill=True, slot_mapping=slot_mapping)


def shape_of(chunks: Sequence[PrefillChunk]) -> PrefillShape:
    return PrefillShape(len(chunks), sum(chunk.end - chunk.start for chunk in chunks))


def pack_chunks(chunks: Sequence[PrefillChunk], shape: PrefillShape) -> np.ndarray:
    """Return the vector for `chunks`, padded to `shape` with empty chunks and with tokens of the padding request."""
    chunks = [*chunks, *[_NO_CHUNK] * (shape.requests - len(chunks))]
    req_indices, starts, ends, is_last = np.array([chunk[:4] for chunk in chunks]).T
    query_ranges, positions, dfs_ranges = lay_out_chunks(starts, ends - starts)
    padding = shape.num_tokens - len(positions)
    roots = np.arange(shape.requests)
    fields = (
        req_indices,
        starts,
        query_ranges,
        np.maximum(query_ranges[:, 1] - 1, 0),
        np.maximum(ends - 1, 0),
        roots,
        np.stack((roots, roots + is_last), 1),
        np.append(req_indices.repeat(ends - starts), [PADDING_REQ_INDEX] * padding),
        np.append(positions, [0] * padding),
        np.append(dfs_ranges, [0, 1] * padding),
    )
    return np.concatenate([np.append(field, [0] * (-field.size % _ALIGNMENT)) for field in fields]).astype(np.int32)
