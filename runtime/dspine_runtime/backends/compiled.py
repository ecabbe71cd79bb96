"""The drafter's block graph under `torch.compile`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from dspine_runtime.models.drafters.block import REQUEST_INPUTS


class CompiledBlock(nn.Module):
    """A compiled `BlockGraph`. It has one variant for one request and one for more, whatever the cache's size.

    Once both variants have matched the reference, `freeze` keeps Dynamo from making another that nothing has checked.
    """

    def __init__(self, block: nn.Module, num_kv_caches: int) -> None:
        """The last `num_kv_caches` inputs are the layers' caches."""
        super().__init__()
        self.block = block
        self._num_kv_caches = num_kv_caches
        self._run: Callable[..., tuple[Tensor, ...]] = torch.compile(block.forward, dynamic=False)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        for tensor in (*inputs[:REQUEST_INPUTS], *inputs[-self._num_kv_caches :]):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        page_table = inputs[REQUEST_INPUTS - 1]
        torch._dynamo.maybe_mark_dynamic(page_table, 1)
        return self._run(*inputs)

    def freeze(self) -> None:
        """From now on, a call that suits no compiled variant, such as one with a short block, runs eagerly."""
        self._run = torch._dynamo.run(self.block.forward)
