"""torch's options objects, which `ProcessGroup`'s methods take under torch's spellings."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from pyc10d._timeouts import Timeout
from pyc10d.reduce_op import ReduceOp

UNSET_TIMEOUT = timedelta(milliseconds=-1)  # torch's value


@dataclass(slots=True, kw_only=True)
class _Options:
    timeout: Timeout | None = UNSET_TIMEOUT
    asyncOp: bool = True


@dataclass(slots=True, kw_only=True)
class AllreduceOptions(_Options):
    """For `ProcessGroup.allreduce`: `reduceOp`, `timeout` and `asyncOp`."""

    reduceOp: ReduceOp = ReduceOp.SUM


@dataclass(slots=True, kw_only=True)
class AllreduceCoalescedOptions(_Options):
    """For `ProcessGroup.allreduce_coalesced`: `reduceOp`, `timeout` and `asyncOp`."""

    reduceOp: ReduceOp = ReduceOp.SUM


@dataclass(slots=True, kw_only=True)
class ReduceOptions(_Options):
    """For `ProcessGroup.reduce`: `reduceOp`, `rootRank`, `timeout` and `asyncOp`."""

    reduceOp: ReduceOp = ReduceOp.SUM
    rootRank: int = 0
    rootTensor: int = 0


@dataclass(slots=True, kw_only=True)
class ReduceScatterOptions(_Options):
    """For `ProcessGroup.reduce_scatter` and its kin: `reduceOp`, `timeout` and `asyncOp`."""

    reduceOp: ReduceOp = ReduceOp.SUM


@dataclass(slots=True, kw_only=True)
class BroadcastOptions(_Options):
    """For `ProcessGroup.broadcast`: `rootRank`, `timeout` and `asyncOp`."""

    rootRank: int = 0
    rootTensor: int = 0


@dataclass(slots=True, kw_only=True)
class AllgatherOptions(_Options):
    """For `ProcessGroup.allgather` and its kin: `timeout` and `asyncOp`."""


@dataclass(slots=True, kw_only=True)
class GatherOptions(_Options):
    """For `ProcessGroup.gather`: `rootRank`, `timeout` and `asyncOp`."""

    rootRank: int = 0


@dataclass(slots=True, kw_only=True)
class ScatterOptions(_Options):
    """For `ProcessGroup.scatter`: `rootRank`, `timeout` and `asyncOp`."""

    rootRank: int = 0


@dataclass(slots=True, kw_only=True)
class AllToAllOptions(_Options):
    """For `ProcessGroup.alltoall` and `alltoall_base`: `timeout` and `asyncOp`."""


@dataclass(slots=True, kw_only=True)
class BarrierOptions(_Options):
    """For `ProcessGroup.barrier`: `timeout` and `asyncOp`. The devices are ignored."""

    device_ids: Sequence[int] = ()
    device: object = None
