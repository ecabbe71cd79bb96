"""The feed-forward half of a decoder layer."""

from torch import nn

from dspine_plugins.gemm_swiglu import linear_swiglu
from dspine_plugins.swiglu import swiglu

from .deferred import Normed, Projected
from .weight_loader import WeightLoader


class GatedMLP(nn.Module):
    """The SwiGLU MLP of Llama and Qwen. Its gate and up projections are fused into one GEMM."""

    def __init__(self, weights: WeightLoader) -> None:
        super().__init__()
        self.gate_up = weights.linear("gate_proj", "up_proj")
        self.down = weights.linear("down_proj")

    def forward(self, x: Normed) -> Projected:
        gate_up = self.gate_up
        return self.down.defer(gate_up.run_fused(linear_swiglu, x) if gate_up.fused else swiglu(gate_up(x)))
