"""DFlash, which has no head of its own, and DFlash2, which adds convolutions and a candidate selector."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from dspine_plugins.top_k import top_k
from dspine_plugins.transition import predecessors
from dspine_runtime.config.drafters.block import BlockConfig
from dspine_runtime.config.drafters.dflash import SELECTOR, DFlash2Config
from dspine_runtime.layers.deferred import Normed, finished
from dspine_runtime.layers.linear import Linear, frozen
from dspine_runtime.layers.weight_loader import Reader, WeightLoader

from .block import Block, BlockGraph, Tables, score_tokens


class DFlashGraph(BlockGraph):
    """Applies the LM head to each position, so a candidate's logit does not depend on its parent."""

    def draft(self, block: Block, anchors: Tensor, tables: Tables) -> tuple[Tensor, ...]:
        hidden = self.run_layers(block)[0]
        return self.unconditioned(hidden, tables)

    def unconditioned(self, hidden: Tensor, tables: Tables) -> tuple[Tensor, Tensor]:
        """Return the candidates, and transition logits that are the same for every parent."""
        rows = top_k(tables.search.multiply(hidden), k=self.config.candidates)
        logits = score_tokens(hidden[:, :, None], rows, tables.head)
        return tables.tokens_of(rows), logits.expand(-1, -1, self.config.candidates, -1).contiguous()


class DFlash2Graph(DFlashGraph):
    """Wraps each sublayer in convolutions, and adds the selector's score for each pair of parent and child."""

    config: DFlash2Config

    def __init__(self, config: DFlash2Config, read: Reader) -> None:
        super().__init__(config, read)
        self.project = Linear(read(f"{SELECTOR}hidden_projection.weight"))

    def make_mixer(self, weights: WeightLoader, index: int) -> nn.Module:
        return _Convolved(super().make_mixer(weights, index), self.config, weights.under("attention_conv"))

    def make_mlp(self, weights: WeightLoader, index: int) -> nn.Module:
        return _Convolved(super().make_mlp(weights, index), self.config, weights.under("mlp_conv"))

    @staticmethod
    def read_tables(config: BlockConfig, read: Reader, head: Tensor) -> Sequence[Tensor]:
        return read(f"{SELECTOR}predecessor_codebook"), read(f"{SELECTOR}successor_codebook")

    def draft(self, block: Block, anchors: Tensor, tables: Tables) -> tuple[Tensor, ...]:
        config = self.config
        parent_table, child_table = tables.family
        hidden = self.run_layers(block._replace(embeddings=block.embeddings * config.input_scale))[0]
        candidates, logits = self.unconditioned(hidden, tables)
        logits = logits * config.output_scale
        if config.softcap:
            logits = (logits / config.softcap).tanh() * config.softcap
        parent_codes = F.embedding(predecessors(anchors, candidates), parent_table).float()
        messages = parent_codes * self.project(hidden)[:, :, None]
        return candidates, logits + score_tokens(messages, candidates, child_table)


class _Convolved(nn.Module):
    """Runs a sublayer between two causal convolutions over the block, whose weights depend on the input."""

    def __init__(self, sublayer: nn.Module, config: DFlash2Config, weights: WeightLoader) -> None:
        super().__init__()
        self.sublayer = sublayer
        self.kernel_size = config.kernel
        groups = config.decoder.hidden // config.group
        self.grouped_shape = -1, config.block, groups, config.group
        self.dynamic_shape = -1, config.block, 2 * config.kernel, groups, 1
        self.base = frozen(weights.tensor("base_kernel").flatten(0, 1).unflatten(1, (groups, config.group)))
        self.project = Linear(weights.tensor("kernel_projection.weight"))

    def forward(self, normed: Normed, *sublayer_arguments: Any) -> Tensor:
        x = finished(normed)
        kernels = self.base + self.project(x).view(self.dynamic_shape)
        x = self._convolve(x, kernels[:, :, : self.kernel_size])
        x = finished(self.sublayer(x, *sublayer_arguments))
        return self._convolve(x, kernels[:, :, self.kernel_size :])

    def _convolve(self, x: Tensor, kernel: Tensor) -> Tensor:
        grouped = x.view(self.grouped_shape)
        total = grouped * kernel[:, :, 0]
        for lag in range(1, self.kernel_size):
            total = total + F.pad(grouped[:, :-lag], (0, 0, 0, 0, lag, 0)) * kernel[:, :, lag]
        return total.view_as(x)
