"""The Gated DeltaNet (GDN) layer, which is the linear attention of hybrid models."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dspine_plugins.attention import AttentionMetadata
from dspine_plugins.gdn import GDNSizes, gdn_chains, gdn_trees

from .deferred import Normed, Projected
from .linear import frozen
from .weight_loader import WeightLoader


class GDNMetadata(NamedTuple):
    """What one GDN layer needs for one forward pass.

    In prefill there is no `log`, and each request's state advances past its tokens at once. When draft trees are
    verified, the states stay as they are and each token's update goes to `log`, to be replayed if it is accepted.
    """

    state: Tensor  # The recurrent states of all requests.
    req_indices: Tensor
    parents: Tensor  # The index of each token's parent in its tree.
    nodes: int  # The most nodes that a tree has.
    log: Tensor | None


class GatedDeltaNet(nn.Module):
    """A mixer with a recurrent state in place of a KV cache. It owns the weights, and the caller owns the state."""

    def __init__(self, weights: WeightLoader, sizes: GDNSizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.eps = weights.config.eps
        # Quantised checkpoints often leave the two narrow projections unquantised.
        self.project = weights.linear_in_parts(("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a"))
        self.out = weights.linear("out_proj")
        self.conv = frozen(weights.tensor("conv1d.weight")[:, 0])
        self.norm = frozen(weights.tensor("norm.weight"))
        decay = -weights.tensor("A_log").exp()
        self.rates = frozen(torch.stack((decay, weights.tensor("dt_bias"))).float())

    def forward(
        self, x: Normed, rotation: Tensor, attn_metadata: AttentionMetadata, gdn_metadata: GDNMetadata
    ) -> Projected:
        state, req_indices, parents, nodes, log = gdn_metadata
        key_heads = self.sizes.key_heads
        key_dim = self.sizes.key_dim
        inputs = self.project(x), self.conv, self.rates, self.norm, state, attn_metadata.query_ranges, req_indices
        if log is None:
            output = gdn_chains(*inputs, key_heads=key_heads, key_dim=key_dim, eps=self.eps)
        else:
            dfs_ranges = attn_metadata.dfs_ranges
            output = gdn_trees(
                *inputs, parents, dfs_ranges, log, key_heads=key_heads, key_dim=key_dim, eps=self.eps, nodes=nodes
            )
        return self.out.defer(output)
