"""Data parallelism. A run has one process, or all the processes that `torchrun` started."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dspine_runtime.utils.device import choose_device, make_current

# Each rank generates its part of the corpus at its own pace, so one may wait a long time for another.
_COLLECTIVE_TIMEOUT = timedelta(hours=12)


@dataclass(frozen=True)
class Ranks:
    """This process's place in the run, and the collective operations. All of them also work with a single process."""

    rank: int
    world_size: int
    device: torch.device

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which writes the run's files, validates and shows progress."""
        return self.rank == 0

    def all_reduce_mean(self, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor, in place, by its mean over the ranks."""
        if self.world_size == 1:
            return
        pending = [dist.all_reduce(tensor.div_(self.world_size), async_op=True) for tensor in tensors]
        for work in pending:
            work.wait()

    def mean(self, value: float) -> float:
        """Return the mean of `value` over the ranks, once every rank has made this call."""
        tensor = torch.tensor(value, dtype=torch.float64, device=self.device)
        self.all_reduce_mean([tensor])
        return float(tensor)

    def any(self, condition: bool) -> bool:
        """Return whether `condition` holds on any rank."""
        return self.mean(float(condition)) > 0

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor with rank 0's copy."""
        if self.world_size == 1:
            return
        for tensor in tensors:
            dist.broadcast(tensor.detach(), 0)

    def broadcast_json(self, value: Any) -> Any:
        """Return rank 0's `value`, which is sent as JSON so that no rank has to unpickle anything."""
        data = torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8, device=self.device)
        length = torch.tensor(len(data), device=self.device)
        self.broadcast([length])
        data.resize_(int(length))
        self.broadcast([data])
        return json.loads(bytes(data.tolist()))

    def barrier(self) -> None:
        self.mean(0)


@contextlib.contextmanager
def join_ranks(device_name: str) -> Iterator[Ranks]:
    """Choose this process's device and, under torchrun, join the process group."""
    device = choose_device(device_name)
    if not dist.is_torchelastic_launched():
        with make_current(device):
            yield Ranks(rank=0, world_size=1, device=device)
        return
    if ":" in device_name:
        raise ValueError(f"device cannot be {device_name} under torchrun, which gives each process its own GPU")
    if device.type == "cuda":
        device = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
    with make_current(device):
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_COLLECTIVE_TIMEOUT)
        yield Ranks(dist.get_rank(), dist.get_world_size(), device)
        # A Gloo thread that still held a collective's tensor while Python exited would abort the process.
        dist.barrier()
        dist.destroy_process_group()
