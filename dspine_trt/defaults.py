"""The pair of models that needs no arguments."""

import os
from pathlib import Path

Source = str | os.PathLike[str]

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFTER = Path(__file__).with_name("default_drafter")


def with_defaults(
    model: Source | None, draft: Source | None, remote_draft: str | None = None
) -> tuple[Source, Source | None]:
    """The default target gets the packaged drafter, whether or not it was named, unless its drafts are remote."""
    model = TARGET if model is None else model
    return model, DRAFTER if draft is None and remote_draft is None and model == TARGET else draft


def public_name(source: str) -> str:
    """A hub id, or the last part of a path."""
    path = Path(source).expanduser()
    return path.resolve().name if path.exists() or path.is_absolute() else source
