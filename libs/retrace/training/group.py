"""The processes that train together under torchrun. Without torchrun, a group of one."""

import datetime
import os

import torch
from torch import Tensor, distributed, nn

# The others wait here while the leader collects, which takes as long as it takes.
PATIENCE = datetime.timedelta(days=7)


class Group:
    def __init__(self, device: str) -> None:
        self.rank, self.size = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1"))
        if self.size > 1:
            if device == "cuda":
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            backend = "nccl" if device == "cuda" else "gloo"
            meeting = os.getenv("RETRACE_RENDEZVOUS")  # By default, where torchrun says.
            distributed.init_process_group(backend, meeting, rank=self.rank, world_size=self.size)
            self._waiting_room = distributed.new_group(backend="gloo", timeout=PATIENCE)

    @property
    def leads(self) -> bool:
        """The leader alone collects, validates and writes."""
        return self.rank == 0

    def synchronised(self, module: nn.Module) -> nn.Module:
        return nn.parallel.DistributedDataParallel(module) if self.size > 1 else module

    def wait(self) -> None:
        if self.size > 1:
            distributed.barrier(self._waiting_room)

    def means(self, values: list[Tensor]) -> list[float]:
        """Each over the processes. This waits for the device."""
        totals = torch.stack(values)
        if self.size > 1:
            distributed.all_reduce(totals)
        return [total / self.size for total in totals.tolist()]

    def close(self) -> None:
        if self.size > 1:
            distributed.destroy_process_group()
