"""The output gate of gated attention."""

from torch import Tensor

from .operator import like_first, operator


@operator(shapes=like_first)
def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """Return x * sigmoid(gate), for two tensors of one shape."""
    return x * gate.sigmoid()
