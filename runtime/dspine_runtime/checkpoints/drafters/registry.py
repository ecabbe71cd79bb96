"""Opening a drafter of any kind. The two registries in `models/` decide which family a checkpoint belongs to."""

from pathlib import Path

from dspine_runtime.checkpoints.files import ModelFiles, Source
from dspine_runtime.checkpoints.resized import fit_vocabulary
from dspine_runtime.checkpoints.target import TargetCheckpoint
from dspine_runtime.config.drafters.block import BlockConfig
from dspine_runtime.config.drafters.dspark import SpecForgeDSparkConfig
from dspine_runtime.models.drafters.registry import read_block_config
from dspine_runtime.utils.errors import CheckpointError, check_choice

from .block import BlockCheckpoint
from .lm import LMCheckpoint, LMDraftConfig
from .specforge import SpecForgeFiles, is_specforge
from .speculators import open_speculators

DraftCheckpoint = BlockCheckpoint | LMCheckpoint
DraftConfig = BlockConfig | LMDraftConfig

RUN_RECORD = "training/run.json"
"""`dspine train` writes this file in its output folder when a run starts."""


def _is_language_model(architecture: object) -> bool:
    """EAGLE's heads are named like language models, and are refused among the block drafters."""
    name = str(architecture)
    return name.endswith(("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")) and "eagle" not in name.lower()


def open_drafter(source: Source, target: TargetCheckpoint) -> DraftCheckpoint:
    folder = Path(source).expanduser()
    if (folder / RUN_RECORD).exists() and not (folder / "config.json").exists():
        raise CheckpointError(
            f"{source} is an unfinished training run, and has no drafter yet; "
            "run its dspine train command again to resume it, with a shorter --time to finish sooner"
        )
    files = ModelFiles(source, prefix="model.")
    if "speculators_model_type" in files.config:
        files = open_speculators(source, files.config)
    elif any(map(_is_language_model, files.config.get("architectures", list))):
        return LMCheckpoint(ModelFiles(source), target)
    elif is_specforge(files):
        files = SpecForgeFiles(source, prefix="model.")
    elif SpecForgeDSparkConfig.recognizes(files.config):
        files = ModelFiles(source, prefix="logit_head.")  # SpecForge's early checkpoints keep both heads under this.
    files = fit_vocabulary(files, target.config.decoder.vocabulary)
    return BlockCheckpoint(files, read_block_config(files.config), target.config)


def choose_precision(name: str, config: DraftConfig, *, exact: bool) -> str:
    """Resolve a `draft_precision`. `auto` means int8 where that is possible, unless `exact` results are wanted."""
    if check_choice("draft_precision", name, ("auto", "full", "int8")) == "auto":
        return "int8" if config.decoder.can_quantize and not exact else "full"
    return name
