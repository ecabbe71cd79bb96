"""The folder that `dspine-build` writes, and the checks that it must pass before anything in it is used."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

from dspine_runtime.utils.errors import BundleError
from dspine_runtime.utils.json_config import Settings

from .checksums import checksum, has_checksum

FORMAT = 2
"""The newest format. Format 2 adds an adapter and a chat template, and a bundle with neither is written as format 1."""
MANIFEST = "manifest.json"
TARGET = "target"
DRAFT = "draft"
ADAPTER = "adapter"
TEMPLATE = "template"
MODEL_FOLDERS = (TARGET, DRAFT, ADAPTER, TEMPLATE)
ENGINES = "engines"
GRAPHS = ("context", "block")
_OPTIONS = ("backend", "dtype", "draft_precision", "quantization")
_SOURCES = ("revision", "adapter", "chat_template")
LIMITS = ("max_batch_size", "max_seq_len", "max_num_tokens")


@dataclass(frozen=True)
class Model:
    """Where one of a bundle's models came from."""

    name: str  # The hub id or the folder that it was copied from.
    fingerprint: str

    @classmethod
    def read(cls, section: Settings) -> "Model":
        return cls(section.get("name", str), section.get("fingerprint", str))


@dataclass(frozen=True)
class TrtEngines:
    """What a bundle's TensorRT engines were built with, and so what they need in order to run."""

    library: str  # This is "tensorrt" or "tensorrt-rtx".
    version: str
    plugins: str
    architecture: str | None  # If this is None, TensorRT-RTX finishes compiling for the GPU that it finds.
    dtype: str
    draft_precision: str
    max_cache_tokens: int

    @classmethod
    def read(cls, section: Settings) -> "TrtEngines":
        return cls(
            library=section.get("library", str),
            version=section.get("version", str),
            plugins=section.get("plugins", str),
            architecture=section.get("architecture", str, None),
            dtype=section.get("dtype", str),
            draft_precision=section.get("draft_precision", str),
            max_cache_tokens=section.positive("max_cache_tokens"),
        )


@dataclass(frozen=True)
class File:
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "File":
        return cls(path.stat().st_size, checksum(path))


@dataclass(frozen=True)
class Manifest:
    """The contents of `manifest.json`: how the bundle was built, and the checksum of each of its files."""

    backend: str
    dtype: str  # This and `draft_precision` are as asked for, so they may be auto.
    draft_precision: str
    quantization: str | None
    target: Model
    draft: Model
    limits: dict[str, int]
    engines: TrtEngines | None
    libraries: dict[str, str]
    files: dict[str, File]
    sources: dict[str, str] = field(default_factory=dict)  # The options that were given with the target's name.

    def files_in(self, folder: str) -> list[str]:
        return [name for name in self.files if name.startswith(f"{folder}/")]

    def options(self) -> dict[str, str]:
        """The options, apart from the limits, that `dspine-build` needs in order to build the same bundle again."""
        return {name: getattr(self, name) for name in _OPTIONS if getattr(self, name)}

    def write(self, folder: Path) -> None:
        version = FORMAT if self.files_in(ADAPTER) or self.files_in(TEMPLATE) else 1
        (folder / MANIFEST).write_text(json.dumps({"format": version, **asdict(self)}, indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        manifest = Settings.read(folder / MANIFEST)
        found = manifest.get("format", int)
        if not 1 <= found <= FORMAT:
            raise BundleError(
                f"{folder} has bundle format {found}, and this release reads up to {FORMAT}; upgrade dspine-trt"
            )
        listed = manifest.section("files")
        sources = manifest.section("sources", {})
        files = {}
        for name in listed.values:
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                listed.refuse(name, "lies outside the bundle")
            files[name] = File(listed.section(name).get("size", int), listed.section(name).get("sha256", str))
        return cls(
            backend=manifest.get("backend", str),
            dtype=manifest.get("dtype", str),
            draft_precision=manifest.get("draft_precision", str),
            quantization=manifest.get("quantization", str, None),
            target=Model.read(manifest.section("target")),
            draft=Model.read(manifest.section("draft")),
            limits={key: manifest.section("limits").positive(key) for key in LIMITS},
            engines=TrtEngines.read(manifest.section("engines")) if "engines" in manifest else None,
            libraries=manifest.get("libraries", dict),
            files=files,
            sources={name: sources.get(name, str) for name in _SOURCES if name in sources},
        )


def is_bundle(path: Path) -> bool:
    return (path / MANIFEST).is_file() and not (path / "config.json").exists()


def plan_name(graph: str) -> str:
    return f"{ENGINES}/{graph}.plan"


class Bundle:
    """A bundle's folder and its manifest. Opening a bundle reads only the manifest, and nothing ever writes to it."""

    def __init__(self, folder: Path) -> None:
        if not is_bundle(folder):
            raise BundleError(f"{folder} is not a bundle; dspine-build makes one")
        self.folder = folder
        self.manifest = Manifest.read(folder)

    def check_files(self, *folders: str, checksums: bool = False) -> None:
        """Refuse a file in `folders` that is missing, or differs from the manifest.

        A file that has not been touched since it last matched is not hashed again, unless `checksums` is set.
        """
        to_hash = {}
        for name, built in self.manifest.files.items():
            if name.partition("/")[0] not in folders:
                continue
            path = self.folder / name
            if not path.is_file():
                self.refuse_damaged(name, "a file", "none")
            if path.stat().st_size != built.size:
                self.refuse_damaged(name, f"{built.size} bytes", f"{path.stat().st_size} bytes")
            if checksums or not has_checksum(path, built.sha256):
                to_hash[name] = built.sha256
        with ThreadPoolExecutor() as threads:
            digests = threads.map(checksum, [self.folder / name for name in to_hash])
            for (name, expected), found in zip(to_hash.items(), digests):
                if found != expected:
                    self.refuse_damaged(name, f"SHA-256 {expected[:16]}", found[:16])

    def refuse(self, what: str, built: object, found: object, **options: object) -> NoReturn:
        """Raise an error that gives the command to rebuild the bundle. `options` become flags of that command."""
        self._refuse(what, built, found, _flags({"rebuild": self.folder, **options}))

    def refuse_damaged(self, name: str, built: object, found: object) -> NoReturn:
        """Refuse a damaged file. An engine can be rebuilt from the bundle, but a model must come from its source."""
        if name.startswith(ENGINES):
            self.refuse(name, built, found)
        manifest = self.manifest
        options = {"target": manifest.target.name, "draft": manifest.draft.name, "output": self.folder}
        self._refuse(name, built, found, _flags(options | manifest.sources | manifest.options() | manifest.limits))

    def _refuse(self, what: str, built: object, found: object, arguments: list[str]) -> NoReturn:
        command = shlex.join(["dspine-build", *arguments])
        raise BundleError(f"{self.folder}: {what}: built with {built}, found {found}; run: {command}")


def _flags(options: dict[str, Any]) -> list[str]:
    arguments = []
    for name, value in options.items():
        arguments += ["--" + name.replace("_", "-"), str(value)]
    return arguments
