"""The target and the drafter that are used when the user names none."""

from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from dspine_runtime.loader.engine_args import DEFAULT_MODEL, EngineArgs, Source
from dspine_runtime.utils.errors import CheckpointError

# The checkpoints' modules import PyTorch, which `--help` must not wait for, so functions import them late.
if TYPE_CHECKING:
    from dspine_runtime.checkpoints.pair import Checkpoints

TARGET = DEFAULT_MODEL
DRAFTER = Path(__file__).with_name("default_drafter")
DRAFTER_NAME = "smollm2-135m-dspine"
_TARGET_FINGERPRINT = "494de3704ea5256326882abc4d45771b"  # `ModelFiles.fingerprint` of the default target.


def open_checkpoints(args: EngineArgs) -> "Checkpoints":
    """Open the target and the drafter that `args` name, or the default ones."""
    from dspine_runtime.checkpoints.pair import Checkpoints

    model = choose_model(args.model, args.adapter)
    model, draft = with_defaults(model, args.draft, args.remote_draft, args.revision)
    open_with = partial(
        Checkpoints.open, model, revision=args.revision, adapter=args.adapter, chat_template=args.chat_template
    )
    try:
        return open_with(draft)
    except CheckpointError:
        if args.draft is not None or draft is None:
            raise
    return open_with(None)  # An adapter can outgrow the packaged drafter's vocabulary, and then n-grams draft.


def choose_model(model: Source | None, adapter: Source | None = None) -> Source:
    """An adapter that is given alone is taken as the model, since it names its own base."""
    if model is not None:
        return model
    return TARGET if adapter is None else adapter


def with_defaults(
    model: Source | None, draft: Source | None, remote_draft: str | None = None, revision: str | None = None
) -> tuple[Source, Source | None]:
    """Fill in the default target. That target gets the packaged drafter, unless it has another or a remote one."""
    model = choose_model(model)
    if draft is None and remote_draft is None and _is_default_target(model, revision):
        return model, DRAFTER
    return model, find_drafter(draft)


def find_drafter(draft: Source | None) -> Source | None:
    """Replace the packaged drafter's name by its folder, unless the user has a folder of that name."""
    return DRAFTER if draft == DRAFTER_NAME and not Path(DRAFTER_NAME).is_dir() else draft


def _is_default_target(model: Source, revision: str | None) -> bool:
    """Whether `model` is the default target's hub id, a folder with a copy of its weights, or an adapter of either."""
    if model == TARGET:
        return True
    if not isinstance(model, str | PathLike) or not isinstance(revision, str | None):
        return False
    from dspine_runtime.checkpoints.sources import open_base_files

    try:
        base = open_base_files(model, revision)
        is_local = Path(base.name).is_dir()  # A fingerprint of a model on the hub would download its weights.
        return base.fingerprint() == _TARGET_FINGERPRINT if is_local else base.name == TARGET
    except ValueError:  # Opening the checkpoint will report what is wrong with it.
        return False


def public_name(source: str) -> str:
    """Return the name that clients see for a model: its hub id, or the last part of its path."""
    path = Path(source).expanduser()
    return path.resolve().name if path.exists() or path.is_absolute() else source
