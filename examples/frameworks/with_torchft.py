"""A group for torchft's Manager. This program plays the Manager, and drops the last rank.

pyc10d run -n 3 examples/frameworks/with_torchft.py
"""

import torch
import torch.distributed as dist
from torch.distributed import Store, rendezvous  # type: ignore[attr-defined]
from torchft.process_group import ProcessGroupWrapper

from pyc10d.torch_backend import group_from_store


class ProcessGroupPyc10d(ProcessGroupWrapper):
    def _create_pg(self, store: Store, rank: int, world_size: int) -> dist.ProcessGroup:
        return group_from_store(store, rank, world_size, self._timeout)

    def getBackendName(self) -> str:
        return "torchft-pyc10d"


store, rank, size = next(rendezvous("pyc10d://"))  # a TCPStore, under any launcher
group = ProcessGroupPyc10d()
for quorum, members in enumerate((size, size - 1)):
    if rank < members:
        group.configure(f"{store.host}:{store.port}/{quorum}", f"replica {rank}", rank, members)
        group.allreduce([count := torch.ones(1)], dist.ReduceOp.SUM).get_future().wait()
        print(f"result: quorum {quorum} has {count.item():g} ranks")
    if quorum == 0:  # the next `configure` aborts this group, so all must be done with it
        store.set(f"done/{rank}", "")
        store.wait([f"done/{each}" for each in range(size)])
