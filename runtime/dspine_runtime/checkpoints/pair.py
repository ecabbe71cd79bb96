"""A target and perhaps a drafter, from their own folders or a bundle, checked against each other."""

import os
from dataclasses import dataclass
from pathlib import Path

from ..bundle import DRAFT, TARGET, Bundle, is_bundle
from .drafter import DraftCheckpoint, open_drafter
from .files import ModelFiles, Source
from .target import TargetCheckpoint


@dataclass(frozen=True)
class Checkpoints:
    target: TargetCheckpoint
    draft: DraftCheckpoint | None
    bundle: Bundle | None = None

    @classmethod
    def open(cls, model: Source, draft: Source | None) -> "Checkpoints":
        """Reads no weights."""
        for name, source in (("model", model), ("draft", draft or "")):
            if not isinstance(source, str | os.PathLike):
                raise ValueError(f"{name} must be a path or a hub id, not {source!r:.60}")
        if not is_bundle(Path(model).expanduser()):
            target = TargetCheckpoint(ModelFiles(model))
            return cls(target, None if draft is None else open_drafter(draft, target))
        if draft is not None:
            raise ValueError(f"draft cannot be given with a bundle: {model} holds its own")

        bundle = Bundle(Path(model).expanduser())
        bundle.check_files(TARGET, DRAFT, checksums=False)
        target = TargetCheckpoint(ModelFiles(bundle.folder / TARGET))
        own, manifest = open_drafter(bundle.folder / DRAFT, target), bundle.manifest
        for name, built, files in (("target", manifest.target, target.files), ("draft", manifest.draft, own.files)):
            if (found := files.fingerprint()) != built.fingerprint:
                bundle.refuse_damaged(f"{name} fingerprint", built.fingerprint, found)
        return cls(target, own, bundle)

    def check_weights(self) -> None:
        if self.draft:
            self.draft.check_weights()
        self.target.check_weights()
