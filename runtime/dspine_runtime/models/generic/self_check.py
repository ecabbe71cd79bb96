"""Comparing a model, once our layers are in it, with its own eager forward pass. This catches unknown families."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dspine_plugins.operator import references_only
from dspine_runtime.layers.attention_metadata import prefill_metadata, tree_metadata

from .tracing import UnsupportedModel

if TYPE_CHECKING:
    from .causal_lm import GenericCausalLM

_CONTEXT = 4
_PATH = 6
_PAGE_SIZE = 16  # One page holds the context and the tree.
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.2}
_RAMP = torch.tensor([1e-3, -0.5, 3.0, 20.0, -70.0, 1e6])


class EagerRun:
    """What the unchanged model computes for a few tokens, and what it does to the output of its head."""

    def __init__(self, model: Any) -> None:
        vocabulary = len(model.get_input_embeddings().weight)
        generator = torch.Generator().manual_seed(0)
        self._tokens = torch.randint(vocabulary, (_CONTEXT + _PATH,), generator=generator, dtype=torch.int32)

        def swap_logits(module: object, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
            self._hidden = inputs[0][0, _CONTEXT:]
            return _RAMP[None, None].clone()

        with model.get_output_embeddings().register_forward_hook(swap_logits):
            ramp = model(self._tokens[None].long(), use_cache=False).logits.flatten()
        self.logit_scale = float(ramp[0] / _RAMP[0])
        scaled = _RAMP * self.logit_scale
        self.soft_cap = float(ramp[-1]) if ramp[-1] < scaled[-1] / 2 else 0.0
        expected = self.soft_cap * (scaled / self.soft_cap).tanh() if self.soft_cap else scaled
        if ramp.shape != expected.shape or not torch.allclose(ramp, expected, rtol=1e-4):
            raise UnsupportedModel("changes its logits by more than a scale and a soft cap")
        self.logit_scale = float(f"{self.logit_scale:.6g}")  # The division has rounded it.

    def compare(self, model: "GenericCausalLM") -> None:
        """Prefill the first tokens, and verify the others in a tree, where they alternate with other nodes."""
        config = model.config
        page_table = _ints([[1]])
        kv_caches = model.embedding.new_zeros(config.layers, 2, _PAGE_SIZE, *config.kv_slot_shape).unbind()
        nodes = range(2 * _PATH - 1)
        tokens = _ints([[0 if node % 2 else int(self._tokens[_CONTEXT + node // 2]) for node in nodes]])
        parents = _ints([[0 if node % 2 else max(node - 2, 0) for node in nodes]])
        with references_only():
            prefill = prefill_metadata(page_table, [0], [_CONTEXT], page_size=_PAGE_SIZE)
            model(self._tokens[:_CONTEXT], prefill, kv_caches, ())
            request = _ints([len(nodes)]), _ints([_CONTEXT]), _ints([1]), page_table
            tree = tree_metadata(tokens, parents, *request, num_tokens=len(nodes), page_size=_PAGE_SIZE)
            hidden, _ = model(tree.tokens, tree.attn_metadata, kv_caches, ())
        expected = self._hidden.float() * self.logit_scale
        errors = (hidden[::2].float() - expected).norm(dim=1) / expected.norm(dim=1)
        error = errors.median()  # Rounding may send a token to another expert, which changes that token a lot.
        if not error <= _TOLERANCES[model.embedding.dtype]:
            raise UnsupportedModel(f"differs from its own eager forward pass by {error:.1%} with our paged attention")


def _ints(values: list[Any]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)
