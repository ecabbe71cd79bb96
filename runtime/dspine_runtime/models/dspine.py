"""The DSpine drafter as two pure graphs, `context` and `block`, and the vocabulary tables that `block` reads."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dspine_plugins.attention import Layout
from dspine_plugins.injection import gated_injection
from dspine_plugins.pointwise import add_norm, rms_norm
from dspine_plugins.rope import norm_rope
from dspine_plugins.transition import top_k, transition_cache

from ..checkpoints.dspine import BRIDGE, DSpineConfig
from ..checkpoints.files import Reader
from .layers import Layers
from .linear import Linear, Matrix, as_matrix, frozen, linear, pack


class Tables(NamedTuple):
    """Everything of vocabulary size. The engines take these as inputs, so the GPU holds them once."""

    head: Tensor  # A plain matrix, to score the candidates.
    senders: Tensor
    receivers: Tensor
    search: Matrix  # The head again, in any form that `linear` reads. It only finds the candidates.

    @classmethod
    def build(cls, config: DSpineConfig, read: Reader, head: Tensor, fast_head: Matrix) -> "Tables":
        """`fast_head` is the target's own form of `head`, which a drafter at full precision shares."""
        sending = torch.cat([read(f"{BRIDGE}{name}.weight") for name in ("predecessor_gate", "prev")])
        senders = F.linear(read(f"{BRIDGE}codebook") * config.code**0.5, sending)
        receivers = head @ (read("norm.weight")[:, None] * read(f"{BRIDGE}feature_write_weights")[-1])
        narrow = config.decoder.narrow
        return cls(head, senders, receivers, pack(as_matrix(head, narrow), narrow, head.dtype) if narrow else fast_head)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.head, self.senders, self.receivers, *self.search


class ContextGraph(nn.Module):
    """The target's taps for some tokens, to those tokens' keys and values in every draft layer.

    It is never narrowed: a few channels of the taps are so large that the weights which meet them would round to 0.
    """

    def __init__(self, config: DSpineConfig, read: Reader) -> None:
        super().__init__()
        self.config = config.decoder
        layers = [f"layers.{index}.self_attn" for index in range(config.decoder.layers)]
        self.fuse, self.norm = Linear([read("fc.weight")]), frozen(read("hidden_norm.weight"))
        self.kv = Linear([torch.cat([read(f"{layer}.{name}_proj.weight") for name in "kv" for layer in layers])])
        self.k_norm = frozen(torch.stack([read(f"{layer}.k_norm.weight") for layer in layers]))

    def forward(self, taps: Tensor, rotation: Tensor) -> Tensor:
        """[rows, taps * hidden] and [rows, 2, dim] to [rows, 2, layers, kv heads, dim]."""
        layers, kv_heads, dim, eps = self.config.layers, self.config.kv_heads, self.config.head_dim, self.config.eps
        kv = self.kv(rms_norm(self.fuse(taps), self.norm, eps=eps)).view(-1, 2 * layers * kv_heads, dim)
        kv = norm_rope(kv, rotation, self.k_norm[0], self.k_norm, q_heads=0, eps=eps)
        return kv.view(-1, 2, layers, kv_heads, dim)


class BlockGraph(nn.Module):
    """One block of rows for each request, to its candidates and their Transition Cache."""

    def __init__(self, config: DSpineConfig, read: Reader) -> None:
        super().__init__()
        self.config = config
        self.layers = Layers(config.decoder, read, "")
        reads = [*read(f"{BRIDGE}early_read_weights"), read(f"{BRIDGE}read_weight")]
        writes = read(f"{BRIDGE}feature_write_weights")
        self.reads = nn.ParameterDict({str(index): frozen(reads[index].clone()) for index in config.writes})
        self.writes = nn.ParameterDict({str(index): frozen(writes[index].clone()) for index in config.writes})
        self.mix = frozen(torch.cat([read(f"{BRIDGE}{name}.weight") for name in ("gate", "predecessor_gate", "prev")]))
        self.bias = frozen(read(f"{BRIDGE}gate.bias"))
        self.project = Linear([writes[-1].T.contiguous()])
        self.gram = frozen((writes[-1].T.float() @ writes[-1].float()).to(writes.dtype))

    def forward(
        self,
        embeddings: Tensor,
        rotation: Tensor,
        anchors: Tensor,
        lengths: Tensor,
        page_table: Tensor,
        head: Tensor,
        senders: Tensor,
        receivers: Tensor,
        *resident: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Returns candidates [requests, block - 1, k] and transition logits [requests, block - 1, k, k].

        embeddings  [requests, block, hidden]: the anchor's, then the mask token's
        rotation    [requests, block, 2, dim]
        anchors     [requests]: token ids
        lengths     [requests]: tokens in the context, which is also the anchor's position
        resident    `Tables.search`, and then a pool for each layer, addressed by `page_table` and only read
        """
        search, pools = resident[: -len(self.layers)], resident[-len(self.layers) :]
        anchor = F.embedding(anchors, senders)
        x, before, gate = self.first_pass(embeddings, rotation, anchor, self._layout(lengths, page_table), pools)
        candidates = top_k(linear(x[:, 1:].contiguous(), search, self.config.decoder.narrow), k=self.config.candidates)
        transitions = transition_cache(
            *(before, gate, self.project(before), anchors, candidates),
            *(head, senders, receivers, self.gram, self.bias, self.layers[-1].get_parameter("next_norm")),
            norm_eps=self.config.decoder.eps,
        )
        return candidates, transitions

    def first_pass(
        self, embeddings: Tensor, rotation: Tensor, anchor: Tensor, layout: Layout, pools: tuple[Tensor, ...]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The final normed stream, and the last injection's stream before its write and its gate term."""
        norm_eps, shape = self.config.decoder.eps, embeddings.shape
        x, stream = rms_norm(embeddings, self.layers.first_norm, eps=norm_eps), embeddings
        for index, (layer, pool) in enumerate(zip(self.layers, pools)):
            x, stream = layer(x.flatten(0, 1), stream.flatten(0, 1), rotation.flatten(0, 1), layout, pool)
            x, stream = x.view(shape), stream.view(shape)
            if index in self.config.writes:
                weights = self.reads[str(index)], self.mix, self.bias, self.writes[str(index)], layer.next_norm
                x, stream, before, gate = gated_injection(
                    x, stream, anchor, *weights, eps=self.config.eps, norm_eps=norm_eps
                )
            else:
                x, stream = add_norm(x, layer.next_norm, stream, eps=norm_eps)
        return x, before, gate

    def _layout(self, lengths: Tensor, page_table: Tensor) -> Layout:
        """Each request's rows are one causal chain."""
        block = self.config.block
        step = torch.arange(block, dtype=torch.int32, device=lengths.device)
        first = torch.arange(lengths.shape[0], dtype=torch.int32, device=lengths.device) * block
        positions = lengths[:, None] + step
        spans = torch.stack((positions, (lengths[:, None] + block).expand_as(positions)), -1)
        return Layout(
            page_table, lengths, torch.stack((first, first + block), 1), positions.flatten(), spans.flatten(0, 1)
        )
