"""The Gumbel noise of `dspine_plugins.noise`, for the CPU kernels."""

import math
from typing import Any

import numpy as np

from dspine_plugins.noise import LARGEST_UNIFORM, MULTIPLIERS

from .intrinsics import inline

_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = np.array(MULTIPLIERS, np.int32).view(np.uint32)


@inline
def _hash(value: Any) -> Any:
    bits = np.uint32(value)
    bits = np.uint32(np.uint32(bits ^ (bits >> 16)) * _FIRST_MULTIPLIER)
    bits = np.uint32(np.uint32(bits ^ (bits >> 15)) * _SECOND_MULTIPLIER)
    return np.uint32(bits ^ (bits >> 16))


@inline
def noise_key(seeds: Any, req_index: int, position: int) -> tuple[Any, Any]:
    """Return the stride and the offset from which every token's noise at one position follows."""
    first_seed = seeds[2 * req_index]
    offset = _hash(_hash(position ^ first_seed) + seeds[2 * req_index + 1])
    return np.uint32(_hash(offset ^ first_seed) | 1), offset


@inline
def uniform(key: tuple[Any, Any], token: int) -> Any:
    stride, offset = key
    bits = np.int32(_hash(np.uint32(token) * stride + offset) & 0x7FFFFFFF)
    return (np.float32(bits) + np.float32(0.5)) * np.float32(2.0**-31)


@inline
def gumbel(key: tuple[Any, Any], token: int) -> Any:
    exponential = -math.log1p(-min(uniform(key, token), np.float32(LARGEST_UNIFORM)))
    return -np.log(np.float32(exponential))
