"""DSpine drafters as the SpecForge trainer saves them, presented in the official format."""

from dspine_runtime.checkpoints.files import Dtypes, ModelFiles, Source
from dspine_runtime.config.decoder import Shapes
from dspine_runtime.config.drafters.dspine import official_options
from dspine_runtime.utils.errors import CheckpointError

from .injection import InjectionFiles


def is_specforge(files: ModelFiles) -> bool:
    official = "selected_prefix_code_bridge" in files.config.section("dflash_config", {})
    return "dspine_config" in files.config and not official


class SpecForgeFiles(InjectionFiles):
    """Translates SpecForge's config and tensor names, so that the rest of the code sees only the official format."""

    saved_codebook = "transfer_codes"
    saved_gate_bias = "injection.bias"

    def __init__(self, source: Source, *, prefix: str = "") -> None:
        super().__init__(source, prefix=prefix)
        saved = self.config.section("dspine_config")
        layers = self.config.positive("num_hidden_layers")
        options = official_options(
            layers, saved.positive("transfer_rank"), saved.positive("message_size"), saved.positive("top_k")
        )
        options |= self.config.get("dflash_config", dict, {})
        self.config = self.config.with_values(self.config.values | {"dflash_config": options})

    def check(self, required: Shapes, optional: Shapes, dtypes: Dtypes | None = None) -> None:
        super().check({**required, "transfer_ready": ()}, {})
        if not self.tensor("transfer_ready"):
            raise CheckpointError(f"{self.folder}: transfer_ready is false, so this drafter was never trained")
