"""Collective communication for CPUs, with the API of torch.distributed."""

from pyc10d._version import __version__
from pyc10d.errors import (
    AuthenticationError,
    DistBackendError,
    DistError,
    DistNetworkError,
    DistStoreError,
    DistTimeoutError,
    MismatchError,
    PeerLostError,
)
from pyc10d.group.functions import (
    all_reduce,
    barrier,
    broadcast,
    get_rank,
    get_world_size,
    is_available,
    is_initialized,
)
from pyc10d.group.process_group import ProcessGroup
from pyc10d.group.world import destroy_process_group, init_process_group
from pyc10d.reduce_op import ReduceOp

__all__ = [
    "AuthenticationError",
    "DistBackendError",
    "DistError",
    "DistNetworkError",
    "DistStoreError",
    "DistTimeoutError",
    "MismatchError",
    "PeerLostError",
    "ProcessGroup",
    "ReduceOp",
    "__version__",
    "all_reduce",
    "barrier",
    "broadcast",
    "destroy_process_group",
    "get_rank",
    "get_world_size",
    "init_process_group",
    "is_available",
    "is_initialized",
]
