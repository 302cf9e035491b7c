"""Windows of memory that the ranks of one host share."""

import itertools
import operator
from dataclasses import dataclass
from typing import Self

import numpy as np

from pyc10d._native import mpi
from pyc10d.group import world
from pyc10d.MPI.communicators import COMM_SELF, Comm
from pyc10d.MPI.constants import (
    ERR_RANK,
    ERR_RMA_SHARED,
    ERR_SIZE,
    ERR_WIN,
    PROC_NULL,
    WIN_BASE,
    WIN_DISP_UNIT,
    WIN_SIZE,
)
from pyc10d.MPI.exceptions import MPIError, check_type, left_out
from pyc10d.MPI.groups import Group
from pyc10d.MPI.handles import INFO_NULL, Handle, Info
from pyc10d.MPI.messages import buffer


@dataclass(eq=False)
class _Window:
    comm: Comm  # a duplicate, since the program may free its own
    parts: list[tuple[buffer, int]]  # by rank, with its displacement unit


@mpi.method("all_gather")
def _allocate(self: Comm, size: int, disp_unit: int) -> _Window:
    """Rank 0 allocates all of it, since the parts must follow each other."""
    if (size := operator.index(size)) < 0:
        raise MPIError(ERR_SIZE, f"size must be 0 or more, not {size}")
    home = world.world_of(self._group)
    if len(set(map(home.host_of, self._core.names))) > 1:
        raise MPIError(
            ERR_RMA_SHARED,
            "the ranks are on several hosts; pass comm.Split_type(MPI.COMM_TYPE_SHARED)",
        )
    sizes, units = zip(*self.allgather((size, operator.index(disp_unit))), strict=True)
    comm = self.Dup()
    try:
        whole = comm._group.shared_empty(0 if comm.rank else sum(sizes), np.uint8)
        if comm.size > 1 and sum(sizes):
            whole = comm._group.shared_views(whole)[0]
    except BaseException:
        comm.Free()
        raise
    parts = np.split(whole, list(itertools.accumulate(sizes))[:-1])
    return _Window(comm, list(zip(map(buffer, parts), units, strict=True)))


@left_out(
    "one-sided communication",
    *("Create", "Allocate", "Create_dynamic", "Attach", "Detach", "Put", "Get", "Accumulate"),
    *("Get_accumulate", "Fetch_and_op", "Compare_and_swap", "Rput", "Rget", "Raccumulate"),
    *("Rget_accumulate", "Start", "Complete", "Post", "Wait", "Test", "Lock", "Unlock"),
)
class Win(Handle):
    """Shared memory, which ranks read and write directly."""

    @property
    def _window(self) -> _Window:
        if self._target is None:
            raise MPIError(ERR_WIN, "the window is WIN_NULL, or has been freed")
        window: _Window = self._target
        return window

    @classmethod
    def Allocate_shared(
        cls, size: int, disp_unit: int = 1, info: Info = INFO_NULL, comm: Comm = COMM_SELF
    ) -> Self:
        """Each rank gives `size` bytes. The parts follow each other in rank order."""
        check_type("comm", comm, Comm)
        return cls._of(_allocate(comm, size, disp_unit))

    def Shared_query(self, rank: int) -> tuple[buffer, int]:
        """That rank's part and its `disp_unit`. PROC_NULL gives the first that is not empty."""
        comm, parts = self._window.comm, self._window.parts
        if rank == PROC_NULL:
            return next((part for part in parts if part[0]), parts[0])
        return parts[comm._checked_rank("rank", rank, ERR_RANK)]

    def tomemory(self) -> buffer:
        return self.Shared_query(self._window.comm.rank)[0]

    def Get_attr(self, keyval: int) -> int | None:
        part, unit = self.Shared_query(self._window.comm.rank)
        return {WIN_BASE: part.address, WIN_SIZE: len(part), WIN_DISP_UNIT: unit}.get(keyval)

    def Get_group(self) -> Group:
        return self._window.comm.Get_group()

    def Fence(self, assertion: int = 0) -> None:
        self._window.comm.Barrier()

    def Sync(self) -> None:
        """Orders this rank's reads and writes before it ahead of those after it."""
        mpi.memory_fence()

    def Lock_all(self, assertion: int = 0) -> None:
        """Its locks are shared, and nobody can hold an exclusive one, so it never waits."""
        self.Sync()

    def Flush(self, rank: int) -> None:
        self.Sync()

    Unlock_all = Flush_all = Flush_local_all = Sync
    Flush_local = Flush

    def Free(self) -> None:
        """Collective. The memory stays for as long as an array uses it."""
        self.Fence()
        self._window.comm.Free()
        super().Free()

    group = property(Get_group)
    group_size = property(lambda self: self._window.comm.size)
    group_rank = property(lambda self: self._window.comm.rank)


WIN_NULL = Win()
