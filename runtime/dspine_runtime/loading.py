"""From checkpoints and settled options to an engine."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from .backends.choice import choose_backend
from .backends.parity import Parity
from .bundle import Bundle
from .checkpoints.block import BlockCheckpoint
from .checkpoints.language import LanguageCheckpoint
from .checkpoints.pair import Checkpoints
from .costs import Costs
from .decoder import Decoder
from .device import make_current
from .drafting import BlockDrafter, BlockPass
from .engine import Engine
from .errors import BuildError
from .growth import Drafting, TreeGrower
from .language import LAG, LanguageDrafter
from .limits import Limits
from .measurements import measured_once
from .memory import check_fits, fit_cache
from .models.families import make_tables
from .models.linear import Linear, as_matrix, pack_weights
from .models.target import Target
from .options import Options
from .prefixes.engine import PrefixEngine
from .rehearsal import CONTEXTS, time_rounds
from .remote.engine import RemoteEngine
from .remote.link import Link
from .runner import Runner
from .shapes import RoundShapes
from .text.tokenizer import Tokenizer
from .tuning import tune_products

_WRITER_SHARE = 0.05

Fit = Callable[..., Limits]
"""`fit_cache`, given the sizes and the rows."""


@dataclass(frozen=True, kw_only=True)
class Setup(Drafting):
    """What an engine runs with."""

    device: torch.device
    dtype: torch.dtype
    quantization: str | None
    backend: str | None = None  # None if there is no drafter to run.
    backend_reason: str = "there is no drafter to run"
    parity: Parity | BuildError | None = None  # How the backend compared with the reference, on a GPU.


@torch.inference_mode()
def load_target(checkpoints: Checkpoints, options: Options) -> Target:
    checkpoint = checkpoints.target
    config = checkpoint.config.decoder.narrowed("fp8") if options.quantization else checkpoint.config.decoder
    stored = torch.float8_e4m3fn if config.narrow and options.device.type == "cuda" else options.dtype
    check_fits(sum(map(math.prod, checkpoint.config.tensor_shapes().values())), stored, options.device)
    checkpoint.check_weights()
    with make_current(options.device):
        read = checkpoint.files.reader(options.device, options.dtype)
        return _prepared(Target(config, read, checkpoint.head_name), options)


@torch.inference_mode()
def load_engine(
    checkpoints: Checkpoints, options: Options, target: Target | None = None, grower: type[TreeGrower] = TreeGrower
) -> tuple[Engine, Setup]:
    """Engines may share a `target`."""
    drafting = options.drafting
    draft = None if drafting.speculation == "off" or options.remote else checkpoints.draft
    if draft:
        draft.check_weights()
    target = target or load_target(checkpoints, options)
    setup = Setup(device=options.device, dtype=options.dtype, quantization=target.config.narrow, **asdict(drafting))
    shapes = RoundShapes(drafting.max_draft_tokens + 1, adaptive=drafting.speculation == "auto")
    fit = partial(fit_cache, options.sizes, rows=shapes.budgets(options.sizes["max_batch_size"])[-1])

    with make_current(options.device):
        if options.remote:
            (url, mode), limits = options.remote, fit([target.config], _weights(target))
            link = Link(url, Tokenizer(checkpoints.target.files.folder).identity, target.config.vocabulary)
            setup = replace(setup, backend="remote", backend_reason=f"drafts come from {url}")
            return RemoteEngine(target, limits, drafting.max_draft_tokens, link, mode), setup
        if draft is None:
            return Engine(Decoder(target, None, fit([target.config], _weights(target))), shapes), setup
        loaded = (
            _with_language_model(draft, target, options, grower, fit)
            if isinstance(draft, LanguageCheckpoint)
            else _with_block_drafter(draft, checkpoints.bundle, target, options, grower, fit)
        )
        costs = partial(_costs, (target.config, draft.config, options.dtype, loaded.backend, drafting))
        engine = loaded.engine(loaded.decoder, shapes, costs=costs if shapes.adaptive else None)
        return engine, replace(setup, backend=loaded.backend, backend_reason=loaded.reason, parity=loaded.parity)


class _Loaded(NamedTuple):
    decoder: Decoder
    backend: str
    reason: str
    parity: Parity | BuildError | None = None
    engine: Callable[..., Engine] = Engine


def _with_block_drafter(
    draft: BlockCheckpoint, bundle: Bundle | None, target: Target, options: Options, grower: type[TreeGrower], fit: Fit
) -> _Loaded:
    config, read = draft.config.at(options.drafting.draft_precision), draft.files.reader(options.device, options.dtype)
    tables = make_tables(config, read, target.head_matrix, target.head.matrix)
    backend, reason, parity = choose_backend(options.backend, bundle, config, read, target.embedding, tables)
    modules = [module for module in (backend.context, backend.block) if isinstance(module, nn.Module)]
    engines, windows = bundle.manifest.engines if bundle and not modules else None, config.decoder.windows
    limits = fit(
        [target.config, config.decoder],
        [*_weights(target, *modules), *tables.inputs],
        most=engines.max_cache_tokens if engines else None,
        window=max(windows) if all(windows) else 0,
    )
    block = BlockPass(config, backend, target.embedding, tables, limits)
    drafter = BlockDrafter(block, grower(config, options.drafting, options.device))
    return _Loaded(Decoder(target, drafter, limits), backend.name, reason, parity)


def _with_language_model(
    draft: LanguageCheckpoint, target: Target, options: Options, grower: type[TreeGrower], fit: Fit
) -> _Loaded:
    drafting = options.drafting
    config = draft.config.at(drafting.draft_precision)
    config = config.drafting(drafting.max_draft_tokens, chain=drafting.speculation == "chain")
    model = Target(config.decoder, draft.files.reader(options.device, options.dtype), draft.model.head_name)
    if drafting.draft_precision == "int8":
        model.head = Linear(as_matrix(model.head_matrix, "int8"), None, "int8")
    weights = _weights(target, _prepared(model, options))
    engine = Engine if target.config.delta else partial(PrefixEngine, writer=_writer(model, weights, options.sizes))
    limits = replace(fit([target.config, config.decoder], weights), lag=LAG)
    drafter = LanguageDrafter(config, model, grower(config, drafting, options.device), limits, target.config.vocabulary)
    return _Loaded(Decoder(target, drafter, limits), "torch", "a language model runs as a target does", engine=engine)


def _writer(model: Target, weights: list[torch.Tensor], sizes: dict[str, int]) -> Engine:
    """The small model's own engine, for prefix verification."""
    others = {name: size for name, size in sizes.items() if name != "kv_cache_tokens"}
    limits = fit_cache(others, [model.config], weights, sizes["max_batch_size"], share=_WRITER_SHARE)
    tokens = min(limits.kv_cache_tokens, sizes.get("kv_cache_tokens", limits.kv_cache_tokens))
    return Engine(Decoder(model, None, replace(limits, kv_cache_tokens=tokens)), RoundShapes(1))


def _prepared(model: Target, options: Options) -> Target:
    pack_weights(model, options.dtype)
    if options.device.type == "cuda":
        tune_products(model, options.device)
    return model


def _weights(target: Target, *others: nn.Module) -> list[torch.Tensor]:
    return [target.embedding, *(weight for module in (target, *others) for weight in module.parameters())]


def _costs(identity: Any, runner: Runner) -> Costs:
    """Rounds of other sizes are measured if the limits differ, so they are part of what is looked up."""
    limits = runner.decoder.limits
    key = identity, CONTEXTS, limits.max_batch_size, min(limits.capacity, 2048)
    return Costs(measured_once("costs", key, runner.decoder.state.device, lambda: time_rounds(runner)))
