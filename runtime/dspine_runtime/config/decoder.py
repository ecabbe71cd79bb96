"""The description of a stack of decoder layers, which targets and drafters have in common."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from dspine_plugins.quantization import Quantization, input_multiple
from dspine_runtime.utils.json_config import Settings

from .gdn import GDNConfig
from .moe import MoEConfig
from .rope import Rope, read_rope
from .stored_format import StoredFormat

Shapes = Mapping[str, tuple[int, ...]]
"""The shapes of a checkpoint's tensors, by name."""

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class DecoderConfig:
    """The sizes and features of a decoder. The defaults describe Llama, and a family sets what differs."""

    vocabulary: int
    hidden: int
    intermediate: int  # The width of a dense MLP. If there is none, it is that of one token's experts together.
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    rope: Rope
    windows: tuple[int, ...]  # Each layer's sliding window, in tokens. 0 means full attention.
    biased: tuple[str, ...] = ()  # The projections that have a bias, out of q, k, v, o, gate, up and down.
    qk_norm: bool = False  # Each head's query and key go through an RMSNorm.
    gated_attention: bool = False  # The query projection also makes a gate for the attention's output.
    zero_centered_norms: bool = False  # Each RMSNorm scales by `1 + weight`.
    gdn: GDNConfig | None = None  # A hybrid model has Gated DeltaNet layers in place of some attention layers.
    moe: MoEConfig | None = None  # Some or all of the MLPs are mixtures of experts.
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    quantization: Quantization | None = None  # The projections run with weights of this type.
    stored: StoredFormat | None = None  # The checkpoint has projections that are already quantised, in this format.

    def quantized(self, kind: Quantization) -> "DecoderConfig":
        multiple = input_multiple(kind)
        if not self._inputs_are_multiples_of(multiple):
            raise ValueError(f"{kind} weights need projections whose input sizes are multiples of {multiple}")
        if self.stored and kind != self.quantization:
            raise ValueError(f"quantization {kind} cannot be applied to a checkpoint stored in {self.stored.kind}")
        return replace(self, quantization=kind)

    @property
    def can_quantize(self) -> bool:
        """Whether the projections can have 8-bit weights."""
        return self._inputs_are_multiples_of(input_multiple("int8"))

    def _inputs_are_multiples_of(self, multiple: int) -> bool:
        input_sizes = [self.hidden, self.intermediate, self.heads * self.head_dim]
        if self.gdn:
            input_sizes.append(self.gdn.sizes.values)
        if self.moe:
            input_sizes.append(self.moe.intermediate)
        return all(size % multiple == 0 for size in input_sizes)

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def recurrent_layers(self) -> tuple[int, ...]:
        return self.gdn.layers if self.gdn else ()

    @property
    def cached_layers(self) -> int:
        """The number of layers that have a KV cache."""
        return self.layers - len(self.recurrent_layers)

    @property
    def kv_slot_shape(self) -> tuple[int, int, int]:
        """The shape of the key and the value that one layer caches for one token."""
        return 2, self.kv_heads, self.head_dim

    def tensor_shapes(self, prefix: str) -> dict[str, tuple[int, ...]]:
        """Every tensor that an unquantised checkpoint must hold for the layers and the final norm."""
        shapes = {}
        for index in range(self.layers):
            for name, shape in self.layer_shapes(index).items():
                shapes[f"{prefix}layers.{index}.{name}"] = shape
        shapes[f"{prefix}norm.weight"] = (self.hidden,)
        return shapes

    def layer_shapes(self, index: int) -> dict[str, tuple[int, ...]]:
        """The tensors of one layer. A family whose layers hold other tensors overrides this in a subclass."""
        shapes: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (self.hidden,),
            "post_attention_layernorm.weight": (self.hidden,),
        }
        if self.moe and index in self.moe.layers:
            mlp = self._expert_shapes(self.moe)
        else:
            mlp = self._mlp_shapes("mlp", self.intermediate)
        if self.gdn and index in self.gdn.layers:
            return shapes | mlp | self.gdn.tensor_shapes(self.hidden)

        q_size = self.heads * self.head_dim
        kv_size = self.kv_heads * self.head_dim
        shapes |= self._projection_shapes("self_attn", "q", 2 * q_size if self.gated_attention else q_size, self.hidden)
        shapes |= self._projection_shapes("self_attn", "k", kv_size, self.hidden)
        shapes |= self._projection_shapes("self_attn", "v", kv_size, self.hidden)
        shapes |= self._projection_shapes("self_attn", "o", self.hidden, q_size)
        shapes |= mlp
        if self.qk_norm:
            shapes["self_attn.q_norm.weight"] = (self.head_dim,)
            shapes["self_attn.k_norm.weight"] = (self.head_dim,)
        return shapes

    def _mlp_shapes(self, module: str, width: int) -> dict[str, tuple[int, ...]]:
        return (
            self._projection_shapes(module, "gate", width, self.hidden)
            | self._projection_shapes(module, "up", width, self.hidden)
            | self._projection_shapes(module, "down", self.hidden, width)
        )

    def _expert_shapes(self, moe: MoEConfig) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {f"{moe.router}.weight": (moe.experts, self.hidden)}
        if moe.stacked:
            shapes[moe.stacked_gate_up] = moe.experts, 2 * moe.intermediate, self.hidden
            shapes[moe.stacked_down] = moe.experts, self.hidden, moe.intermediate
        else:
            for index in range(moe.experts):
                shapes |= self._mlp_shapes(f"mlp.experts.{index}", moe.intermediate)
        if moe.shared_intermediate:
            shapes |= self._mlp_shapes("mlp.shared_expert", moe.shared_intermediate)
            shapes["mlp.shared_expert_gate.weight"] = 1, self.hidden
        return shapes

    def _projection_shapes(self, module: str, name: str, outputs: int, inputs: int) -> dict[str, tuple[int, ...]]:
        path = f"{module}.{name}_proj"
        shapes: dict[str, tuple[int, ...]] = {f"{path}.weight": (outputs, inputs)}
        if name in self.biased:
            shapes[f"{path}.bias"] = (outputs,)
        return shapes


def read_decoder(
    config: Settings,
    *,
    windows: tuple[int, ...] | None = None,
    partial_rope: bool = False,
    moe: MoEConfig | None = None,
) -> DecoderConfig:
    """Read the keys that all families share, from a config that has been through `with_defaults`.

    Without `windows`, the sliding windows come from `layer_types`. `partial_rope` allows a `partial_rotary_factor`.
    """
    config.forbid("rope_interleaved", "dual_chunk_attention_config")
    config.require("hidden_act", "silu")
    hidden = config.positive("hidden_size")
    if moe and len(moe.layers) == config.positive("num_hidden_layers"):
        intermediate = moe.active_intermediate
    else:
        intermediate = config.positive("intermediate_size")
    heads = config.positive("num_attention_heads")
    kv_heads = config.positive("num_key_value_heads")
    head_dim = config.positive("head_dim", int, hidden // heads)
    if heads % kv_heads:
        config.refuse("num_key_value_heads", f"({kv_heads}) must divide num_attention_heads ({heads})")
    if head_dim % 2:
        config.refuse("head_dim", f"must be even, not {head_dim}")
    biased = []
    if config.get("attention_bias", bool, False):
        biased += ["q", "k", "v", "o"]
    if config.get("mlp_bias", bool, False):
        biased += ["gate", "up", "down"]
    return DecoderConfig(
        vocabulary=config.positive("vocab_size"),
        hidden=hidden,
        intermediate=intermediate,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        eps=config.positive("rms_norm_eps", float),
        rope=read_rope(config, head_dim, partial=partial_rope),
        windows=windows or _read_windows(config),
        biased=tuple(biased),
        moe=moe,
    )


def _read_windows(config: Settings) -> tuple[int, ...]:
    layers = config.positive("num_hidden_layers")
    if "layer_types" not in config:
        config.forbid("use_sliding_window")
        return (0,) * layers
    kinds = config.get("layer_types", list)
    if len(kinds) != layers or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        config.refuse("layer_types", f"must list full_attention or sliding_attention for each of {layers} layers")
    if "sliding_attention" in kinds and not config.get("use_sliding_window", bool, True):
        config.refuse("layer_types", "has sliding layers, but use_sliding_window is false")
    return tuple(config.positive("sliding_window") if kind == "sliding_attention" else 0 for kind in kinds)
