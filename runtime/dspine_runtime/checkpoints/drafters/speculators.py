"""Block drafters as vLLM's speculators library saves them, each presented in its family's own format."""

from dspine_runtime.checkpoints.files import Dtypes, ModelFiles, Source
from dspine_runtime.config.decoder import Shapes
from dspine_runtime.config.drafters.dspark import target_copies
from dspine_runtime.config.drafters.speculators import translate_speculators
from dspine_runtime.models.drafters.registry import read_block_config
from dspine_runtime.utils.json_config import Settings

from .injection import InjectionFiles


class SpeculatorsFiles(ModelFiles):
    """Translates the config. DFlash, DFlash2 and DSpark keep their authors' tensor names in this format."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.config = translate_speculators(self.config)

    def check(self, required: Shapes, optional: Shapes, dtypes: Dtypes | None = None) -> None:
        """Some releases also save the target's tensors that training reads. The target's own are used instead."""
        config = read_block_config(self.config)
        hidden = config.decoder.hidden
        teacher = {"verifier_lm_head.weight": (config.head_rows, hidden), "verifier_norm.weight": (hidden,)}
        super().check(required, {**optional, **target_copies(config), **teacher})


class SpeculatorsDSpineFiles(SpeculatorsFiles, InjectionFiles):
    """Translates the tensor names of DSpine's injections too."""

    saved_codebook = "transfer_embeddings"
    saved_gate_bias = "injection.gate_bias"


def open_speculators(source: Source, config: Settings) -> SpeculatorsFiles:
    is_dspine = config.get("speculators_model_type", str) == "dspine"
    return SpeculatorsDSpineFiles(source) if is_dspine else SpeculatorsFiles(source)
