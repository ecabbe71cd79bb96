"""A published target and drafter at full size, with random weights, for timing without a download.

A random target would reject all of a random drafter's tokens, so this module also forces acceptance.
"""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dspine_runtime.batch.request_states import Batch, RequestStates
from dspine_runtime.checkpoints.drafters.block import BlockCheckpoint
from dspine_runtime.checkpoints.drafters.registry import DraftConfig
from dspine_runtime.checkpoints.files import ModelFiles
from dspine_runtime.checkpoints.pair import Checkpoints
from dspine_runtime.checkpoints.target import TargetCheckpoint
from dspine_runtime.config.decoder import Shapes
from dspine_runtime.layers.weight_loader import Reader
from dspine_runtime.models.causal_lm import CausalLM
from dspine_runtime.models.drafters.registry import read_block_config
from dspine_runtime.sampling_params import SamplingParams
from dspine_runtime.spec_decode.drafter import Tree
from dspine_runtime.spec_decode.tree_builder import Drafting, TreeBuilder
from dspine_runtime.text.detokenizer import OutputFormat
from dspine_runtime.text.tokenizer import Tokenizer
from dspine_runtime.utils.json_config import Settings
from dspine_trt.tools.published_shapes import SHAPES, Config

_ACCEPTED_DRAFTS = 8  # Each round accepts this many draft tokens, if its tree is deep enough.
_FORCED_LOGIT = 100.0


class RandomFiles(ModelFiles):
    """A checkpoint with no files. It creates each tensor on the reader's device, with the same values every time."""

    def __init__(self, name: str, config: Config) -> None:
        self.name = name
        self.folder = Path(__file__).parent
        self.config = Settings({"dtype": "bfloat16", **config}, f"{name}: ")
        self.shapes: Shapes = {}

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def check(self, required: Shapes, optional: Shapes, fp8: Collection[str] = ()) -> None:
        """Take the required tensors as this checkpoint's contents. Nothing can be read before this is called."""
        self.shapes = required

    def tensor(self, name: str) -> Tensor:
        return self.reader(torch.device("cpu"), torch.bfloat16)(name)

    def reader(self, device: torch.device, dtype: torch.dtype, *, for_packing: bool = False) -> Reader:
        def read(name: str) -> Tensor:
            shape = self.shapes[name]
            if len(shape) == 0:  # A DSpine checkpoint's scalars are format versions.
                return torch.ones(shape, device=device, dtype=torch.int64)
            if len(shape) == 1:
                return torch.ones(shape, device=device, dtype=dtype)
            if name.endswith("bridge.out.weight"):  # DSpine's format requires this unused matrix to be zero.
                return torch.zeros(shape, device=device, dtype=dtype)
            generator = torch.Generator(device).manual_seed(list(self.shapes).index(name))
            stored = torch.empty(shape, device=device, dtype=torch.bfloat16)  # Published weights have 16 bits too.
            return stored.normal_(0, 0.02, generator=generator).to(dtype)

        return read


class NoText(Tokenizer):
    """The tokenizer of a random checkpoint, which decodes all tokens to an empty string."""

    def __init__(self) -> None:
        pass

    def decode(self, tokens: Sequence[int]) -> str:
        return ""

    def output_format(self, prompt: Sequence[int], params: SamplingParams) -> OutputFormat:
        return OutputFormat()


def random_pair(name: str, configs: tuple[Config, Config] | None = None) -> Checkpoints:
    """Return a random target and drafter with these `configs`, or else with the configs of `SHAPES[name]`."""
    target_config, draft_config = configs or SHAPES[name]
    target = TargetCheckpoint(RandomFiles(name, target_config))
    draft_files = RandomFiles(name, draft_config)
    return Checkpoints(target, BlockCheckpoint(draft_files, read_block_config(draft_files.config), target.config))


def force_choices(target: CausalLM) -> None:
    """Make the target choose token t + 1 after token t. This adds a few small kernels to each round."""
    latest_inputs: dict[str, Any] = {}

    def save_inputs(module: Any, inputs: Any) -> None:
        latest_inputs.update(tokens=inputs[0], attn_metadata=inputs[1])

    def force_logits(module: Any, inputs: Any, logits: Tensor) -> None:
        tokens = latest_inputs.pop("tokens")
        attn_metadata = latest_inputs.pop("attn_metadata")
        if len(logits) != len(tokens):  # In prefill, only each request's last token has logits.
            tokens = tokens[attn_metadata.query_ranges[:, 1] - 1]
        next_tokens = (tokens[:, None].long() + 1) % logits.shape[1]
        logits.scatter_(1, next_tokens, _FORCED_LOGIT)

    target.register_forward_pre_hook(save_inputs)
    target.head.register_forward_hook(force_logits)


class ForcedTreeBuilder(TreeBuilder):
    """Builds each tree as usual, and then replaces its tokens with a path that `force_choices` will accept.

    In a large enough tree, accepted nodes alternate with rejected ones, so that the commit stage has K and V to move.
    """

    def __init__(self, config: DraftConfig, drafting: Drafting, device: torch.device) -> None:
        super().__init__(config, drafting, device)
        self._vocab_size = config.decoder.vocabulary
        node = torch.arange(drafting.max_draft_tokens + 1, dtype=torch.int32, device=device)
        stride = 2 if len(node) > 2 * _ACCEPTED_DRAFTS else 1
        depth = node // stride
        is_on_path = (node % stride == 0) & (depth <= min(_ACCEPTED_DRAFTS, self.depth))
        # A node off the path is a wrong child of the anchor. Each has its own token, so that it wakes other experts.
        self._token_offsets = depth.where(is_on_path, node + _ACCEPTED_DRAFTS)
        self._parents = (node - stride).clamp(min=0).where(is_on_path, 0)

    def build(self, state: RequestStates, batch: Batch, *args: Any, **kwargs: Any) -> Tree:
        tokens = (batch.anchors[:, None] + self._token_offsets) % self._vocab_size
        tree = super().build(state, batch, *args, **kwargs)
        return tree._replace(tokens=tokens, parents=self._parents.expand_as(tokens))
