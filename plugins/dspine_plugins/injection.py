"""DSpine's gated injection. After a layer, each position of the draft block gets a message from the one before it.

A position's residual is projected to a small code. From that code come the position's gate term as a child, and the
gate term and the value that it offers as a parent. The message is the parent's value, gated by both terms.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .norm import deferred_norm, squares_shape
from .operator import Shape, operator

TINY = torch.finfo(torch.float32).tiny


def root_mean_square(residual: Tensor) -> Tensor:
    """A message is scaled by this measure of the residual that it is added to."""
    return residual.float().square().mean(-1, keepdim=True).clamp(min=TINY).sqrt()


def gated_message(gate: Tensor, parent_terms: Tensor, bias: Tensor) -> Tensor:
    """Return the float32 message to a child whose gate term is `gate`, from its parent's gate term and value."""
    parent_gate, value = parent_terms.float().chunk(2, -1)
    return torch.sigmoid(gate.float() + parent_gate + bias.float()) * value


def project_messages(residual: Tensor, read: Tensor, mix: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return each position's gate term as a child, and its gate term and value (side by side) as a parent."""
    normed = (residual / (root_mean_square(residual) + eps)).to(residual.dtype)
    code = F.linear(normed, read).float()
    code = code * (len(read) ** 0.5 / (code.norm(dim=-1, keepdim=True) + eps))
    rank = len(mix) // 3
    gate, parent_terms = F.linear(code.to(residual.dtype), mix).split_with_sizes((rank, 2 * rank), -1)
    return gate, parent_terms


def inject(residual: Tensor, gate: Tensor, parent_terms: Tensor, bias: Tensor, write: Tensor) -> Tensor:
    """Add its parent's message to the residual of every position but the first."""
    messages = F.pad(gated_message(gate[:, 1:], parent_terms, bias), (0, 0, 1, 0))
    update = root_mean_square(residual) * F.linear(messages.to(residual.dtype), write)
    return (residual + update).to(residual.dtype)


def _shapes(
    x: Shape, residual: Shape, anchors: Shape, table: Shape, read: Shape, mix: Shape, bias: Shape, *_: Shape, eps: float
) -> list[Shape]:
    return [x, squares_shape(x), x, x, (x[0], x[1], bias[0])]


@operator(shapes=_shapes, dtypes=(None, torch.float32, None, None, None), plugin="GatedInjection")
def gated_injection(
    x: Tensor,
    residual: Tensor,
    anchors: Tensor,
    parent_table: Tensor,
    read: Tensor,
    mix: Tensor,
    bias: Tensor,
    write: Tensor,
    norm: Tensor,
    *,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Finish a layer: add the MLP's output `x` to the residual, inject the messages, and begin the next norm.

    x, residual   [requests, block, hidden]
    anchors       [requests] holds the token at position 0.
    parent_table  [vocabulary, 2 * rank] holds each token's gate term and value. Position 0 offers its token's.
    read          [code, hidden] projects the residual to the code.
    mix           [3 * rank, code] projects the code to the child's gate term, the parent's gate term and the value.
    write         [hidden, rank] projects a message back to the residual.

    Return the residual's `deferred_norm`, and the residual. For the Transition Cache, also return the residual before
    the injection, and each position's gate term as a child.
    """
    before = x + residual
    gate, parent_terms = project_messages(before, read, mix, eps)
    parent_terms = torch.cat((F.embedding(anchors[:, None], parent_table), parent_terms[:, 1:-1]), 1)
    after = inject(before, gate, parent_terms, bias, write)
    return *deferred_norm(after, norm), after, before, gate.contiguous()
