"""From paths and options to an engine. Everything that can be refused is refused before any weight is read."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from dspine_plugins.acceptance import MAX_NODES

from .backends.choice import BACKENDS, check_engines, choose_backend
from .backends.parity import Parity
from .bundle import DRAFT, LIMITS, TARGET, Bundle, is_bundle
from .checkpoints.decoder import DecoderConfig
from .checkpoints.dspine import DSpineCheckpoint, DSpineConfig
from .checkpoints.files import Source
from .checkpoints.target import TargetCheckpoint
from .decoder import Decoder
from .device import choose_device, choose_dtype, make_current, spare_bytes
from .drafting import BlockDrafter
from .engine import Engine
from .errors import BuildError, check_choice, check_integer
from .limits import PAGE_SIZE, Limits, check_limits, default_limits, full_cache_tokens
from .models.dspine import Tables
from .models.linear import pack_weights
from .models.target import Target

SPECULATION = ("auto", "off", "chain", "tree")
_TREE_DRAFTS = {"cuda": 63, "cpu": 15}


@dataclass(frozen=True)
class Checkpoints:
    """A target and perhaps a drafter, found and checked against each other."""

    target: TargetCheckpoint
    draft: DSpineCheckpoint | None
    bundle: Bundle | None = None

    @classmethod
    def open(cls, model: Source, draft: Source | None) -> "Checkpoints":
        for name, source in (("model", model), ("draft", draft or "")):
            if not isinstance(source, str | os.PathLike):
                raise ValueError(f"{name} must be a path or a hub id, not {source!r:.60}")
        if not is_bundle(Path(model).expanduser()):
            target = TargetCheckpoint(model)
            return cls(target, None if draft is None else DSpineCheckpoint(draft, target.config))
        if draft is not None:
            raise ValueError(f"draft cannot be given with a bundle: {model} holds its own")
        bundle = Bundle(Path(model).expanduser())
        bundle.check_files(TARGET, DRAFT, checksums=False)
        target = TargetCheckpoint(bundle.folder / TARGET)
        own = DSpineCheckpoint(bundle.folder / DRAFT, target.config)
        for name, built, files in (
            ("target", bundle.manifest.target, target.files),
            ("draft", bundle.manifest.draft, own.files),
        ):
            if (found := files.fingerprint()) != built.fingerprint:
                bundle.refuse_damaged(f"{name} fingerprint", built.fingerprint, found)
        return cls(target, own, bundle)

    def check_weights(self) -> None:
        if self.draft:
            self.draft.check_weights()
        self.target.check_weights()


@dataclass(frozen=True)
class Setup:
    """What an engine runs on, with each `auto` settled."""

    device: torch.device
    dtype: torch.dtype
    speculation: str
    max_draft_tokens: int
    backend: str | None  # None if there is no drafter to run.
    backend_reason: str
    parity: Parity | BuildError | None = None  # How the backend compared with the reference, on a GPU.


def load_engine(
    checkpoints: Checkpoints,
    *,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    backend: str = "auto",
    speculation: str = "auto",
    max_draft_tokens: int | None = None,
    **limits: int | None,
) -> tuple[Engine, Setup]:
    """`limits` are fields of `Limits`; None is the default."""
    bundle, config = checkpoints.bundle, checkpoints.target.config
    device = choose_device(device)
    dtype = choose_dtype(bundle.manifest.dtype if bundle and dtype == "auto" else dtype, device)
    speculation, drafts = _settle_speculation(speculation, max_draft_tokens, checkpoints.draft, device)
    draft = None if speculation == "off" else checkpoints.draft
    sizes = _settle_limits(check_limits(config.max_positions, **limits), config.max_positions, bundle)
    if check_choice("backend", backend, BACKENDS) not in ("auto", "torch"):
        if bundle is None:
            raise ValueError(f"backend {backend} needs engines; run dspine-build, and load the bundle that it writes")
        check_engines(bundle, backend, device, dtype)
    Checkpoints(checkpoints.target, draft).check_weights()

    with torch.inference_mode(), make_current(device):
        target = Target(config.decoder, checkpoints.target.files.reader(device, dtype), checkpoints.target.head_name)
        head = target.head.weight
        pack_weights(target)
        if draft is None:
            decoder = Decoder(target, None, _fit(sizes, [config.decoder], [*target.parameters()], 1, bundle))
            return Engine(decoder, 1), Setup(device, dtype, "off", 0, None, "there is no drafter to run")

        tables = Tables.build(draft.config, draft.files.reader(device, dtype), head, target.head.weight)
        runner, reason, parity = choose_backend(backend, bundle, draft, target.embedding, tables)
        modules = [module for module in (target, runner.context, runner.block) if isinstance(module, nn.Module)]
        weights = [*tables, *(weight for module in modules for weight in module.parameters())]
        fitted = _fit(sizes, [config.decoder, draft.config.decoder], weights, drafts + 1, bundle)
        drafter = BlockDrafter(draft.config, runner, target.embedding, tables, fitted, chain=speculation == "chain")
        engine = Engine(Decoder(target, drafter, fitted), drafts + 1)
        return engine, Setup(device, dtype, speculation, drafts, runner.name, reason, parity)


def _settle_speculation(
    mode: str, drafts: int | None, draft: DSpineCheckpoint | None, device: torch.device
) -> tuple[str, int]:
    if check_choice("speculation", mode, SPECULATION) == "off" or (mode == "auto" and draft is None):
        if drafts is not None:
            raise ValueError("max_draft_tokens needs a drafter, and a speculation other than off")
        return "off", 0
    if draft is None:
        raise ValueError(f"speculation {mode} needs a drafter; give one as draft")
    mode, most = ("tree", _most_nodes(draft.config)) if mode == "tree" else ("chain", draft.config.block - 1)
    if drafts is None:
        return mode, min(most, _TREE_DRAFTS[device.type]) if mode == "tree" else most
    return mode, check_integer(f"max_draft_tokens for a {mode}", drafts, 1, most)


def _most_nodes(config: DSpineConfig) -> int:
    return min(MAX_NODES - 1, sum(config.candidates**depth for depth in range(1, config.block)))


def _settle_limits(given: dict[str, int], max_positions: int, bundle: Bundle | None) -> dict[str, int]:
    """A bundle's limits are both the defaults and the ceilings."""
    if bundle is None:
        return default_limits(max_positions) | given
    built = bundle.manifest.limits
    for name in LIMITS:
        if given.get(name, 0) > built[name]:
            bundle.refuse(name, built[name], given[name], **{name: given[name]})
    return built | given


def _fit(
    sizes: dict[str, int], models: list[DecoderConfig], weights: list[Tensor], nodes: int, bundle: Bundle | None
) -> Limits:
    """Size the cache: as asked, or else what fits beside weights and passes, up to what a full batch can use."""
    device, itemsize = weights[0].device, weights[0].element_size()
    token_bytes = itemsize * sum(model.layers * math.prod(model.cell_shape) for model in models)
    spare = spare_bytes(device, weights)
    if device.type == "cuda":
        spare -= _pass_bytes(models[0], sizes["max_batch_size"] * nodes, sizes["max_num_tokens"], itemsize)
    fits, asked = max(spare // token_bytes, 0), sizes.get("kv_cache_tokens")
    if asked and device.type == "cpu":  # Pages cost nothing until they are touched, so the caller's figure stands.
        fits = asked
    if bundle and bundle.manifest.engines:
        fits = min(fits, bundle.manifest.engines.max_cache_tokens)
    tokens = min(asked or fits, full_cache_tokens(sizes))
    if tokens > fits:
        raise ValueError(f"kv_cache_tokens is {asked}, but only {fits} fit on {device}")
    if tokens < PAGE_SIZE:
        raise ValueError(
            f"the weights leave no room for a cache on {device}; lower max_batch_size or set kv_cache_tokens"
        )
    return Limits(**sizes | {"kv_cache_tokens": tokens})


def _pass_bytes(target: DecoderConfig, round_rows: int, prefill_rows: int, itemsize: int) -> int:
    """A generous estimate of what the largest round and the largest prefill hold at once."""
    layer = itemsize * (4 * target.intermediate + 20 * target.hidden)
    return round_rows * (layer + target.vocabulary * (2 * itemsize + 8)) + prefill_rows * layer
