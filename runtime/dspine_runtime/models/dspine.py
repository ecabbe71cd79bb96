"""The DSpine drafter as two pure graphs, `context` and `block`, and the vocabulary tables that `block` reads."""

from collections.abc import Callable, Sequence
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
from .layers import Attention, Layers
from .linear import Linear, Matrix, as_matrix, frozen, linear, pack


def as_senders(codes: Tensor, mix: Tensor) -> Tensor:
    """What tokens with these rows of the codebook send."""
    return F.linear(codes * codes.shape[-1] ** 0.5, mix[len(mix) // 3 :])


def _read_mix(read: Reader) -> Tensor:
    return torch.cat([read(f"{BRIDGE}{name}.weight") for name in ("gate", "predecessor_gate", "prev")])


class Tables(NamedTuple):
    """Everything of vocabulary size. The engines take these as inputs, so the GPU holds them once."""

    head: Tensor  # A plain matrix, to score the candidates.
    senders: Tensor
    receivers: Tensor
    search: Matrix  # The head again, in any form that `linear` reads. It only finds the candidates.

    @classmethod
    def build(cls, config: DSpineConfig, read: Reader, head: Tensor, fast_head: Matrix) -> "Tables":
        """`fast_head` is the target's own form of `head`, which a drafter at full precision shares."""
        senders = as_senders(read(f"{BRIDGE}codebook"), _read_mix(read))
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


class _Port(nn.Module):
    """How one layer's stream is read from and written to."""

    def __init__(self, read: Tensor, write: Tensor) -> None:
        super().__init__()
        self.read, self.write = frozen(read.clone()), frozen(write.clone())


class BlockGraph(nn.Module):
    """One block of rows for each request, to its candidates and their Transition Cache."""

    def __init__(self, config: DSpineConfig, read: Reader) -> None:
        super().__init__()
        self.config = config
        self.layers = Layers(config.decoder, read, "")
        reads = torch.cat((read(f"{BRIDGE}early_read_weights"), read(f"{BRIDGE}read_weight")[None]))
        writes = read(f"{BRIDGE}feature_write_weights")
        self.ports = nn.ModuleDict({str(index): _Port(reads[index], writes[index]) for index in sorted(config.writes)})
        self.mix = frozen(_read_mix(read))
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
        self,
        embeddings: Tensor,
        rotation: Tensor,
        anchor: Tensor,
        layout: Attention,
        pools: Sequence[Tensor],
        inject: Callable[..., tuple[Tensor, Tensor, Tensor, Tensor]] = gated_injection,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The final normed stream, and the last injection's stream before its write and its gate term."""
        norm_eps, shape = self.config.decoder.eps, embeddings.shape
        x, stream = rms_norm(embeddings, self.layers.first_norm, eps=norm_eps), embeddings
        for index, (layer, pool) in enumerate(zip(self.layers, pools)):
            x, stream = layer(x.flatten(0, 1), stream.flatten(0, 1), rotation.flatten(0, 1), layout, pool)
            x, stream = x.view(shape), stream.view(shape)
            if index in self.config.writes:
                port = self.ports[str(index)]
                weights = port.read, self.mix, self.bias, port.write, layer.next_norm
                x, stream, before, gate = inject(x, stream, anchor, *weights, eps=self.config.eps, norm_eps=norm_eps)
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
