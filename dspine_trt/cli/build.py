"""`dspine-build`."""

import contextlib
import shlex
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from rich import filesize
from rich.console import Console

from dspine_build.builder import build
from dspine_build.triton_repository import check_vacant, write_repository
from dspine_runtime.checkpoints.bundle import Bundle
from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.loader.engine_args import Source
from dspine_runtime.utils.errors import BuildError
from dspine_trt.defaults import choose_model, with_defaults

from .arguments import BUILD, TARGET_FILES, given
from .display import print_rows


def run(arguments: Namespace) -> None:
    repository = Path(arguments.triton_repository).expanduser() if arguments.triton_repository else None
    if repository:
        check_vacant(repository)
    if arguments.bundle:
        others = [name for name, value in vars(arguments).items() if value is not None]
        if set(others) != {"bundle", "triton_repository"}:
            raise ValueError("--bundle goes with --triton-repository, and with nothing else")
        bundle = Bundle(Path(arguments.bundle).expanduser()).folder
        Checkpoints.open(bundle, None)  # This refuses a damaged bundle before anything is written.
    else:
        bundle = _build(arguments)
    if repository:
        write_repository(Bundle(bundle), repository)
        print(f"Wrote {repository}, for {shlex.join(['tritonserver', f'--model-repository={repository}'])}")


def _build(arguments: Namespace) -> Path:
    options = given(arguments, TARGET_FILES, BUILD)
    started = time.perf_counter()
    target: Source
    if arguments.rebuild:
        if arguments.target or arguments.draft:
            raise ValueError("--rebuild uses the bundle's own models, so it takes no --target or --draft")
        target = arguments.rebuild
        draft = None
        output = Path(arguments.output or arguments.rebuild).expanduser()
        previous = Bundle(Path(target).expanduser()).manifest
        options = previous.options() | options
    else:
        model = choose_model(arguments.target, arguments.adapter)
        target, draft = with_defaults(model, arguments.draft, revision=arguments.revision)
        output = Path(
            arguments.output or f"{Path(arguments.adapter or target).resolve().name.lower()}.dspine"
        ).expanduser()

    try:
        built = build(target, draft, output, step=_step, **options)
    except (BuildError, ImportError) as error:
        if options.get("backend", "auto") != "auto" or "arch" in options:
            raise
        print(f"dspine-build: building for the torch backend, since TensorRT failed: {error}", file=sys.stderr)
        options["backend"] = "torch"
        built = build(target, draft, output, step=_step, **options)
    manifest = built.manifest
    engines = manifest.engines
    size = filesize.decimal(sum(file.size for file in manifest.files.values()))
    print(f"Built {output} ({size}) in {time.perf_counter() - started:.0f} s")
    rows = {"target": manifest.target.name, **manifest.sources}
    rows |= {"drafter": manifest.draft.name, "backend": manifest.backend}
    if engines:
        rows["engines"] = (
            f"{engines.library} {engines.version}, {engines.dtype}, {engines.architecture or 'any RTX GPU'}"
        )
        rows["parity"] = built.parity or "not run, for want of a suitable GPU; it is checked at each load"
    rows["limits"] = ", ".join(f"{name} {value}" for name, value in manifest.limits.items())
    print_rows(rows | {"try it": shlex.join(["dspine", "chat", "--model", str(output)])})
    return output


@contextlib.contextmanager
def _step(name: str) -> Iterator[None]:
    """Show a spinner during one step of the build, and then print how long the step took."""
    console = Console(stderr=True, highlight=False)
    started = time.perf_counter()
    with console.status(name):
        yield
    console.print(f"{name}: {time.perf_counter() - started:.1f} s", style="dim")
