"""A mixture of experts: routing, the grouped GEMMs of the chosen experts, and the weighted sum of their outputs."""

import torch
from torch import Tensor

from .gemm import DEFAULT_TILING, linear
from .operator import like_first, operator
from .panel_gemm import panel_linear
from .swiglu import swiglu


@operator(shapes=like_first)
def mixture_of_experts(
    x: Tensor,
    router_logits: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
    squares: Tensor | None = None,
    *,
    top_k: int,
    shared: int,
    renormalize: bool,
    eps: float,
    fp8: bool,
) -> Tensor:
    """Send each token of `x` [tokens, hidden] through its experts, which are SwiGLU MLPs. No other expert is read.

    The weights and the scales have one entry for each expert, in the format of `linear` or of `panel_linear`. The last
    `shared` experts take every token. `route` describes the routing, and `gemm.py` the other inputs.
    """
    expert_ids, weights = route(router_logits, top_k, shared, renormalize)
    outputs = x.new_empty(*expert_ids.shape, x.shape[1])
    for expert in expert_ids.unique().tolist():
        tokens, ranks = (expert_ids == expert).nonzero(as_tuple=True)
        hidden = _multiply(x[tokens], gate_up, gate_up_scales, expert, fp8)
        if squares is not None:
            hidden *= (squares[tokens].sum(1, keepdim=True) / x.shape[1] + eps).rsqrt()
        outputs[tokens, ranks] = _multiply(swiglu.reference(hidden), down, down_scales, expert, fp8)
    return (outputs * weights[..., None]).sum(1).to(x.dtype)


def route(router_logits: Tensor, top_k: int, shared: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Return each token's experts and their float32 weights, as [tokens, top_k + shared].

    The `top_k` largest logits win, with ties going to the first. Their softmax is over the winners with `renormalize`,
    and otherwise over all. With shared experts there is one more logit, whose sigmoid is the weight of each of them.
    """
    num_routed = router_logits.shape[1] - bool(shared)
    logits = router_logits[:, :num_routed].float()
    ranking = logits.masked_fill(logits.isnan(), -torch.inf).argsort(dim=1, descending=True, stable=True)
    expert_ids = ranking[:, :top_k]
    weights = logits.gather(1, expert_ids).softmax(1) if renormalize else logits.softmax(1).gather(1, expert_ids)
    shared_ids = torch.arange(num_routed, num_routed + shared, device=logits.device).expand(len(logits), -1)
    shared_weights = router_logits[:, -1:].float().sigmoid().expand(-1, shared)
    return torch.cat((expert_ids, shared_ids), 1), torch.cat((weights, shared_weights), 1)


def are_panels(weights: Tensor) -> bool:
    """Whether the experts' weights are in the format of `panel_linear`."""
    return weights.dim() == 5


def _multiply(x: Tensor, weights: Tensor, scales: Tensor | None, expert: int, fp8: bool) -> Tensor:
    if scales is None:
        return x @ weights[expert].to(x.dtype).T
    if are_panels(weights):
        return panel_linear.reference(x, weights[expert], scales[expert])
    return linear.reference(x, weights[expert], scales[expert], eps=0.0, fp8=fp8, tiling=DEFAULT_TILING)
