"""From a target and a drafter to a bundle. The target's decoder layers are copied, and never loaded."""

import contextlib
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from dspine_plugins.operator import PLUGIN_VERSION
from dspine_runtime.backends.choice import open_engines
from dspine_runtime.bundle import DRAFT, ENGINES, TARGET, Bundle, Engines, File, Manifest, Model, plan_name
from dspine_runtime.checkpoints.dspine import DSpineConfig, choose_precision
from dspine_runtime.checkpoints.files import ModelFiles, Source
from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.checkpoints.target import EMBEDDING, TargetCheckpoint
from dspine_runtime.device import architecture, choose_device, choose_dtype, dtype_name, make_current
from dspine_runtime.limits import check_limits, default_limits
from dspine_runtime.models.dspine import Tables
from dspine_runtime.options import check_quantization
from dspine_runtime.text.tokenizer import Tokenizer
from dspine_runtime.versions import installed_versions

from .graphs import block_graph, context_graph, max_cache_tokens
from .staging import check_replaceable, staged
from .toolchain import RTX_ARCHITECTURES, Toolchain, choose_toolchain

Step = Callable[[str], AbstractContextManager[object]]
"""Shows a named stage of the build for as long as it runs."""


@dataclass(frozen=True)
class Built:
    manifest: Manifest
    check: str  # How the engines compared with the reference, or why they were not compared.


def build(
    target: Source,
    draft: Source | None,
    output: Path,
    *,
    backend: str = "auto",
    dtype: str = "auto",
    draft_precision: str = "auto",
    quantization: str | None = None,
    arch: str | None = None,
    step: Step = lambda _: contextlib.nullcontext(),
    **limits: int | None,
) -> Built:
    """`target` may be a bundle, with no `draft`: then its models are used, and its limits are the defaults."""
    device = choose_device("auto")
    with step("Checking the models"):
        check_replaceable(output)
        models = Checkpoints.open(target, draft)
        if models.draft is None:
            raise ValueError(f"draft is needed for the target {target}")
        positions, source = models.target.config.max_positions, models.bundle
        sizes = (source.manifest.limits if source else default_limits(positions)) | check_limits(positions, **limits)
        engine_dtype = choose_dtype(dtype, torch.device("cuda"))
        precision = choose_precision(draft_precision, models.draft.config, exact=engine_dtype == torch.float32)
        config = models.draft.config.at(precision)
        if quantization is not None:
            models.target.config.decoder.narrowed(check_quantization(quantization))
        if source and source.manifest.engines and backend == "tensorrt" and not (arch or architecture(device)):
            arch = source.manifest.engines.architecture  # With no GPU to build for, keep the one that it was for.
            arch = arch if arch in RTX_ARCHITECTURES else None
        toolchain = choose_toolchain(backend, arch, device)
        Tokenizer(models.target.files.folder)
        models.check_weights()
        if source:
            source.check_files(TARGET, DRAFT, checksums=True)

    with staged(output) as folder, ThreadPoolExecutor(1) as copier, make_current(device):
        sources = {TARGET: models.target.files, DRAFT: models.draft.files}
        copies = {
            name: copier.submit(_copy, path, folder / name)
            for part, files in sources.items()
            for path in files.paths()
            for name in [f"{part}/{path.name}"]
        }
        try:
            engines, files = (
                _compile(toolchain, config, models.draft.files, engine_dtype, sizes, folder, step)
                if toolchain
                else (None, {})
            )
            with step("Copying the models"):
                files |= {name: copy.result() for name, copy in copies.items()}
        finally:
            copier.shutdown(cancel_futures=True)
        manifest = Manifest(
            backend=toolchain.backend if toolchain else "torch",
            dtype=dtype,
            draft_precision=draft_precision,
            quantization=quantization,
            target=source.manifest.target if source else _identify(models.target.files),
            draft=source.manifest.draft if source else _identify(models.draft.files),
            limits=sizes,
            engines=engines,
            libraries=installed_versions(),
            files=files,
        )
        manifest.write(folder)
        built = Built(manifest, "there are no engines to check")
        if engines and architecture(device) and engines.architecture == architecture(device):
            with step("Comparing the engines with the reference"):
                built = replace(
                    built,
                    check=_compare(Bundle(folder), models.target, config, models.draft.files, device, engine_dtype),
                )
        elif engines:
            built = replace(built, check="not run, for want of a suitable GPU; they are checked each time they load")
    return built


def _compile(
    toolchain: Toolchain,
    config: DSpineConfig,
    draft: ModelFiles,
    dtype: torch.dtype,
    limits: dict[str, int],
    folder: Path,
    step: Step,
) -> tuple[Engines, dict[str, File]]:
    (folder / ENGINES).mkdir()
    files = {}
    for name, describe in (("context", context_graph), ("block", block_graph)):
        with step(f"Building the {name} engine"):
            path = folder / plan_name(name)
            toolchain.build_plan(describe(config, draft.reader(toolchain.device, dtype), limits), path)
            files[plan_name(name)] = File.of(path)
    tensorrt, cache = toolchain.tensorrt, max_cache_tokens(config, limits)
    return Engines(
        tensorrt.name,
        tensorrt.version,
        PLUGIN_VERSION,
        toolchain.architecture,
        dtype_name(dtype),
        config.precision,
        cache,
    ), files


def _compare(
    bundle: Bundle,
    target: TargetCheckpoint,
    config: DSpineConfig,
    draft: ModelFiles,
    device: torch.device,
    dtype: torch.dtype,
) -> str:
    read, head = draft.reader(device, dtype), target.files.tensor(target.head_name).to(device, dtype)
    embedding, tables = target.files.tensor(EMBEDDING).to(device, dtype), Tables.build(config, read, head, (head,))
    return str(open_engines(bundle, bundle.manifest.backend, config, read, embedding, tables).parity)


def _identify(files: ModelFiles) -> Model:
    return Model(files.name, files.fingerprint())


def _copy(source: Path, destination: Path) -> File:
    destination.parent.mkdir(exist_ok=True)
    shutil.copyfile(source, destination)
    return File.of(destination)
