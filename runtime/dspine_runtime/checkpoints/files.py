"""A model's files, in a folder or on the hub, and its safetensors weights."""

import hashlib
import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dspine_runtime.config.decoder import Shapes
from dspine_runtime.config.stored_format import FLOAT_DTYPES
from dspine_runtime.layers.weight_loader import Reader
from dspine_runtime.utils.errors import CheckpointError
from dspine_runtime.utils.json_config import Settings

Source = str | os.PathLike[str]
"""A folder or a hub id."""
Dtypes = Mapping[str, tuple[str, ...]]
"""By a tensor's name, the dtypes that it may have, as safetensors names them."""

SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
    "mask_embedding.pt",  # This is never opened. Its presence marks a kind of drafter that must be refused.
    "LICENSE",
)
ADAPTER_CONFIG = "adapter_config.json"
_INTEGER_TENSORS = {"d2t": ("I64", "I32"), "t2d": ("BOOL",)}  # These describe a drafter's reduced vocabulary.
# Tensors whose names end like this are read as float32, whatever the model's dtype.
_FLOAT32_SUFFIXES = ("weight_scale", "weight_scale_inv", ".scales", "A_log", "dt_bias")
_PROJECTION_SUFFIXES = ("_proj.weight", "_proj", "put_linear.weight")  # The last two are stacks of experts.
# Vision and audio towers, multi-token prediction layers and the causal masks that old models saved are never loaded.
_SKIPPED = re.compile(
    r"^(model\.visual|mtp)\.|^(model\.)?((vision|audio)_(tower|embedder)|embed_(vision|audio)|multi_modal_projector)\."
    r"|\.(attn|attention)\.(masked_)?bias$"
)


class ModelFiles:
    """One model's folder. It owns the parsed `config.json` and the open safetensors files.

    Weights are downloaded from the hub only when they are first needed, so a bad config fails at once.
    """

    config_name = "config.json"

    def __init__(self, source: Source, *, prefix: str = "", revision: str | None = None) -> None:
        """`prefix` is dropped from the tensor names that have it. `revision` is a branch, tag or commit on the hub."""
        self._prefix = prefix
        self._hub_id = None
        self.folder = Path(source).expanduser()
        if not self.folder.is_dir():
            if not isinstance(source, str) or self.folder.exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
                raise CheckpointError(f"{source} is neither a folder nor a hub id such as Qwen/Qwen3-8B")
            self._hub_id = source
            self.folder = _download(source, [*SMALL_FILES, ADAPTER_CONFIG], revision)
        elif revision is not None:
            raise ValueError(f"revision needs a hub id, and {source} is a folder")
        self.name = self._hub_id or str(self.folder.resolve())

    @cached_property
    def config(self) -> Settings:
        return Settings.read(self.folder / self.config_name)

    @property
    def folders(self) -> tuple[Path, ...]:
        """The folders that may hold the tokenizer's files and `generation_config.json`. Each outranks the next."""
        return (self.folder,)

    @cached_property
    def weight_files(self) -> list[Path]:
        index = Settings.read(self.folder / "model.safetensors.index.json", optional=True)
        shards = index.section("weight_map", {})
        names = sorted({shards.get(tensor, str) for tensor in shards.values}) or ["model.safetensors"]
        for name in names:
            if not re.fullmatch(r"[\w.-]+\.safetensors", name):
                index.refuse("weight_map", f"names {name!r}, which is not a safetensors file beside it")
        paths = [self.folder / name for name in names]
        self._fetch(names)
        for path in paths:
            if not path.is_file():
                raise CheckpointError(f"{path} is missing; only safetensors weights can be loaded")
        return paths

    @cached_property
    def _stored(self) -> dict[str, tuple[Any, str, Path]]:
        """Maps each tensor's name to the open file that holds it, its name in that file, and the file's path."""
        stored = {}
        for path in self.weight_files:
            try:
                # A mapped file would stay in the process's memory, beside the weights that are converted from it.
                file = safe_open(path, "pt", backend="pread")
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"{path} is damaged or incomplete: {error}") from error
            for key in file.keys():  # noqa: SIM118
                name = key.removeprefix("language_model.").replace("model.language_model.", "model.")
                name = name.removeprefix(self._prefix)
                if _SKIPPED.search(key) or _SKIPPED.search(name):
                    continue
                if name in stored:
                    raise CheckpointError(f"{path}: tensor {key} is stored twice")
                stored[name] = file, key, path
        return stored

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def shapes_matching(self, pattern: str) -> Shapes:
        """The shapes of the stored tensors in whose names a regular expression is found."""
        return {name: tuple(self._slice(name).get_shape()) for name in self._stored if re.search(pattern, name)}

    def check(self, required: Shapes, optional: Shapes, dtypes: Dtypes | None = None) -> None:
        """Refuse a missing, unknown or misshapen tensor, from the headers alone. Those not in `dtypes` are floats."""
        unknown = [f"unknown tensor {name}" for name in self._stored if name not in required and name not in optional]
        missing = [f"missing tensor {name}" for name in required if name not in self]
        # The error shows four problems. Two unknown tensors come first, and then the missing ones, so that a renamed
        # tensor appears under both of its names.
        problems = unknown[:2] + missing + unknown[2:]
        for name, shape in {**required, **optional}.items():
            if name not in self:
                continue
            header = self._slice(name)
            allowed = (dtypes or {}).get(name) or _INTEGER_TENSORS.get(name, FLOAT_DTYPES)
            if tuple(header.get_shape()) != shape:
                problems.append(f"tensor {name} has shape {header.get_shape()}, but the config implies {list(shape)}")
            elif shape and header.get_dtype() not in allowed:
                problems.append(f"tensor {name} is {header.get_dtype()}, but the config implies {allowed[0]}")
        if problems:
            more = f"; and {len(problems) - 4} more" if len(problems) > 4 else ""
            raise CheckpointError(f"{self.folder}: {'; '.join(problems[:4])}{more}")

    def refuse_tensor(self, name: str, problem: str) -> NoReturn:
        raise CheckpointError(f"{self.folder}: tensor {name} {problem}")

    def tensor(self, name: str) -> Tensor:
        file, key, _ = self._stored[name]
        return file.get_tensor(key)

    def reader(self, device: torch.device, dtype: torch.dtype, *, for_packing: bool = False) -> Reader:
        """Return a reader that converts tensors to `dtype`, apart from quantised ones and those that need float32.

        `for_packing` leaves 16-bit projections as they are for a float32 model on a CPU, which would narrow them again.
        """
        keeps_16_bits = for_packing and device.type == "cpu" and dtype == torch.float32

        def read(name: str) -> Tensor:
            tensor = self.tensor(name)
            is_kept = keeps_16_bits and tensor.element_size() == 2 and name.endswith(_PROJECTION_SUFFIXES)
            is_quantized = tensor.element_size() == 1 or tensor.dtype == torch.int32
            if is_kept or is_quantized or name in _INTEGER_TENSORS:
                return tensor.to(device)
            return tensor.to(device, torch.float32 if name.endswith(_FLOAT32_SUFFIXES) else dtype)

        return read

    def fingerprint(self) -> str:
        """Hash each tensor's name, shape and first row. That tells fine-tunes apart without reading all the weights."""
        digest = hashlib.sha256()
        stored = sorted(self._stored.items())
        mapped = {path: safe_open(path, "pt") for path in self.weight_files}  # Only a mapped file is read in part.
        for name, (_, key, path) in stored:
            header = mapped[path].get_slice(key)
            digest.update(f"{name}{header.get_shape()}".encode())
            if header.get_shape() and all(header.get_shape()):
                digest.update(header[:1].float().numpy().tobytes())
        return digest.hexdigest()[:32]

    def paths(self) -> list[Path]:
        """List every file that loading needs."""
        small_files = [self.folder / name for name in SMALL_FILES]
        return [path for path in small_files if path.is_file()] + self.weight_files

    def _fetch(self, names: list[str]) -> None:
        """Download more files of a model on the hub, from the commit that its config came from."""
        if self._hub_id and not all((self.folder / name).is_file() for name in names):
            _download(self._hub_id, names, self.folder.name)

    def _slice(self, name: str) -> Any:
        file, key, _ = self._stored[name]
        return file.get_slice(key)


def _download(hub_id: str, names: list[str], revision: str | None) -> Path:
    """Download those of the named files that a model has. Only weights show their progress."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    try:
        bar = None if names[0].endswith(".safetensors") else Silent
        return Path(snapshot_download(hub_id, allow_patterns=names, revision=revision, tqdm_class=bar))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        wanted = f"its revision {revision} " if revision else ""
        message = f"{hub_id} is not a folder, and {wanted}could not be fetched from the hub: {reason}"
        raise CheckpointError(message) from error
