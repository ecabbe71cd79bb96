"""The target's hidden states for whole conversations, either recorded during data generation or computed again."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dspine_plugins.pack import PADDING_REQ_INDEX
from dspine_runtime.batch.kv_cache import KVCache
from dspine_runtime.batch.request_states import Batch, RequestStates
from dspine_runtime.config.decoder import DecoderConfig
from dspine_runtime.config.drafters.block import BlockConfig
from dspine_runtime.core.limits import Limits
from dspine_runtime.layers.attention_metadata import prefill_metadata
from dspine_runtime.models.causal_lm import CausalLM
from dspine_runtime.spec_decode.calibration import Calibration
from dspine_runtime.spec_decode.drafter import TargetHiddenStates, Tree
from dspine_runtime.utils.device import upload


def needed_layer_ids(drafter: BlockConfig, target: DecoderConfig) -> list[int]:
    """Return the target layers that the drafter reads, and then the last layer, which gives the teacher's logits."""
    layer_ids = [*drafter.target_layer_ids, target.layers - 1]
    return list(dict.fromkeys(layer_ids))


class HiddenStateRecorder:
    """A drafter that proposes nothing. It stores the target's hidden states where a real drafter stores its K and V."""

    depth = 0
    calibration: Calibration | None = None

    def __init__(self, target: CausalLM, layer_ids: Sequence[int], limits: Limits) -> None:
        self.target_layer_ids = layer_ids
        shape = (1, limits.pages + 1, limits.page_size, len(layer_ids), target.config.hidden)
        self.kv_caches = target.embedding.new_empty(shape, dtype=torch.bfloat16)

    def update_context(self, state: RequestStates, hidden: TargetHiddenStates) -> None:
        self.kv_caches.flatten(0, 2)[hidden.slot_mapping] = torch.stack(hidden.aux_hidden_states, 1).bfloat16()

    def propose(self, state: RequestStates, batch: Batch, useful_depth: int) -> Tree:
        return Tree.without_drafts(batch.anchors)

    def read(self, pages: Sequence[int], length: int) -> Tensor:
        """Return a request's [length, layers, hidden] states. The target never ran the last token, which gets zeros."""
        recorded = self.kv_caches[0, pages].flatten(0, 1)[: length - 1]
        return torch.cat((recorded, torch.zeros_like(recorded[:1])))


@torch.no_grad()
def compute_hidden_states(target: CausalLM, tokens: np.ndarray, layer_ids: Sequence[int]) -> Tensor:
    """Return [tokens, layers, hidden] states from a single prefill pass, which keeps no KV cache."""
    device = target.embedding.device
    attn_metadata = prefill_metadata(upload([[0]], device), [0], [len(tokens)])
    # This cache has only the null page and the padding request's recurrent state, which absorb all the writes.
    cache = KVCache(target.config, Limits(0, 1, 1, 0), target.embedding)
    cache.start(PADDING_REQ_INDEX, None)
    layer_caches = cache.by_layer(upload([PADDING_REQ_INDEX], device), upload([0], device), 1)[0]
    _, aux_hidden_states = target(upload(tokens, device), attn_metadata, layer_caches, layer_ids)
    return torch.stack(aux_hidden_states, 1)
