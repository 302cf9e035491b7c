"""The "pyc10d" backend of torch.distributed. Torch loads it as it makes a group."""

from typing import TYPE_CHECKING

from pyc10d._timeouts import Timeout

if TYPE_CHECKING:
    from torch._C._distributed_c10d import ProcessGroup, Store

__all__ = ["group_from_store"]


def group_from_store(
    store: "Store", rank: int, world_size: int, timeout: Timeout | None = None
) -> "ProcessGroup":
    """A group of torch's, on pyc10d, whose ranks all call this. It needs no `init_process_group`.

    Use its methods, such as `allreduce`, and end it with its `shutdown()`.

    Args:
        store: One of torch's stores, in which the ranks meet.
        rank: This process's rank.
        world_size: The number of ranks.
        timeout: How long start-up, and any call, may wait without progress. 30 minutes by default.
    """
    from pyc10d.torch_backend import creation

    return creation.group_from_store(store, rank, world_size, timeout)
