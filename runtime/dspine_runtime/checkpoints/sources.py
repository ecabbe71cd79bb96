"""Finding a target's files, from the options `model`, `revision` and `adapter`."""

import logging
from pathlib import Path

from dspine_runtime.utils.errors import CheckpointError

from .adapters.lora import LoraAdapter
from .adapters.merged import MergedFiles
from .files import ADAPTER_CONFIG, ModelFiles, Source

log = logging.getLogger(__name__)


def open_target_files(model: Source, revision: str | None = None, adapter: Source | None = None) -> ModelFiles:
    """`model` may itself be an adapter, and then `adapter` may only repeat it."""
    files = ModelFiles(model, revision=revision)
    if _is_adapter(files):
        if adapter not in (None, model):
            raise ValueError(f"adapter cannot be given with {model}, which is itself an adapter")
        lora = LoraAdapter(model, revision=revision)
        return MergedFiles(_base_of(lora), lora, name=lora.name)
    if adapter is not None:
        return MergedFiles(files, LoraAdapter(adapter, revision=revision if adapter == model else None))
    if (files.folder / ADAPTER_CONFIG).exists():
        log.warning("%s has whole weights, so its adapter is left out; to merge that, also give it as adapter", model)
    return files


def open_base_files(model: Source, revision: str | None = None) -> ModelFiles:
    """Return the files of the adapter's base if `model` is an adapter, and otherwise its own."""
    files = ModelFiles(model, revision=revision)
    return _base_of(LoraAdapter(model, revision=revision)) if _is_adapter(files) else files


def _is_adapter(files: ModelFiles) -> bool:
    """Some trainers save the base's `config.json` with an adapter, so only whole weights make a folder a model."""
    if not (files.folder / ADAPTER_CONFIG).exists():
        return False
    try:
        return not ((files.folder / "config.json").exists() and files.weight_files)
    except CheckpointError:
        return True


def _base_of(adapter: LoraAdapter) -> ModelFiles:
    key = "base_model_name_or_path"
    cure = "give the base as the model, with this adapter beside it"
    name = adapter.config.get(key, str, "")
    if not name:
        adapter.config.refuse(key, f"is missing; {cure}")
    revision = None if Path(name).expanduser().is_dir() else adapter.config.get("revision", str, None)
    try:
        return ModelFiles(name, revision=revision)
    except CheckpointError as error:
        adapter.config.refuse(key, f"cannot be opened: {error}; {cure}")
