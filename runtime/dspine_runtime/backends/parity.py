"""Checking that a backend computes what the drafter's PyTorch modules do.

Wrong drafts are rejected and still give the right text, so no other check would notice a broken backend.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dspine_plugins.operator import references_only
from dspine_runtime.config.drafters.block import BlockConfig
from dspine_runtime.core.limits import Limits
from dspine_runtime.models.drafters.block import Tables
from dspine_runtime.spec_decode.block_drafter import Backend, BlockPass
from dspine_runtime.utils.errors import BuildError
from dspine_runtime.utils.graph_capture import capture
from dspine_runtime.utils.streams import side_stream

PARITY_CACHE_TOKENS = 96  # This is room for the two requests of the check, in whole pages.
_CONTEXT_LEN = 40  # This is long enough to cross pages, and ends inside one.
_TOLERANCE = {torch.float32: 5e-3, torch.bfloat16: 6e-2}  # Errors are relative to the norm of the reference.
_SHARED_CANDIDATES = 0.8  # The last few of the top k are nearly tied, so rounding may replace them.


class Parity(NamedTuple):
    """How far a backend's results were from the reference's."""

    context_error: float
    transition_error: float
    shared_candidates: float

    def __str__(self) -> str:
        return (
            f"K/V differ by {self.context_error:.1e}, transitions by {self.transition_error:.1e}, "
            f"and {self.shared_candidates:.0%} of candidates are the same"
        )


@torch.inference_mode()
def check_parity(
    config: BlockConfig, backend: Backend, reference: Backend, embedding: Tensor, tables: Tables, built: dict[str, int]
) -> Parity:
    """Run both backends on one seeded input, and raise BuildError if they differ.

    `built` holds the limits that `backend` was built for. `reference` must be the PyTorch modules, which here run each
    operator's reference implementation and none of our kernels.
    """
    device = embedding.device
    generator = torch.Generator().manual_seed(0)
    requests = min(2, built["max_batch_size"])
    length = min(_CONTEXT_LEN, built["max_seq_len"])
    limits = Limits(requests, length, length, PARITY_CACHE_TOKENS)
    pages = torch.arange(limits.pages, 0, -1).view(requests, -1)[:, : limits.table_width]
    positions = torch.arange(length)
    slot_mapping = pages[:, positions // limits.page_size] * limits.page_size + positions % limits.page_size
    aux_hidden_states = torch.randn(
        requests, length, len(config.target_layer_ids) * config.decoder.hidden, generator=generator
    ).to(embedding)
    anchors = torch.randint(config.decoder.vocabulary, (requests,), generator=generator)
    context_lens = torch.tensor([length, length // 2][:requests])
    anchors, context_lens, pages = (tensor.to(device, torch.int32) for tensor in (anchors, context_lens, pages))
    positions = positions.to(device, torch.int32)
    slot_mapping = slot_mapping.to(device, torch.int32)

    def run(backend: Backend, count: int, *, as_served: bool) -> tuple[Tensor, ...]:
        """Return the keys and values that the backend caches, and then its drafts for `count` requests."""
        drafter = BlockPass(config, backend, embedding, tables, limits)
        for request in range(requests):
            for chunk in torch.arange(length, device=device).split(built["max_num_tokens"]):
                drafter.update_context(
                    aux_hidden_states[request, chunk], positions[chunk], slot_mapping[request, chunk]
                )
        draft = partial(drafter.draft, anchors[:count].clone(), context_lens[:count].clone(), pages[:count].clone())
        replay = capture(draft, device) if as_served else draft
        return drafter.kv_caches.flatten(1, 2)[:, slot_mapping], *(tensor.clone() for tensor in replay())

    # A compiler makes one variant for a single request, and another for more.
    parities = []
    for count in range(1, requests + 1):
        with side_stream(device):
            found = run(backend, count, as_served=True)
            with references_only():
                expected = run(reference, count, as_served=False)
        parities.append(_compare(found, expected))
        tolerance = _TOLERANCE[embedding.dtype]
        context_error, transition_error, shared = parities[-1]
        if not (context_error <= tolerance and transition_error <= tolerance and shared >= _SHARED_CANDIDATES):
            raise BuildError(f"the {backend.name} backend does not match the reference: {parities[-1]}")
    return parities[-1]


def _compare(results: tuple[Tensor, ...], expected_results: tuple[Tensor, ...]) -> Parity:
    kv, candidates, transitions, *confidence = results
    expected_kv, expected_candidates, expected_transitions, *expected_confidence = expected_results

    # The two may order their candidates differently. Find each expected candidate among those that were found.
    is_shared, indices = (expected_candidates[..., None] == candidates[..., None, :]).max(-1)
    # A candidate's parents are the candidates of the depth before. At the first depth, the parent is the anchor.
    parent_indices = indices.roll(1, 1)
    parent_indices[:, 0] = 0
    parent_is_shared = is_shared.roll(1, 1)
    parent_is_shared[:, 0] = True

    aligned = transitions.take_along_dim(parent_indices[..., None], 2).take_along_dim(indices[:, :, None], 3)
    shared_pairs = parent_is_shared[..., None] & is_shared[:, :, None]
    errors = [_relative_error(aligned[shared_pairs], expected_transitions[shared_pairs])]
    for found, expected in zip(confidence, expected_confidence):
        # A relative error means little for logits near zero, so confidences are compared as probabilities.
        found = found.take_along_dim(parent_indices, 2)
        errors.append(_relative_error(found[parent_is_shared].sigmoid(), expected[parent_is_shared].sigmoid()))
    worst_error = float(torch.tensor(errors).max())  # Unlike Python's `max`, this keeps a NaN.
    return Parity(_relative_error(kv, expected_kv), worst_error, float(is_shared.float().mean()))


def _relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm())
