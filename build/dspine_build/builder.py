"""Building a bundle from a target and a drafter. The target's decoder layers are copied, and never loaded."""

import contextlib
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import torch

from dspine_plugins.accept import MAX_NODES
from dspine_runtime.checkpoints.bundle import (
    ADAPTER,
    DRAFT,
    GRAPHS,
    MODEL_FOLDERS,
    TARGET,
    TEMPLATE,
    Bundle,
    File,
    Manifest,
    Model,
    plan_name,
)
from dspine_runtime.checkpoints.drafters.registry import choose_precision
from dspine_runtime.checkpoints.files import ModelFiles, Source
from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.config.drafters.block import BlockConfig
from dspine_runtime.core.limits import check_limits, default_limits
from dspine_runtime.core.round_shapes import RoundShapes
from dspine_runtime.loader.resolve import check_quantization
from dspine_runtime.startup.kv_sizing import gpu_batch_size
from dspine_runtime.utils.device import architecture, choose_device, choose_dtype, make_current
from dspine_runtime.utils.versions import installed_versions

from .engines import EngineBuild
from .staging import check_replaceable, staged
from .toolchain import RTX_ARCHITECTURES, choose_toolchain

Step = Callable[[str], AbstractContextManager[object]]
"""Shows a named stage of the build for as long as it runs."""


@dataclass(frozen=True)
class Built:
    """The result of a build."""

    manifest: Manifest
    parity: str | None  # How the engines compared with the reference, if there are any and they can run here.


def build(
    target: Source,
    draft: Source | None,
    output: Path,
    *,
    revision: str | None = None,
    adapter: Source | None = None,
    chat_template: Source | None = None,
    backend: str = "auto",
    dtype: str = "auto",
    draft_precision: str = "auto",
    quantization: str | None = None,
    arch: str | None = None,
    step: Step = lambda _: contextlib.nullcontext(),
    **limits: int | None,
) -> Built:
    """Write a bundle to `output`.

    `target` may itself be a bundle, with no `draft`. Then its models are used, and its limits are the defaults.
    """
    device = choose_device("auto")
    with step("Checking the models"):
        check_replaceable(output)
        models = Checkpoints.open(target, draft, revision=revision, adapter=adapter, chat_template=chat_template)
        if models.draft is None:
            raise ValueError(f"draft is needed for the target {target}")
        positions = models.target.config.max_positions
        source = models.bundle
        engine_dtype = choose_dtype(dtype, torch.device("cuda"))
        kind = None if quantization is None else check_quantization(quantization)
        defaults = source.manifest.limits if source else default_limits(positions)
        if device.type == "cuda" and not (source or arch):  # The bundle is taken to be for this card.
            shapes = RoundShapes(MAX_NODES, adaptive=True)
            defaults["max_batch_size"] = gpu_batch_size(models, engine_dtype, kind, shapes, device)
        sizes = defaults | check_limits(positions, **limits)
        precision = choose_precision(draft_precision, models.draft.config, exact=engine_dtype == torch.float32)
        config = models.draft.config.at(precision)
        if kind is not None:
            models.target.config.decoder.quantized(kind)
        if source and source.manifest.engines and backend == "tensorrt" and not (arch or architecture(device)):
            # With no GPU here and no `arch` given, a rebuild keeps the architecture of the old engines.
            arch = source.manifest.engines.architecture
            arch = arch if arch in RTX_ARCHITECTURES else None
        if not isinstance(config, BlockConfig):
            if arch or backend not in ("auto", "torch"):
                option = "arch" if arch else f"backend {backend}"
                raise ValueError(f"{option} is for block drafters; a language model drafts on the torch backend")
            backend = "torch"
        toolchain = choose_toolchain(backend, arch, device)
        _ = models.target.tokenizer  # This refuses a broken tokenizer or chat_template before the long build.
        models.check_weights()
        if source:
            source.check_files(*MODEL_FOLDERS, checksums=True)

    engines = None
    if toolchain and isinstance(config, BlockConfig):
        engines = EngineBuild(toolchain, config, models.draft.files, engine_dtype, sizes)
    with staged(output) as folder, make_current(device):
        manifest = Manifest(
            backend=toolchain.backend if toolchain else "torch",
            dtype=dtype,
            draft_precision=draft_precision,
            quantization=quantization,
            target=source.manifest.target if source else _identify(models.target.files),
            draft=source.manifest.draft if source else _identify(models.draft.files),
            limits=sizes,
            engines=engines.describe() if engines else None,
            libraries=installed_versions(),
            files=_write_files(folder, _files_to_copy(models), engines, step),
            sources=_sources(models, revision, has_new_template=chat_template is not None),
        )
        manifest.write(folder)
        if not (engines and engines.runs_on(device)):
            return Built(manifest, None)
        with step("Comparing the engines with the reference"):
            return Built(manifest, engines.compare(Bundle(folder), models.target, device))


def _files_to_copy(models: Checkpoints) -> dict[str, Path]:
    """Map each name in the bundle to its source. An adapter stays apart, and is merged whenever the bundle loads."""
    parts = {TARGET: models.target.files, DRAFT: models.draft and models.draft.files, ADAPTER: models.adapter}
    copies = {f"{part}/{path.name}": path for part, files in parts.items() if files for path in files.paths()}
    if template := models.target.chat_template:
        copies[f"{TEMPLATE}/{template.name}"] = template
    return copies


def _sources(models: Checkpoints, revision: str | None, *, has_new_template: bool) -> dict[str, str]:
    """The options that find the same target again, which the message about a damaged bundle gives."""
    sources = dict(models.bundle.manifest.sources) if models.bundle else {}
    if revision:
        sources["revision"] = revision
    if models.adapter and not models.bundle:
        sources["adapter"] = models.adapter.name
    if has_new_template:
        sources["chat_template"] = str(models.target.chat_template)
    return sources


def _write_files(folder: Path, sources: dict[str, Path], engines: EngineBuild | None, step: Step) -> dict[str, File]:
    """Write the bundle's files, and return their checksums. A thread copies the models while the engines build."""
    files = {}
    copier = ThreadPoolExecutor(1)
    try:
        copies = {name: copier.submit(_copy, path, folder / name) for name, path in sources.items()}
        if engines:
            for graph in GRAPHS:
                with step(f"Building the {graph} engine"):
                    engines.write_plan(graph, folder / plan_name(graph))
                    files[plan_name(graph)] = File.of(folder / plan_name(graph))
        with step("Copying the models"):
            return files | {name: copy.result() for name, copy in copies.items()}
    finally:
        copier.shutdown(cancel_futures=True)


def _identify(files: ModelFiles) -> Model:
    return Model(files.name, files.fingerprint())


def _copy(source: Path, destination: Path) -> File:
    destination.parent.mkdir(exist_ok=True)
    shutil.copyfile(source, destination)
    return File.of(destination)
