"""The description of a model's mixtures of experts."""

from dataclasses import dataclass

from dspine_runtime.utils.json_config import Settings


@dataclass(frozen=True)
class MoEConfig:
    """The sizes of the experts, and the names of their tensors within a layer. The defaults are Qwen's."""

    layers: tuple[int, ...]  # The other layers have a dense MLP.
    experts: int
    top_k: int
    intermediate: int  # The width of one expert.
    renormalize: bool = True  # The weights of the chosen experts sum to 1.
    shared_intermediate: int = 0  # The width of an expert that every token takes, behind a sigmoid gate.
    stacked: bool = True  # A checkpoint usually has one tensor for all the experts, and not tensors for each.
    router: str = "mlp.gate"
    stacked_gate_up: str = "mlp.experts.gate_up_proj"
    stacked_down: str = "mlp.experts.down_proj"

    @property
    def shared_experts(self) -> int:
        """The shared expert runs as this many of the usual width, since its features are independent."""
        return -(-self.shared_intermediate // self.intermediate)

    @property
    def active_intermediate(self) -> int:
        """The width of the dense MLP that would do as much work for one token."""
        return self.top_k * self.intermediate + self.shared_intermediate


def read_moe(config: Settings, *, width_key: str = "moe_intermediate_size") -> MoEConfig:
    """Read the keys that all families share. Every layer is taken to have experts."""
    config.forbid("mlp_bias")
    # Transformers writes the second name for some families whose published configs have the first.
    experts_key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    experts = config.positive(experts_key)
    top_k = config.positive("num_experts_per_tok")
    if top_k > experts:
        config.refuse("num_experts_per_tok", f"({top_k}) must be at most {experts_key} ({experts})")
    layers = tuple(range(config.positive("num_hidden_layers")))
    return MoEConfig(layers, experts, top_k, config.positive(width_key))


MOE_KEYS = ("num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size", "output_router_logits")
