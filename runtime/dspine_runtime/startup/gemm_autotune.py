"""Autotuning: finding the fastest GEMM kernel for each shape of a model's weights, by timing them on this GPU."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from dspine_plugins.gemm import DEFAULT_TILING, TILINGS, TOKEN_COUNTS, linear
from dspine_plugins.operator import Call, intercept_kernels
from dspine_runtime.layers.linear import Linear, LMHead
from dspine_runtime.utils.graph_capture import capture
from dspine_runtime.utils.measurements import measured_once, time_calls
from dspine_runtime.utils.progress import track
from dspine_runtime.utils.streams import side_stream

from .comparison import compare_with_reference
from .compilation import compile_passes
from .fallbacks import avoid_known_crashes, blaming_crashes_on, kernel_source_digest
from .kv_sizing import size_of

_PREFILL_TOKENS = 2048  # This size is timed for all batches beyond `TOKEN_COUNTS`.
LEAST_BYTES = 8 << 20  # For smaller weights, the launch takes most of the time whichever kernel runs.

log = logging.getLogger(__name__)


def autotune_gemms(model: nn.Module, device: torch.device, *, batch_invariant: bool) -> None:
    """Set `Linear.tilings` throughout a model. With `batch_invariant`, all of them give the same bits."""
    avoid_known_crashes(device)
    groups: defaultdict[str, list[Linear]] = defaultdict(list)
    for module in model.modules():
        if isinstance(module, Linear) and size_of(module.matrix.tensors) >= LEAST_BYTES:
            shapes = [(tuple(tensor.shape), tensor.dtype) for tensor in module.matrix.tensors]
            groups[repr((type(module).__name__, shapes))].append(module)
    dtype = next(model.parameters()).dtype
    for key, modules in track([*groups.items()], "Tuning GEMM kernels"):
        if linear.fallback:
            continue
        identity = key, dtype, batch_invariant, kernel_source_digest()
        tilings = measured_once("gemm", identity, device, partial(_fastest, modules, dtype, device, batch_invariant))
        for module in modules:
            module.tilings = tilings


def _fastest(modules: Sequence[Linear], dtype: torch.dtype, device: torch.device, batch_invariant: bool) -> list[int]:
    """Return the value for `Linear.tilings`. Epilogues take little of a GEMM's time, so none is timed.

    All the layers of one shape run in turn, so that the weights come from memory and not from the GPU's L2 cache.
    """
    first = modules[0]
    generator = torch.Generator(device).manual_seed(0)
    # cuBLAS takes no quantised weights, and would round a head's logits to the model's dtype.
    allows_cublas = not (first.format.quantization or isinstance(first, LMHead))
    allowed = [
        index
        for index, tiling in enumerate(TILINGS)
        if (tiling.is_batch_invariant or not batch_invariant) and (allows_cublas or not tiling.cublas)
    ]

    def multiply(x: Tensor, tiling: int, layers: Sequence[Linear] = (first,)) -> Tensor:
        for layer in layers:
            output = layer.run_fused(linear, x, tiling=tiling)
        return output

    def seconds(x: Tensor, tiling: int) -> float:
        replay = capture(partial(multiply, x, tiling, modules), device)
        return min(time_calls(replay, device, repeats=5))

    fastest = []
    with side_stream(device):
        shapes = [(tokens, first.matrix.in_features) for tokens in (*TOKEN_COUNTS, _PREFILL_TOKENS)]
        inputs = [torch.randn(shape, generator=generator, device=device).to(dtype) for shape in shapes]
        compile_passes([partial(multiply, x, tiling) for x in inputs for tiling in allowed])
        for x in inputs:
            candidates = [tiling for tiling in allowed if _is_correct(partial(multiply, x, tiling))]
            if batch_invariant and DEFAULT_TILING in candidates:
                candidates = [tiling for tiling in candidates if multiply(x, tiling).equal(multiply(x, DEFAULT_TILING))]
            # If no tiling is correct, the start-up checks will replace the kernel by its reference.
            fastest.append(min(candidates, key=partial(seconds, x), default=DEFAULT_TILING))
    return fastest


def _is_correct(multiply: Callable[[], object]) -> bool:
    """Whether a tiling compiles and matches the reference. If it does not, a warning is logged."""
    problems = []

    def compare(call: Call) -> None:
        with blaming_crashes_on(call.operator.name, call.inputs[0].device):
            problem = compare_with_reference(call, live_part=lambda name, tensor: tensor)
        if problem:
            tiling = call.attributes["tiling"]
            name = call.operator.name
            log.warning(
                "tuning leaves out tiling %d of %s for %d tokens: %s", tiling, name, len(call.inputs[0]), problem
            )
            problems.append(problem)

    with intercept_kernels(compare):
        multiply()
    return not problems
