"""From checkpoints and settled options to an engine."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from .backends.choice import choose_backend
from .backends.parity import Parity
from .checkpoints.pair import Checkpoints
from .costs import Costs
from .decoder import Decoder
from .device import make_current
from .drafting import BlockDrafter, BlockPass
from .engine import Engine
from .errors import BuildError
from .growth import Drafting, TreeGrower
from .measurements import measured_once
from .memory import fit_cache
from .models.dspine import Tables
from .models.linear import pack_weights
from .models.target import Target
from .options import Options
from .rehearsal import time_rounds
from .runner import Runner
from .shapes import RoundShapes
from .tuning import tune_products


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
    checkpoint.check_weights()
    with make_current(options.device):
        target = Target(config, checkpoint.files.reader(options.device, options.dtype), checkpoint.head_name)
        pack_weights(target, options.dtype)
        if options.device.type == "cuda":
            tune_products(target, options.device)
    return target


@torch.inference_mode()
def load_engine(
    checkpoints: Checkpoints, options: Options, target: Target | None = None, grower: type[TreeGrower] = TreeGrower
) -> tuple[Engine, Setup]:
    """Engines may share a `target`."""
    drafting, bundle = options.drafting, checkpoints.bundle
    draft = None if drafting.speculation == "off" else checkpoints.draft
    if draft:
        draft.check_weights()
    target = target or load_target(checkpoints, options)
    setup = Setup(device=options.device, dtype=options.dtype, quantization=target.config.narrow, **asdict(drafting))
    shapes = RoundShapes(drafting.max_draft_tokens + 1, adaptive=drafting.speculation == "auto")
    fit = partial(fit_cache, options.sizes, rows=shapes.budgets(options.sizes["max_batch_size"])[-1])
    weights: list[torch.Tensor] = [target.embedding, *target.parameters()]

    with make_current(options.device):
        if draft is None:
            return Engine(Decoder(target, None, fit([target.config], weights)), shapes), setup
        config, read = draft.config.at(drafting.draft_precision), draft.files.reader(options.device, options.dtype)
        tables = Tables.build(config, read, target.head_matrix, target.head.matrix)
        backend, reason, parity = choose_backend(options.backend, bundle, config, read, target.embedding, tables)
        modules = [module for module in (backend.context, backend.block) if isinstance(module, nn.Module)]
        weights += [*tables.inputs, *(weight for module in modules for weight in module.parameters())]
        engines = bundle.manifest.engines if bundle and not modules else None
        limits = fit([target.config, config.decoder], weights, most=engines.max_cache_tokens if engines else None)

        block = BlockPass(config, backend, target.embedding, tables, limits)
        drafter = BlockDrafter(block, grower(config, drafting, options.device))
        costs = partial(_costs, (target.config, config, options.dtype, backend.name, drafting))
        engine = Engine(Decoder(target, drafter, limits), shapes, costs=costs if shapes.adaptive else None)
        return engine, replace(setup, backend=backend.name, backend_reason=reason, parity=parity)


def _costs(identity: Any, runner: Runner) -> Costs:
    """Rounds of other sizes are measured if the limits differ, so they are part of what is looked up."""
    limits = runner.decoder.limits
    key = identity, limits.max_batch_size, min(limits.capacity, 2048)
    return Costs(measured_once("costs", key, runner.decoder.state.device, lambda: time_rounds(runner)))
