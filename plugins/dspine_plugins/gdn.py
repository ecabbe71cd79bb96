"""Gated DeltaNet (GDN), the linear attention of hybrid models, between its input and output projections.

A rejected token cannot be removed from a recurrent state as it can from a KV cache. So a tree is verified from the
state at the start of the round, without changing it, and each token's update is logged. `replay_path` then applies the
updates of the accepted path.

projected     [tokens, ...] holds the convolution's input (queries, keys and values), the output gate, each value
              head's write strength (beta) and each value head's time step (dt).
conv          [channels, width] holds the convolution's weights. The last one multiplies the token itself.
rates         [2, value heads] (float32) holds -exp(A_log) and dt_bias.
norm          [value dim] is the weight of the output norm.
state         [max requests, ...] (float32) holds the recurrent state [value heads, value dim, key dim], and then the
              convolution's state, which is its last `width` - 1 inputs from the oldest on.
log           [tokens, ...] (float32) holds the convolution's input, the normalised keys, each value head's update, and
              each value head's log-decay at this token.
query_ranges  [requests, 2] is as in `AttentionMetadata`. A request with no tokens is not touched. Padding gives zeros.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .operator import Shape, operator

L2_NORM_EPS = 1e-6
_CHUNK = 64
"""The reference solves for this many tokens of a prompt at once. The cost of a chunk is quadratic in its size."""


class GDNSizes(NamedTuple):
    """The dimensions of a GDN layer, and the layouts of `state` and `log` that follow from them."""

    key_heads: int
    key_dim: int
    value_heads: int  # Neighbouring value heads share a key head.
    value_dim: int
    width: int  # The convolution covers this many tokens.

    @classmethod
    def of(cls, conv: Tensor, rates: Tensor, norm: Tensor, key_heads: int, key_dim: int) -> "GDNSizes":
        return cls(key_heads, key_dim, rates.shape[1], len(norm), conv.shape[1])

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.keys + self.values

    @property
    def state_parts(self) -> tuple[int, int]:
        return self.values * self.key_dim, (self.width - 1) * self.channels

    @property
    def log_parts(self) -> tuple[int, ...]:
        return self.channels, self.keys, self.values, self.value_heads

    def view_state(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Split `state` into views of the recurrent state and of the convolution's state."""
        recurrent_state, conv_state = state.split_with_sizes(self.state_parts, -1)
        recurrent_state = recurrent_state.unflatten(-1, (self.value_heads, -1, self.key_dim))
        return recurrent_state, conv_state.unflatten(-1, (-1, self.channels))

    def by_value_head(self, x: Tensor) -> Tensor:
        """Turn queries or keys [..., tokens, key heads * key dim] into [..., value heads, tokens, key dim]."""
        heads = x.unflatten(-1, (self.key_heads, -1)).transpose(-2, -3)
        return heads.repeat_interleave(self.value_heads // self.key_heads, -3)


def _shapes(projected: Shape, conv: Shape, rates: Shape, norm: Shape, *_: Shape, **__: object) -> list[Shape]:
    return [(projected[0], rates[1] * norm[0])]


@operator(shapes=_shapes, mutates=("state",))
def gdn_chains(
    projected: Tensor,
    conv: Tensor,
    rates: Tensor,
    norm: Tensor,
    state: Tensor,
    query_ranges: Tensor,
    req_indices: Tensor,
    *,
    key_heads: int,
    key_dim: int,
    eps: float,
) -> Tensor:
    """Run prefill or plain decoding: each request's tokens follow one another, and its state advances past them all."""
    sizes = GDNSizes.of(conv, rates, norm, key_heads, key_dim)
    out = projected.new_zeros(len(projected), sizes.values)
    for (query_start, query_end), req_index in zip(query_ranges.tolist(), req_indices.tolist()):
        for start in range(query_start, query_end, _CHUNK):
            chunk = slice(start, min(start + _CHUNK, query_end))
            nodes = torch.arange(chunk.stop - start, device=out.device)
            parents = (nodes - 1).clamp(min=0)
            causal = nodes[:, None] >= nodes
            out[chunk], log = _run_tree(
                sizes, projected[chunk], conv, rates, norm, state[req_index], parents, causal, eps
            )
            advance_state(sizes, state[req_index], log)
    return out


@operator(shapes=_shapes, mutates=("log",))
def gdn_trees(
    projected: Tensor,
    conv: Tensor,
    rates: Tensor,
    norm: Tensor,
    state: Tensor,
    query_ranges: Tensor,
    req_indices: Tensor,
    parents: Tensor,
    dfs_ranges: Tensor,
    log: Tensor,
    *,
    key_heads: int,
    key_dim: int,
    eps: float,
    nodes: int,
) -> Tensor:
    """Verify trees of at most `nodes` nodes, in which each token follows its ancestors. This only reads `state`.

    `parents` and `dfs_ranges` come from `pack_trees`. A token whose input is not finite gives NaN, and so do its
    descendants. No other token is affected.
    """
    sizes = GDNSizes.of(conv, rates, norm, key_heads, key_dim)
    out = projected.new_zeros(len(projected), sizes.values)
    for (query_start, query_end), req_index in zip(query_ranges.tolist(), req_indices.tolist()):
        if query_start >= query_end:
            continue
        tree = slice(query_start, query_end)
        enter, leave = dfs_ranges[tree].unbind(1)
        visible = (enter <= enter[:, None]) & (enter[:, None] < leave)
        inputs = projected[tree]
        not_finite = ~inputs.isfinite().all(1)
        tree_parents = parents[tree] - query_start
        output, log[tree] = _run_tree(
            sizes, inputs.nan_to_num(0, 0, 0), conv, rates, norm, state[req_index], tree_parents, visible, eps
        )
        out[tree] = output.masked_fill((visible & not_finite).any(1, keepdim=True), torch.nan)
    return out


def _run_tree(
    sizes: GDNSizes,
    projected: Tensor,
    conv: Tensor,
    rates: Tensor,
    norm: Tensor,
    state: Tensor,
    parents: Tensor,
    visible: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Return one request's output and log. `visible[i, j]` says whether token j is i or one of its ancestors.

    Each token's update to the state depends on its ancestors' updates, so the updates solve a triangular system.
    """
    recurrent_state, conv_state = sizes.view_state(state)
    heads = sizes.value_heads
    conv_inputs, gate, beta, dt = projected.float().split_with_sizes((sizes.channels, sizes.values, heads, heads), 1)
    convolved = _convolve(conv_inputs, conv, conv_state, parents)
    q, k, v = convolved.split_with_sizes((sizes.keys, sizes.keys, sizes.values), 1)
    q = sizes.by_value_head(_l2_norm(q, sizes.key_dim) * sizes.key_dim**-0.5)
    normed_k = _l2_norm(k, sizes.key_dim)
    k = sizes.by_value_head(normed_k)
    v = v.unflatten(1, (heads, -1)).transpose(0, 1)
    beta = beta.sigmoid().T[..., None]

    step_log_decay = rates[0] * F.softplus(dt + rates[1])
    log_decay = visible.float() @ step_log_decay
    head_log_decay = log_decay.T[..., None]
    state_decay = head_log_decay.exp()
    pair_decay = (head_log_decay - head_log_decay.mT).masked_fill(~visible, -torch.inf).exp()

    system = beta * pair_decay * (k @ k.mT)
    errors = beta * (v - state_decay * (k @ recurrent_state.mT))
    updates = torch.linalg.solve_triangular(system, errors, upper=False, unitriangular=True)
    attended = state_decay * (q @ recurrent_state.mT) + (pair_decay * (q @ k.mT)) @ updates

    out = F.rms_norm(attended.transpose(0, 1), norm.shape, norm.float(), eps).flatten(1) * F.silu(gate)
    log = torch.cat((conv_inputs, normed_k, updates.transpose(0, 1).flatten(1), step_log_decay), 1)
    return out.to(projected.dtype), log


def _convolve(inputs: Tensor, conv: Tensor, conv_state: Tensor, parents: Tensor) -> Tensor:
    """Convolve each token with its nearest ancestors. Before the root, the path goes on through `conv_state`."""
    history = torch.cat((conv_state, inputs))
    root = len(conv_state)
    previous = torch.cat((torch.arange(-1, root, device=parents.device), parents[1:] + root))
    index = torch.arange(root, len(history), device=parents.device)
    total = torch.zeros_like(inputs)
    for weight in reversed(conv.unbind(1)):
        total = total + history[index] * weight
        index = previous[index]
    return F.silu(total)


def _l2_norm(x: Tensor, dim: int) -> Tensor:
    heads = x.unflatten(1, (-1, dim))
    return (heads * (heads.square().sum(-1, keepdim=True) + L2_NORM_EPS).rsqrt()).flatten(1)


def advance_state(sizes: GDNSizes, state: Tensor, log: Tensor) -> None:
    """Apply one path's logged updates in place. `log` is [..., path, ...] with the leading axes of `state`."""
    recurrent_state, conv_state = sizes.view_state(state)
    conv_inputs, k, updates, step_log_decay = log.split_with_sizes(sizes.log_parts, -1)
    log_decay = step_log_decay.cumsum(-2)
    last_log_decay = log_decay[..., -1:, :]
    updates = updates.unflatten(-1, (sizes.value_heads, -1)) * (last_log_decay - log_decay).exp()[..., None]
    recurrent_state.mul_(last_log_decay.mT.exp()[..., None])
    recurrent_state.add_(updates.movedim(-3, -1) @ sizes.by_value_head(k))
    path_len = conv_inputs.shape[-2]
    conv_state.copy_(torch.cat((conv_state, conv_inputs), -2)[..., path_len:, :])
