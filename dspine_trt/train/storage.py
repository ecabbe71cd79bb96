"""Files that are either whole or absent, whenever the process is killed."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from dspine_build.staging import exclusively, flush


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write, which takes the place of `path` if the block succeeds."""
    workshop = path.with_name(f".{path.name}.partial")  # A folder, since safetensors makes a temporary file too.
    workshop.mkdir(exist_ok=True)
    try:
        yield (partial := workshop / ".new")
        partial.chmod(workshop.stat().st_mode & 0o666)  # As the umask has it.
        flush(partial)
        partial.replace(path)
    finally:
        shutil.rmtree(workshop)


def clear_partials(folder: Path) -> None:
    for workshop in folder.glob(".*.partial"):
        shutil.rmtree(workshop)


def locked(folder: Path) -> contextlib.AbstractContextManager[None]:
    folder.mkdir(parents=True, exist_ok=True)
    return exclusively(folder / ".lock", ValueError(f"another dspine train is writing {folder}"))


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(values, indent=2, sort_keys=True) + "\n")


def write_tensors(path: Path, tensors: Mapping[str, Tensor], **notes: Any) -> None:
    """Each of `notes` is stored in the header, as JSON."""
    header = {"format": "pt"} | {name: json.dumps(value) for name, value in notes.items()}
    with replacing(path) as partial:
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, partial, header)
