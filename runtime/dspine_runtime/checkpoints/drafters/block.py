"""A block drafter's checkpoint."""

from dspine_runtime.checkpoints.files import ModelFiles
from dspine_runtime.checkpoints.target import TargetConfig
from dspine_runtime.config.drafters.block import DRAFT_TO_TARGET, TARGET_TO_DRAFT, BlockConfig
from dspine_runtime.models.drafters.registry import read_token_ids
from dspine_runtime.utils.errors import CheckpointError


class BlockCheckpoint:
    """A block drafter's files and config. Making one checks that the drafter's sizes fit the target."""

    def __init__(self, files: ModelFiles, config: BlockConfig, target: TargetConfig) -> None:
        self.files = files
        self.config = config
        if (files.folder / "mask_embedding.pt").exists():
            raise CheckpointError(f"{files.folder}: a drafter with its own mask_embedding.pt is not supported")
        target_layers = target.decoder.layers
        for key, expected, found in (
            ("hidden_size", config.decoder.hidden, target.decoder.hidden),
            ("vocab_size", config.decoder.vocabulary, target.decoder.vocabulary),
            ("num_target_layers", config.target_layers or target_layers, target_layers),
        ):
            if expected != found:
                files.config.refuse(key, f"is {expected}, not {found}: this drafter was made for another target")
        highest = max(config.target_layer_ids)
        if highest >= target_layers:
            problem = f"names layer {highest}, but the target's layers are 0 to {target_layers - 1}"
            files.config.refuse("target_layer_ids", problem)

    def check_keys(self) -> None:
        self.config.check_keys(self.files.config)

    def check_weights(self) -> None:
        files = self.files
        files.check(self.config.tensor_shapes(), self.config.optional_shapes())
        for name in self.config.version_tensors:
            if name in files and files.tensor(name) != 1:
                raise CheckpointError(f"{files.folder}: {name} is {files.tensor(name).item()}, but must be 1")
        for name in self.config.zero_tensors:
            if files.tensor(name).any():
                raise CheckpointError(f"{files.folder}: {name} must be zero")
        if self.config.reduced_vocabulary:
            self._check_token_ids()

    def _check_token_ids(self) -> None:
        """A reduced head's token ids are used as indices on the device, where nothing checks them."""
        files = self.files
        vocabulary = self.config.decoder.vocabulary
        token_ids = read_token_ids(files.tensor)
        is_in_range = token_ids.min() >= 0 and token_ids.max() < vocabulary
        if not is_in_range or (token_ids.diff() <= 0).any():
            problem = f"must give ascending token ids from 0 to {vocabulary - 1}, as offsets from each row's index"
            raise CheckpointError(f"{files.folder}: {DRAFT_TO_TARGET} {problem}")
        if TARGET_TO_DRAFT in files and not files.tensor(TARGET_TO_DRAFT).nonzero()[:, 0].equal(token_ids):
            raise CheckpointError(f"{files.folder}: {TARGET_TO_DRAFT} and {DRAFT_TO_TARGET} name different tokens")
