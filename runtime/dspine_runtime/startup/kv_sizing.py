"""How much KV cache fits beside the weights."""

import math
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dspine_plugins.accept import MAX_NODES
from dspine_plugins.int4 import default_group_size
from dspine_plugins.panel_gemm import panel_linear
from dspine_plugins.quantization import Quantization
from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.checkpoints.target import TargetCheckpoint
from dspine_runtime.config.decoder import DecoderConfig
from dspine_runtime.core.limits import DEFAULT_BATCH_SIZE, GPU_BATCH_SIZE, PAGE_SIZE, Limits, full_cache_tokens
from dspine_runtime.core.recurrent_snapshots import SPACING
from dspine_runtime.core.round_shapes import RoundShapes, batch_buckets
from dspine_runtime.core.sliding_window_pages import window_pages_per_request
from dspine_runtime.utils.device import dtype_name

GPU_SHARE = 0.9  # The caches and the passes may take this much of what is free once the weights are loaded.
DRIVER_BYTES = 512 << 20  # At least this is left for the driver, which holds each graph and kernel outside PyTorch.
HOST_SHARE = 0.5  # On a CPU, the weights and the caches may take this much of the machine's memory.
# A CPU's pages take memory only once they are used, and the prefix cache would in time use them all. It gets this much.
HOST_PREFIX_SHARE = 0.05
SNAPSHOT_SHARE = 0.15  # A hybrid's saved recurrent states may take this much of the memory for the caches.
_TYPICAL_TOKENS = 1024  # The default batch size leaves this much KV cache for each request.
_RESERVED_SHARE = 0.15  # It takes at most this much memory away from the KV cache, which one long request may need.
_MOST_STATE_SHARE = 0.35  # It falls below the usual size if a hybrid's recurrent states would take more than this.


def host_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def size_of(tensors: Sequence[Tensor]) -> int:
    """In bytes. A tensor that is listed twice counts once."""
    return sum(tensor.numel() * tensor.element_size() for tensor in set(tensors))


def usable_gpu_bytes(free: int) -> float:
    """How much of a GPU's free memory the caches and the passes may take."""
    return min(GPU_SHARE * free, free - min(DRIVER_BYTES, free / 2))


def weight_bytes(checkpoint: TargetCheckpoint, dtype: torch.dtype, kept_as: torch.dtype | Quantization) -> int:
    """The layers' matrices are `kept_as` one type. The embedding and an untied head stay in the model's `dtype`."""
    config = checkpoint.config.decoder
    table_weights = (1 if checkpoint.config.tied else 2) * config.vocabulary * config.hidden
    return int(_layer_weights(config) * _bytes_per_weight(config, kept_as)) + table_weights * dtype.itemsize


def _bytes_per_weight(config: DecoderConfig, kept_as: torch.dtype | Quantization) -> float:
    """Only the scales of int4 weights are numerous enough to count."""
    if isinstance(kept_as, torch.dtype):
        return kept_as.itemsize
    if kept_as != "int4":
        return 1
    group_size = (config.stored.group_size or config.hidden) if config.stored else default_group_size(config.hidden)
    return 1 / 2 + torch.float32.itemsize / group_size


def _layer_weights(config: DecoderConfig) -> int:
    return sum(map(math.prod, config.tensor_shapes("").values()))


def gpu_batch_size(
    checkpoints: Checkpoints,
    dtype: torch.dtype,
    quantization: Quantization | None,
    shapes: RoundShapes,
    device: torch.device,
) -> int:
    """The default `max_batch_size` on a GPU, which is as many typical requests as fit in the free memory."""
    config = checkpoints.target.config.decoder
    weights = weight_bytes(checkpoints.target, dtype, quantization or config.quantization or dtype)
    if checkpoints.draft:
        weights += _layer_weights(checkpoints.draft.config.decoder) * dtype.itemsize
    torch.cuda.empty_cache()
    free = GPU_SHARE * (torch.cuda.mem_get_info(device)[0] - weights)
    state_bytes = config.gdn.state_bytes if config.gdn else 0

    def fits(requests: int) -> bool:
        # A round's float32 logits are held twice: in the graphs' pool, and for eager work.
        reserved = requests * state_bytes + 2 * 4 * shapes.largest(requests).num_tokens * config.vocabulary
        cache_bytes = requests * _TYPICAL_TOKENS * _token_bytes(config, dtype)
        return reserved <= _RESERVED_SHARE * free and reserved + cache_bytes <= free

    def states_fit(requests: int) -> bool:
        return requests * state_bytes <= _MOST_STATE_SHARE * max(free, 0)

    least = max(filter(states_fit, batch_buckets(DEFAULT_BATCH_SIZE)), default=1)
    return max([least, *filter(fits, batch_buckets(GPU_BATCH_SIZE))])


def check_fits(
    checkpoint: TargetCheckpoint,
    config: DecoderConfig,
    dtype: torch.dtype,
    gemm_dtype: torch.dtype,
    device: torch.device,
) -> None:
    """Refuse a model that is too large before it is read. On a CPU, the process would be killed with no message."""
    total = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else host_memory()
    has_cpu_kernels = device.type == "cpu" and gemm_dtype == torch.float32 and panel_linear.cpu_kernel is not None
    dense_dtype = checkpoint.declared_dtype if has_cpu_kernels and dtype == torch.float32 else dtype
    quantization = config.quantization if has_cpu_kernels or device.type == "cuda" else None
    needed = weight_bytes(checkpoint, dtype, quantization or dense_dtype)
    if device.type == "cpu":  # A CPU also has a packed copy of the head.
        needed += config.vocabulary * config.hidden * (1 if quantization else dense_dtype.itemsize)
    if needed > total:
        kept_as = quantization or dtype_name(dense_dtype)
        sizes = f"{needed / 1e9:.0f} GB in {kept_as}, and {device} has {total / 1e9:.0f}"
        raise ValueError(f"the model's weights need {sizes}; use a smaller dtype or quantization, or a smaller model")


def _token_bytes(model: DecoderConfig, dtype: torch.dtype) -> int:
    return dtype.itemsize * model.cached_layers * math.prod(model.kv_slot_shape)


def fit_cache(
    sizes: dict[str, int],
    models: Sequence[DecoderConfig],
    weights: Sequence[Tensor],
    gpu_bytes: float | None,
    most: int | None = None,
    window: int = 0,
) -> Limits:
    """Size the KV cache: as the user asked, or else as large as fits, but no larger than a full batch can use.

    The target comes first in `models`, and its embedding first in `weights`. On a GPU, the caches may take `gpu_bytes`.
    TensorRT engines can address at most `most` tokens. A drafter with a sliding `window` gets pages of its own if that
    saves memory.
    """
    device = weights[0].device
    on_gpu = device.type == "cuda"
    asked = sizes.get("kv_cache_tokens")
    wanted = min(asked or math.inf, full_cache_tokens(sizes))
    token_bytes = [_token_bytes(model, weights[0].dtype) for model in models]
    free_bytes = HOST_SHARE * host_memory() - size_of(weights) if gpu_bytes is None else gpu_bytes
    prefix_bytes = free_bytes if on_gpu else HOST_PREFIX_SHARE * host_memory()
    extras: dict[str, Any] = {}

    if gdn := models[0].gdn:
        free_bytes -= (sizes["max_batch_size"] + 1) * gdn.state_bytes
        affordable = min(SNAPSHOT_SHARE * free_bytes, prefix_bytes) // gdn.state_bytes
        useful = sizes.get("prefix_cache_tokens", wanted) // (SPACING * PAGE_SIZE)
        snapshots = int(max(min(affordable, useful), 0))
        extras.update(recurrent=True, snapshots=snapshots)
        free_bytes -= snapshots * gdn.state_bytes

    window_pages = (sizes["max_batch_size"] + 1) * window_pages_per_request(window, PAGE_SIZE, MAX_NODES)
    tokens_if_shared = min(wanted, most or wanted, asked or free_bytes // sum(token_bytes))
    if window and window_pages * PAGE_SIZE < tokens_if_shared:
        extras.update(window=window, window_pages=window_pages)
        drafter_token_bytes = token_bytes.pop()
        free_bytes -= window_pages * PAGE_SIZE * drafter_token_bytes
        most = None  # The drafter's engines now address only its own pages.

    fits = int(free_bytes // sum(token_bytes))
    if asked and not on_gpu:  # A CPU's pages cost nothing until they are touched.
        fits = asked
    fits = max(min(fits, most or fits), 0)
    tokens = min(asked or fits, full_cache_tokens(sizes))
    if tokens > fits:
        raise ValueError(f"kv_cache_tokens is {asked}, but only {fits} fit on {device}")
    if tokens < PAGE_SIZE:
        raise ValueError(f"the weights leave no room for a cache on {device}; set kv_cache_tokens, or a smaller batch")
    defaults: dict[str, Any] = {"prefix_cache_tokens": min(tokens, int(prefix_bytes // sum(token_bytes)))}
    return Limits(**{**defaults, **sizes, "kv_cache_tokens": tokens, **extras})
