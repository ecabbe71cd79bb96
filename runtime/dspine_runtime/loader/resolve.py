"""Checking an engine's options against its checkpoints and the machine, and resolving each `auto` and default."""

from dataclasses import dataclass
from typing import Any, cast

import torch

from dspine_plugins.accept import MAX_NODES
from dspine_plugins.panel_gemm import panel_linear
from dspine_plugins.quantization import Quantization
from dspine_runtime.backends.selector import BACKENDS, check_engines, reason_for_torch
from dspine_runtime.checkpoints.bundle import LIMITS
from dspine_runtime.checkpoints.drafters.lm import MAX_DEPTH, LMDraftConfig
from dspine_runtime.checkpoints.drafters.registry import DraftConfig, choose_precision
from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.core.limits import CPU_NUM_TOKENS, check_limits, default_limits
from dspine_runtime.engine.remote.client import MAX_COUNT, check_address
from dspine_runtime.engine.remote.pacing import MODES
from dspine_runtime.spec_decode.tree_builder import Drafting
from dspine_runtime.startup.kv_sizing import gpu_batch_size
from dspine_runtime.utils.device import choose_device, choose_dtype
from dspine_runtime.utils.errors import check_choice, check_integer

from .engine_args import EngineArgs

SPECULATION = ("auto", "off", "chain", "tree")

# The default size of a tree, by speculation mode and device type. A GPU verifies extra tokens almost for free, and a
# CPU does not. The limit of `auto` on a CPU can be higher, since it verifies only the tokens that pay for themselves.
_DEFAULT_TREE_TOKENS = {("tree", "cuda"): 63, ("auto", "cuda"): 63, ("tree", "cpu"): 15, ("auto", "cpu"): 31}
_DEFAULT_NGRAM_TOKENS = 31
_DEFAULT_REMOTE_TOKENS = 4  # A draft server spends a decoding step on each token, so its chains are short.


@dataclass(frozen=True)
class ResolvedArgs:
    """`EngineArgs` after checking, with each default chosen. The loader builds an engine from these."""

    device: torch.device
    dtype: torch.dtype
    quantization: Quantization | None
    batch_invariant: bool
    requires_invariance: bool  # It was asked for by name, so a GPU on which it fails is refused.
    backend: str
    drafting: Drafting
    sizes: dict[str, int]  # The limits, by name. Without kv_cache_tokens, the KV cache is as large as fits.
    remote: tuple[str, str] | None = None  # The draft server's URL, and the remote_draft_mode.

    @property
    def quantizes_head(self) -> bool:
        """Whether the target's LM head is rounded to int8."""
        return self.quantization in ("int8", "int4")

    @property
    def gemm_dtype(self) -> torch.dtype:
        """The dtype that the target's weights are packed for. Float32 selects our batch-invariant CPU kernel."""
        return torch.float32 if self.batch_invariant and self.device.type == "cpu" else self.dtype


def resolve_config(checkpoints: Checkpoints, **options: Any) -> ResolvedArgs:
    """Check and resolve `options`, which are the fields of `EngineArgs` other than `model` and `draft`.

    A bundle's options are the defaults, and its limits are also upper bounds.
    """
    args = EngineArgs(model=None, draft=None, **options)
    bundle = checkpoints.bundle
    sizes = _resolve_sizes(checkpoints, args)
    device = choose_device(args.device)
    dtype = choose_dtype(bundle.manifest.dtype if bundle and args.dtype == "auto" else args.dtype, device)
    if device.type == "cpu" and args.max_num_tokens is None:
        sizes["max_num_tokens"] = min(sizes["max_num_tokens"], CPU_NUM_TOKENS)
    asked = args.quantization
    if bundle and not asked:
        asked = bundle.manifest.quantization
    quantization = None if asked is None else check_quantization(asked)
    invariant = _batch_invariant(args.batch_invariant, device)

    remote = None
    if args.remote_draft is not None:
        remote = check_address(args.remote_draft), check_choice("remote_draft_mode", args.remote_draft_mode, MODES)
        drafting = _remote_drafting(checkpoints, args)
    elif args.remote_draft_mode != "auto":
        raise ValueError("remote_draft_mode needs remote_draft")
    else:
        drafting = _local_drafting(checkpoints, args, device, dtype)
    backend = check_choice("backend", args.backend, BACKENDS)
    if backend not in ("auto", "torch"):
        if bundle is None:
            raise ValueError(f"backend {backend} needs engines; run dspine-build, and load the bundle that it writes")
        check_engines(bundle, backend, device, dtype, drafting.draft_precision)
    if device.type == "cuda" and args.max_batch_size is None and bundle is None:
        sizes["max_batch_size"] = gpu_batch_size(checkpoints, dtype, quantization, drafting.shapes, device)
    required = bool(args.batch_invariant)
    return ResolvedArgs(device, dtype, quantization, invariant, required, backend, drafting, sizes, remote)


def check_quantization(name: str) -> Quantization:
    check_choice("quantization", name, ("fp8", "int8", "int4"))
    return cast(Quantization, name)


def _batch_invariant(asked: bool | None, device: torch.device) -> bool:
    if not isinstance(asked, bool | None):
        raise ValueError(f"batch_invariant must be True or False, not {asked!r:.60}")
    is_possible = device.type == "cuda" or panel_linear.cpu_kernel is not None
    if asked and not is_possible:
        raise ValueError("batch_invariant needs the CPU kernels, which do not run on this processor")
    return is_possible if asked is None else asked


def _resolve_sizes(checkpoints: Checkpoints, args: EngineArgs) -> dict[str, int]:
    max_positions = checkpoints.target.config.max_positions
    given = check_limits(max_positions, **args.values("limits"))
    bundle = checkpoints.bundle
    if bundle is None:
        return default_limits(max_positions) | given
    built_for = bundle.manifest.limits
    sizes = built_for | given
    for name in LIMITS:
        if sizes[name] > built_for[name]:
            bundle.refuse(name, built_for[name], sizes[name], **{name: sizes[name]})
    return sizes


def _remote_drafting(checkpoints: Checkpoints, args: EngineArgs) -> Drafting:
    local_options = _options_in_use(args, "copy_drafts", "calibrate", "draft_precision", "backend")
    if checkpoints.draft and not checkpoints.bundle:
        local_options.insert(0, "draft")
    if local_options:
        raise ValueError(f"{local_options[0]} cannot be used with remote_draft, since no drafter runs here")
    check_choice("speculation with remote_draft", args.speculation, ("auto", "chain"))
    num_drafts = _DEFAULT_REMOTE_TOKENS if args.max_draft_tokens is None else args.max_draft_tokens
    return Drafting("chain", check_integer("max_draft_tokens with remote_draft", num_drafts, 1, MAX_COUNT - 1))


def _local_drafting(checkpoints: Checkpoints, args: EngineArgs, device: torch.device, dtype: torch.dtype) -> Drafting:
    speculation = check_choice("speculation", args.speculation, SPECULATION)
    wants_ngrams = speculation == "auto" and _tree_feature("copy_drafts", args.copy_drafts, is_chain=False)
    if wants_ngrams and not checkpoints.draft:
        return _ngram_drafting(args)
    if speculation == "off" or not checkpoints.draft:
        if speculation in ("chain", "tree"):
            raise ValueError(f"speculation {speculation} needs a drafter; give one as draft")
        if unused := _options_in_use(args, "max_draft_tokens", "copy_drafts", "calibrate", "draft_precision"):
            raise ValueError(f"{unused[0]} needs a drafter, and a speculation other than off")
        return Drafting()

    is_chain = speculation == "chain"
    precision = args.draft_precision
    bundle = checkpoints.bundle
    if bundle and precision == "auto":
        engines = None if reason_for_torch(args.backend, bundle, device) else bundle.manifest.engines
        precision = engines.draft_precision if engines else bundle.manifest.draft_precision
    config = checkpoints.draft.config
    draft_precision = choose_precision(precision, config, exact=is_chain and dtype == torch.float32)
    copy_drafts = _tree_feature("copy_drafts", args.copy_drafts, is_chain)
    calibrate = _tree_feature("calibrate", args.calibrate, is_chain)
    num_drafts = _num_draft_tokens(args, config.at(draft_precision), device)
    return Drafting(
        speculation, num_drafts, draft_precision=draft_precision, copy_drafts=copy_drafts, calibrate=calibrate
    )


def _ngram_drafting(args: EngineArgs) -> Drafting:
    if _options_in_use(args, "draft_precision"):
        raise ValueError("draft_precision needs a drafter; give one as draft")
    num_drafts = _DEFAULT_NGRAM_TOKENS if args.max_draft_tokens is None else args.max_draft_tokens
    check_integer("max_draft_tokens", num_drafts, 1, MAX_NODES - 1)
    calibrate = _tree_feature("calibrate", args.calibrate, is_chain=False)
    return Drafting("auto", num_drafts, copy_drafts=True, calibrate=calibrate)


def _tree_feature(name: str, value: bool | None, is_chain: bool) -> bool:
    """Resolve a switch that is on by default for trees, and that chains do not have."""
    if value is None:
        return not is_chain
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r:.60}")
    if value and is_chain:
        raise ValueError(f"{name} applies to trees, and speculation chain is the paper's proposal unchanged")
    return value


def _num_draft_tokens(args: EngineArgs, config: DraftConfig, device: torch.device) -> int:
    if args.speculation == "chain":
        most = MAX_DEPTH if isinstance(config, LMDraftConfig) else config.depth
        default = config.depth
    else:
        full_tree = sum(config.candidates**depth for depth in range(1, config.depth + 1))
        most = min(MAX_NODES - 1, full_tree)
        default = _DEFAULT_TREE_TOKENS.get((args.speculation, device.type), config.depth)
    if args.max_draft_tokens is None:
        return min(default, most)
    return check_integer(f"max_draft_tokens for speculation {args.speculation}", args.max_draft_tokens, 1, most)


def _options_in_use(args: EngineArgs, *names: str) -> list[str]:
    """Return those of `names` whose values have an effect. A default, 0 and False have none."""
    return [name for name in names if getattr(args, name) and getattr(args, name) != getattr(EngineArgs, name)]
