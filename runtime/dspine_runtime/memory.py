"""How much cache fits beside the weights."""

import math
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from .checkpoints.decoder import DecoderConfig
from .limits import PAGE_SIZE, Limits, full_cache_tokens

GPU_SHARE = 0.9  # Of the memory that is free once the weights are loaded.
HOST_SHARE = 0.5  # Of the machine's memory, for weights and cache.
HOST_PREFIX_SHARE = 0.05  # A CPU's pages take memory only once used, and kept prefixes would come to use them all.


def host_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def size_of(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in set(tensors))


def fit_cache(
    sizes: dict[str, int],
    models: Sequence[DecoderConfig],
    weights: Sequence[Tensor],
    rows: int,
    most: int | None = None,
) -> Limits:
    """Size the cache: as asked, or else what fits beside weights and passes, up to what a full batch can use.

    The target comes first in `models`, and its embedding in `weights`. A round has at most `rows` rows, and the
    engines address at most `most` tokens.
    """
    device, itemsize, asked = weights[0].device, weights[0].element_size(), sizes.get("kv_cache_tokens")
    token_bytes = itemsize * sum(model.layers * math.prod(model.cell_shape) for model in models)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        spare = GPU_SHARE * torch.cuda.mem_get_info(device)[0]
        fits = int(spare - _pass_bytes(models[0], rows, sizes["max_num_tokens"], itemsize)) // token_bytes
    else:  # Pages cost nothing until they are touched, so the caller's figure stands.
        fits = asked or int(HOST_SHARE * host_memory() - size_of(weights)) // token_bytes
    fits = max(min(fits, most or fits), 0)
    tokens = min(asked or fits, full_cache_tokens(sizes))
    if tokens > fits:
        raise ValueError(f"kv_cache_tokens is {asked}, but only {fits} fit on {device}")
    if tokens < PAGE_SIZE:
        raise ValueError(f"the weights leave no room for a cache on {device}; set kv_cache_tokens, or a smaller batch")
    kept = tokens if device.type == "cuda" else min(tokens, int(HOST_PREFIX_SHARE * host_memory()) // token_bytes)
    return Limits(**{"prefix_cache_tokens": kept} | sizes | {"kv_cache_tokens": tokens})


def _pass_bytes(target: DecoderConfig, round_rows: int, prefill_rows: int, itemsize: int) -> int:
    """A generous estimate of what the largest round and the largest prefill hold at once."""
    layer = itemsize * (4 * target.intermediate + 20 * target.hidden)
    return round_rows * (layer + target.vocabulary * (2 * itemsize + 8)) + prefill_rows * layer
