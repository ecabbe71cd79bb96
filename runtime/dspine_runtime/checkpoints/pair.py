"""A target and perhaps a drafter, from their own folders or a bundle, checked against each other."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from dspine_runtime.utils.errors import CheckpointError

from .adapters.lora import LoraAdapter
from .adapters.merged import MergedFiles
from .bundle import ADAPTER, DRAFT, MODEL_FOLDERS, TARGET, TEMPLATE, Bundle, is_bundle
from .drafters.registry import DraftCheckpoint, open_drafter
from .files import ModelFiles, Source
from .sources import open_target_files
from .target import TargetCheckpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoints:
    """The checkpoints that an engine is loaded from, and the bundle that holds them if there is one."""

    target: TargetCheckpoint
    draft: DraftCheckpoint | None
    bundle: Bundle | None = None

    @classmethod
    def open(
        cls,
        model: Source,
        draft: Source | None,
        *,
        revision: str | None = None,
        adapter: Source | None = None,
        chat_template: Source | None = None,
    ) -> "Checkpoints":
        """Read and check the configs. `model` may be a bundle. No weights are loaded."""
        for name, source in (("model", model), ("draft", draft or ""), ("adapter", adapter or "")):
            if not isinstance(source, str | os.PathLike):
                raise ValueError(f"{name} must be a path or a hub id, not {source!r:.60}")
        if revision is not None and not (isinstance(revision, str) and revision):
            raise ValueError(f"revision must name a branch, a tag or a commit, not {revision!r:.60}")
        template = None if chat_template is None else _template_file(chat_template)
        if not is_bundle(Path(model).expanduser()):
            target = TargetCheckpoint(open_target_files(model, revision, adapter), template)
            drafter = None if draft is None else open_drafter(draft, target)
            if drafter:
                drafter.check_keys()
            return cls(target, drafter)
        if draft is not None:
            raise ValueError(f"draft cannot be given with a bundle: {model} holds its own")
        for name, value in (("revision", revision), ("adapter", adapter)):
            if value is not None:
                raise ValueError(f"{name} cannot be given with a bundle; give it to dspine-build with the target")
        return cls._open_bundle(Bundle(Path(model).expanduser()), template)

    @classmethod
    def _open_bundle(cls, bundle: Bundle, template: Path | None) -> "Checkpoints":
        bundle.check_files(*MODEL_FOLDERS)
        manifest = bundle.manifest
        files = ModelFiles(bundle.folder / TARGET)
        if manifest.files_in(ADAPTER):
            files = MergedFiles(files, LoraAdapter(bundle.folder / ADAPTER))
        bundled_template = next((bundle.folder / name for name in manifest.files_in(TEMPLATE)), None)
        target = TargetCheckpoint(files, template or bundled_template)
        drafter = open_drafter(bundle.folder / DRAFT, target)
        for name, built, files in (("target", manifest.target, target.files), ("draft", manifest.draft, drafter.files)):
            found = files.fingerprint()
            if found != built.fingerprint:
                bundle.refuse_damaged(f"{name} fingerprint", built.fingerprint, found)
        try:
            drafter.check_keys()
        except CheckpointError as error:
            # An earlier release accepted this key, and a drafter can change only the speed, so the bundle still opens.
            log.warning("%s; this bundle goes on drafting without it", error)
        return cls(target, drafter, bundle)

    @property
    def adapter(self) -> LoraAdapter | None:
        files = self.target.files
        return files.adapter if isinstance(files, MergedFiles) else None

    def check_weights(self) -> None:
        if self.draft:
            self.draft.check_weights()
        self.target.check_weights()


def _template_file(chat_template: Source) -> Path:
    # `Path.is_file` would raise on a template's own text, which is too long to be a file's name.
    if isinstance(chat_template, str | os.PathLike) and os.path.isfile(Path(chat_template).expanduser()):  # noqa: PTH113
        return Path(chat_template).expanduser().absolute()
    raise ValueError(f"chat_template must be the path of a file, and {chat_template!s:.200} is not")
