"""From checkpoints and resolved options to an engine."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from dspine_runtime.backends.parity import Parity
from dspine_runtime.backends.pytorch import torch_backend
from dspine_runtime.backends.selector import Choice, choose_backend
from dspine_runtime.checkpoints.bundle import Bundle
from dspine_runtime.checkpoints.drafters.block import BlockCheckpoint
from dspine_runtime.checkpoints.drafters.lm import LMCheckpoint
from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.checkpoints.target import TargetCheckpoint
from dspine_runtime.config.decoder import DecoderConfig
from dspine_runtime.core.limits import Limits
from dspine_runtime.core.round_shapes import RoundShapes
from dspine_runtime.engine.core import EngineCore, MakeDraftPolicy
from dspine_runtime.engine.prefix_verification.plugin import PrefixVerifier
from dspine_runtime.engine.remote.client import DraftClient
from dspine_runtime.engine.remote.plugin import RemoteDrafts
from dspine_runtime.executor.model_runner import Execution, ModelRunner
from dspine_runtime.executor.round import RoundExecutor
from dspine_runtime.layers.linear import pack_weights
from dspine_runtime.layers.quantization import as_matrix
from dspine_runtime.models.causal_lm import CausalLM
from dspine_runtime.models.drafters.registry import make_tables
from dspine_runtime.models.generic.config import GenericConfig
from dspine_runtime.planner.cost_model import Costs
from dspine_runtime.planner.learning import LearningPlanner
from dspine_runtime.planner.policy import MARGIN, NGRAM_MARGIN, NgramRounds, Planner
from dspine_runtime.planner.profile_run import CONTEXTS, time_rounds
from dspine_runtime.spec_decode.block_drafter import Backend, BlockDrafter, BlockPass
from dspine_runtime.spec_decode.host_drafter import HostDrafter
from dspine_runtime.spec_decode.lm_drafter import LAG, LMDrafter
from dspine_runtime.spec_decode.ngram_drafter import NgramDrafter
from dspine_runtime.spec_decode.tree_builder import Drafting, TreeBuilder
from dspine_runtime.startup.gemm_autotune import autotune_gemms
from dspine_runtime.startup.kv_sizing import check_fits, fit_cache, host_memory, weight_bytes
from dspine_runtime.startup.preparation import Startup
from dspine_runtime.startup.results import Check
from dspine_runtime.utils.device import make_current
from dspine_runtime.utils.errors import BuildError
from dspine_runtime.utils.measurements import measured_once

from .resolve import ResolvedArgs

# On a GPU, prefix verification takes this much of the memory that the target's engine has left unused.
_DRAFT_ENGINE_SHARE = 0.5


@dataclass(frozen=True, kw_only=True)
class ResolvedConfig(Drafting):
    """What an engine runs with, once every `auto` has been decided. `llm.setup` gives it."""

    device: torch.device
    dtype: torch.dtype
    quantization: str | None
    batch_invariant: bool  # A token's logits have the same bits however it is computed.
    backend: str | None = None  # It is None if nothing is drafted.
    backend_reason: str = "there is no drafter to run"
    parity: Parity | BuildError | None = None  # How the backend compared with the reference, on a GPU.
    checks: tuple[Check, ...] = ()  # What start-up found, on a GPU.


@torch.inference_mode()
def load_target(checkpoints: Checkpoints, options: ResolvedArgs) -> CausalLM:
    checkpoint = checkpoints.target
    config = checkpoint.config.decoder
    if options.quantization:
        config = config.quantized(options.quantization)
    check_fits(checkpoint, config, options.dtype, options.gemm_dtype, options.device)
    checkpoint.check_weights()
    with make_current(options.device):
        model = _read_model(checkpoint, config, options)
        if options.quantizes_head:
            _quantize_head(model)
        return _prepared(model, options)


def _read_model(checkpoint: TargetCheckpoint, config: DecoderConfig, options: ResolvedArgs) -> CausalLM:
    """`config` is the checkpoint's own, perhaps quantised."""
    files = checkpoint.files
    if model_class := checkpoint.config.model_class:
        read = files.reader(options.device, options.dtype, for_packing=True)
        return model_class(config, read, checkpoint.head_name, pack_for=options.gemm_dtype)
    widest = max(options.dtype, checkpoint.declared_dtype, key=lambda dtype: dtype.itemsize)
    needed = weight_bytes(checkpoint, widest, widest)
    if needed > host_memory():
        sizes = f"{needed / 1e9:.0f} GB of the host's {host_memory() / 1e9:.0f}"
        raise ValueError(f"the Transformers backend loads unquantised weights first, which need {sizes}")
    from dspine_runtime.models.generic.causal_lm import GenericCausalLM  # This imports Transformers.

    stored = replace(cast(GenericConfig, checkpoint.config_as_stored().decoder), quantization=config.quantization)
    model = GenericCausalLM(stored, files.config, files.tensor, checkpoint.head_name, options.dtype)
    model.place(options.device, options.gemm_dtype)
    return model


def _quantize_head(model: CausalLM) -> None:
    model.set_head(as_matrix(model.head_matrix, "int8"))


@torch.inference_mode()
def load_engine(
    checkpoints: Checkpoints,
    options: ResolvedArgs,
    target: CausalLM | None = None,
    tree_builder: type[TreeBuilder] = TreeBuilder,
    *,
    startup: Startup | None = None,
) -> tuple[EngineCore, ResolvedConfig]:
    """Engines may share a `target`. A `startup` that is passed in keeps its checks even if the load is refused."""
    drafting = options.drafting
    draft = None if drafting.speculation == "off" or options.remote else checkpoints.draft
    if draft:
        draft.check_weights()
    target = target or load_target(checkpoints, options)
    resolved = ResolvedConfig(
        device=options.device,
        dtype=options.dtype,
        quantization=target.config.quantization,
        batch_invariant=options.batch_invariant,
        **asdict(drafting),
    )
    shapes = drafting.shapes

    with make_current(options.device):
        startup = startup or Startup(options.device)
        loader = _Loader(target, options, shapes, tree_builder, startup)
        if options.remote:
            engine, resolved = loader.with_remote_drafts(checkpoints, *options.remote, resolved)
        elif drafting.speculation == "off":
            engine = EngineCore(_plain_executor(target, options.sizes, shapes, startup), shapes)
        elif draft is None:
            engine, resolved = loader.with_ngram_drafts(resolved)
        elif isinstance(draft, LMCheckpoint):
            engine, resolved = loader.with_language_model(draft, resolved)
        else:
            engine, resolved = loader.with_block_drafter(draft, checkpoints.bundle, resolved)
        startup.check_engine(engine)
        invariant = options.batch_invariant and startup.check_invariance(engine, required=options.requires_invariance)
    return engine, replace(resolved, batch_invariant=invariant, checks=startup.checks)


@torch.inference_mode()
def plain_limits(target: CausalLM, sizes: dict[str, int]) -> Limits:
    """The limits that fit for decoding with no drafter. On a GPU, the kernels are checked on the way."""
    return _plain_executor(target, sizes, RoundShapes(1), Startup(target.embedding.device)).limits


def _plain_executor(target: CausalLM, sizes: dict[str, int], shapes: RoundShapes, startup: Startup) -> RoundExecutor:
    fit = partial(fit_cache, sizes, [target.config], _weights(target))
    return startup.build_executor(partial(RoundExecutor, target, None), fit, sizes, shapes)


@dataclass(frozen=True)
class _Loader:
    """Each method builds an engine around one kind of drafter, and adds to `resolved` how that drafter runs."""

    target: CausalLM
    options: ResolvedArgs
    shapes: RoundShapes
    tree_builder: type[TreeBuilder]
    startup: Startup

    def with_block_drafter(
        self, draft: BlockCheckpoint, bundle: Bundle | None, resolved: ResolvedConfig
    ) -> tuple[EngineCore, ResolvedConfig]:
        target = self.target
        options = self.options
        config = draft.config.at(options.drafting.draft_precision)
        read = draft.files.reader(options.device, options.dtype)
        exact_head = None if options.quantizes_head else target.head.matrix
        tables = make_tables(config, read, target.head_matrix, exact_head)

        def make_executor(backend: Backend, limits: Limits) -> RoundExecutor:
            block = BlockPass(config, backend, target.embedding, tables, limits)
            drafter = BlockDrafter(block, self.tree_builder(config, options.drafting, options.device))
            return RoundExecutor(target, drafter, limits, self._ngram_drafter(drafter.depth))

        modules = torch_backend(config, read)
        if options.device.type == "cuda":
            autotune_gemms(cast(nn.Module, modules.context), options.device, batch_invariant=False)
        self.startup.check_kernels(partial(make_executor, modules), options.sizes, self.shapes)
        choice = choose_backend(options.backend, bundle, config, modules, target.embedding, tables)
        del modules  # TensorRT engines hold weights of their own.
        backend = choice.backend
        if choice.parity:
            self.startup.note(_drafter_check(choice))

        graphs = [graph for graph in (backend.context, backend.block) if isinstance(graph, nn.Module)]
        engines = bundle.manifest.engines if bundle and not graphs else None
        windows = config.decoder.windows
        fit = partial(
            fit_cache,
            options.sizes,
            [target.config, config.decoder],
            [*_weights(target, *graphs), *tables.inputs],
            most=engines.max_cache_tokens if engines else None,
            window=max(windows) if all(windows) else 0,
        )
        executor = self.startup.build_executor(partial(make_executor, backend), fit, options.sizes, self.shapes)
        engine = EngineCore(executor, self.shapes, draft_policy=self._planner(draft.config, backend.name))
        return engine, replace(resolved, backend=backend.name, backend_reason=choice.reason, parity=choice.parity)

    def with_language_model(self, draft: LMCheckpoint, resolved: ResolvedConfig) -> tuple[EngineCore, ResolvedConfig]:
        target = self.target
        options = self.options
        drafting = options.drafting
        config = draft.config.at(drafting.draft_precision)
        config = config.drafting(drafting.max_draft_tokens, chain=drafting.speculation == "chain")
        model = _read_model(draft.model, config.decoder, options)
        if drafting.draft_precision == "int8":
            _quantize_head(model)
        weights = _weights(target, _prepared(model, options))
        # A hybrid target cannot judge several prefixes in one pass, since its recurrent state exists only for the last.
        plugins = [] if target.config.gdn else [self._prefix_verifier(model, weights)]

        def make_executor(limits: Limits) -> RoundExecutor:
            limits = replace(limits, lag=LAG)
            tree_builder = self.tree_builder(config, drafting, options.device)
            drafter = LMDrafter(config, model, tree_builder, limits, target.config.vocabulary)
            return RoundExecutor(target, drafter, limits, self._ngram_drafter(drafter.depth))

        fit = partial(fit_cache, options.sizes, [target.config, config.decoder], weights)
        executor = self.startup.build_executor(
            make_executor, fit, options.sizes, self.shapes, scores_prefixes=bool(plugins)
        )
        engine = EngineCore(executor, self.shapes, draft_policy=self._planner(draft.config, "torch"), plugins=plugins)
        return engine, replace(resolved, backend="torch", backend_reason="a language model runs as a target does")

    def with_ngram_drafts(self, resolved: ResolvedConfig) -> tuple[EngineCore, ResolvedConfig]:
        target = self.target
        options = self.options

        def make_executor(limits: Limits) -> RoundExecutor:
            return RoundExecutor(target, NgramDrafter(options.drafting, options.device), limits)

        fit = partial(fit_cache, options.sizes, [target.config], _weights(target))
        executor = self.startup.build_executor(make_executor, fit, options.sizes, self.shapes)
        engine = EngineCore(executor, self.shapes, draft_policy=self._planner(None, "ngram", NGRAM_MARGIN))
        return engine, replace(resolved, backend="ngram", backend_reason="there is no drafter, so only n-grams draft")

    def with_remote_drafts(
        self, checkpoints: Checkpoints, url: str, mode: str, resolved: ResolvedConfig
    ) -> tuple[EngineCore, ResolvedConfig]:
        target = self.target
        sizes = self.options.sizes
        shapes = RoundShapes(self.shapes.nodes)

        def make_executor(limits: Limits) -> RoundExecutor:
            return RoundExecutor(target, HostDrafter(shapes.nodes - 1, limits, self.options.device), limits)

        fit = partial(fit_cache, sizes, [target.config], _weights(target))
        executor = self.startup.build_executor(make_executor, fit, sizes, shapes)
        client = DraftClient(url, checkpoints.target.tokenizer.identity, target.config.vocabulary)
        execution = replace(Execution.on(self.options.device), async_scheduling=False)
        remote = RemoteDrafts(client, mode, shapes, execution.padded)
        engine = EngineCore(executor, shapes, execution, draft_policy=lambda runner: remote, plugins=[remote])
        return engine, replace(resolved, backend="remote", backend_reason=f"drafts come from {url}")

    def _ngram_drafter(self, max_depth: int) -> NgramDrafter | None:
        """On a CPU, n-grams draft alone while the planner pauses the model. On a GPU, that would take more graphs."""
        drafting = self.options.drafting
        if not (self.shapes.adaptive and drafting.copy_drafts and self.options.device.type == "cpu"):
            return None
        chain = replace(drafting, max_draft_tokens=min(drafting.max_draft_tokens, max_depth))
        return NgramDrafter(chain, self.options.device)

    def _prefix_verifier(self, model: CausalLM, weights: list[torch.Tensor]) -> PrefixVerifier:
        """The small model's engine is built later. Its kernels are compiled now, when no request has to wait."""
        self.startup.check_kernels(partial(RoundExecutor, model, None), self.options.sizes, RoundShapes(1))
        return PrefixVerifier(partial(_draft_engine, model, weights, self.options, self.startup))

    def _planner(self, draft_config: object, backend: str, margin: float = MARGIN) -> MakeDraftPolicy | None:
        if not self.shapes.adaptive:
            return None
        identity = (
            self.target.config,
            draft_config,
            self.options.dtype,
            self.options.batch_invariant,
            backend,
            self.options.drafting,
        )
        fallbacks = [check.name for check in self.startup.checks if check.outcome == "fallback"]
        return partial(_make_planner, (identity, fallbacks), margin, self.options.drafting.copy_drafts)


@torch.inference_mode()
def _draft_engine(
    model: CausalLM, weights: list[torch.Tensor], options: ResolvedArgs, target_startup: Startup
) -> EngineCore:
    """An engine in which the small model is the target, for prefix verification."""
    sizes = dict(options.sizes)
    asked = sizes.pop("kv_cache_tokens", None)
    shapes = RoundShapes(1)

    def fit(gpu_bytes: float | None) -> Limits:
        share = None if gpu_bytes is None else _DRAFT_ENGINE_SHARE * (gpu_bytes - target_startup.eager_bytes)
        limits = fit_cache(sizes, [model.config], weights, share)
        return replace(limits, kv_cache_tokens=min(limits.kv_cache_tokens, asked or limits.kv_cache_tokens))

    with make_current(model.embedding.device):
        startup = Startup(model.embedding.device)
        engine = EngineCore(startup.build_executor(partial(RoundExecutor, model, None), fit, sizes, shapes), shapes)
        startup.check_engine(engine)
        if options.batch_invariant:
            startup.check_invariance(engine, required=options.requires_invariance)
    return engine


def _drafter_check(choice: Choice) -> Check:
    if isinstance(choice.parity, BuildError):
        return Check("drafter", "fallback", f"its drafts may be poor: {choice.parity}")
    if choice.compile_error:
        return Check("drafter", "fallback", f"it runs without torch.compile: {choice.compile_error}")
    return Check("drafter", "passed", f"{choice.backend.name}: {choice.parity}")


def _prepared(model: CausalLM, options: ResolvedArgs) -> CausalLM:
    pack_weights(model, options.gemm_dtype)
    if options.device.type == "cuda":
        autotune_gemms(model, options.device, batch_invariant=options.batch_invariant)
    return model


def _weights(target: CausalLM, *others: nn.Module) -> list[torch.Tensor]:
    return [target.embedding, *(weight for module in (target, *others) for weight in module.parameters())]


def _make_planner(identity: Any, margin: float, copy_drafts: bool, runner: ModelRunner) -> Planner:
    """Rounds are timed once for each pair of models, backend and set of limits, and the times are kept on disk."""
    limits = runner.executor.limits
    some_rounds_are_eager = bool(runner.graphs and runner.graphs.eager)
    key = identity, CONTEXTS, limits.max_batch_size, min(limits.capacity, 2048), some_rounds_are_eager
    timings = measured_once("costs", key, runner.executor.state.device, partial(time_rounds, runner))
    ngram_rounds = NgramRounds(runner.shapes.nodes, ngram_only=False) if copy_drafts else None
    if runner.graphs:
        return Planner(runner.shapes, Costs(timings), padded=True, margin=margin, ngram_rounds=ngram_rounds)
    if ngram_drafter := runner.executor.ngram_drafter:
        ngram_rounds = NgramRounds(ngram_drafter.depth + 1, ngram_only=True)
    return LearningPlanner(runner.shapes, timings, margin, ngram_rounds)
