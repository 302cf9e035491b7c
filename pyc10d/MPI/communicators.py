"""The classes of communicators, and the ways to make and free one."""

import contextlib
import itertools
import math
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn, Self

from pyc10d._native import mpi
from pyc10d.errors import PeerLostError
from pyc10d.group import world
from pyc10d.group.subgroups import split_by_color
from pyc10d.MPI import constants, runtime
from pyc10d.MPI.base import integer
from pyc10d.MPI.collectives import CollectivesBase
from pyc10d.MPI.constants import ERR_ARG, ERR_COMM, ERR_GROUP, ERR_RANK, PROC_NULL, UNDEFINED
from pyc10d.MPI.exceptions import MPIError, check_type, left_out, refuse
from pyc10d.MPI.grids import Grid
from pyc10d.MPI.groups import Group, members_of
from pyc10d.MPI.handles import INFO_NULL, Handle, Info
from pyc10d.MPI.messages import integers
from pyc10d.MPI.neighbors import NeighborsBase
from pyc10d.MPI.objects import ObjectsBase
from pyc10d.MPI.transfers import LARGEST_TAG, TransfersBase

_PERSISTENT = (
    *("Send", "Recv", "Bsend", "Ssend", "Rsend", "Psend", "Precv", "Barrier", "Bcast", "Gather"),
    *("Gatherv", "Scatter", "Scatterv", "Allgather", "Allgatherv", "Alltoall", "Alltoallv"),
    *("Alltoallw", "Reduce", "Allreduce", "Reduce_scatter", "Reduce_scatter_block", "Scan"),
    *("Exscan", "Neighbor_allgather", "Neighbor_allgatherv", "Neighbor_alltoall"),
    *("Neighbor_alltoallv", "Neighbor_alltoallw"),
)


class Errhandler(Handle):
    """Errors are always raised, as under ERRORS_RETURN."""


ERRORS_RETURN, ERRORS_ARE_FATAL, ERRORS_ABORT = map(Errhandler._of, ("return", "fatal", "abort"))


@left_out("persistent requests", *(f"{name}_init" for name in _PERSISTENT))
@left_out("buffered sends", "Bsend", "Ibsend", "bsend", "ibsend", "Attach_buffer", "Detach_buffer")
@left_out("spawning", "Spawn", "Spawn_multiple")
@left_out("intercommunicators", "Create_intercomm", "Accept", "Connect", "Join", "Disconnect")
@left_out("graph topologies", "Create_graph", "Create_dist_graph", "Create_dist_graph_adjacent")
@left_out("attribute caching", "Create_keyval", "Free_keyval", "Set_attr", "Delete_attr")
@left_out("error handlers", "Create_errhandler", "Call_errhandler")
@left_out("fault tolerance by revoking", "Revoke", "Shrink", "Agree", "Get_failed", "Ack_failed")
@left_out("duplication in the background", "Idup", "Idup_with_info")
@left_out("the additions of MPI 4", "Isendrecv", "Isendrecv_replace", "Create_from_group")
class Comm(TransfersBase, CollectivesBase, ObjectsBase):
    """A group of ranks, with a space of tags and an order of collectives of its own."""

    _grid: Grid | None = None
    _name = ""
    is_intra, is_inter = True, False

    def __new__(cls, comm: "Comm | None" = None, *_: Any, **__: Any) -> Self:
        """As in mpi4py, so that a subclass need not call `__init__`."""
        made = super().__new__(cls)
        made._target = None
        if comm is not None:
            check_type("comm", comm, Comm)
            if comm and comm._grid is None and issubclass(cls, Topocomm):
                raise TypeError("the communicator has no topology; make one with Create_cart")
            made._target, made._grid = comm._target, comm._grid
        return made

    def __init__(self, comm: "Comm | None" = None) -> None:
        pass

    def _split(self, kind: "type[Comm]", color: int | None, key: int, grid: Grid | None) -> Any:
        made = kind.__new__(kind)
        made._target, made._grid = split_by_color(color, key, self._group), grid
        return made

    def _check_subset(self, group: Group) -> tuple[int, ...]:
        if not set(members := members_of(group)) <= set(self._core.names):
            raise MPIError(ERR_GROUP, "the group has members that the communicator has not")
        return members

    def Get_group(self) -> Group:
        return Group._of(self._core.names)

    def Compare(self, comm: "Comm") -> int:
        check_type("comm", comm, Comm)
        result = self.Get_group().Compare(comm.Get_group())
        return constants.CONGRUENT if result == constants.IDENT and self != comm else result

    @mpi.method("all_gather")
    def Dup(self, info: Info | None = None) -> Self:
        made: Self = self._split(type(self), 0, 0, self._grid)
        return made

    Clone = Dup_with_info = Dup

    @mpi.method("all_gather")
    def Split(self, color: int = 0, key: int = 0) -> "Intracomm":
        """A communicator for each color, in the order of the keys. UNDEFINED gives a null one."""
        if (color := integer(color)) < 0 and color != UNDEFINED:
            raise MPIError(ERR_ARG, f"color must be 0 or more, or UNDEFINED, not {color}")
        made: Intracomm = self._split(Intracomm, None if color < 0 else color, integer(key), None)
        return made

    @mpi.method("all_gather")
    def Split_type(self, split_type: int, key: int = 0, info: Info = INFO_NULL) -> "Intracomm":
        """With COMM_TYPE_SHARED, a communicator for each host."""
        if split_type not in (constants.COMM_TYPE_SHARED, UNDEFINED):
            raise MPIError(ERR_ARG, "split_type must be COMM_TYPE_SHARED or UNDEFINED")
        host = world.world_of(self._group).host_of(self._core.names[self.rank])
        return self.Split(UNDEFINED if split_type == UNDEFINED else host, key)

    @mpi.method("all_gather")
    def Create(self, group: Group) -> "Intracomm":
        """All ranks call it. Those that are not in the group they pass get a null one."""
        members, rank = self._check_subset(group), group.Get_rank()
        made = self.Split(UNDEFINED if rank == UNDEFINED else members[0], rank)
        if made and made._core.names != members:
            made.Free()
            raise MPIError(ERR_GROUP, f"not all of the ranks {list(members)} passed this group")
        return made

    @mpi.method()
    def Free(self) -> None:
        if isinstance(self._target, str):
            raise MPIError(ERR_COMM, f"{self!r} is predefined, and cannot be freed")
        group, self._target = self._group, None
        for name in ("_group", "_core", "rank", "size"):
            vars(self).pop(name, None)
        if not runtime.Is_finalized():
            runtime.free(group)

    def Abort(self, errorcode: int = 0) -> NoReturn:
        """Ends this process at once with that status, or 1. The launcher then ends the job."""
        reason = f"it called Abort({errorcode})."
        try:
            print(f"pyc10d: rank {COMM_WORLD.rank} is ending the job: {reason}", file=sys.stderr)
            COMM_WORLD._core.abort(PeerLostError, reason)
        finally:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError, ValueError, AttributeError):
                    stream.flush()
            os._exit(errorcode % 256 or 1 if isinstance(errorcode, int) else 1)

    @staticmethod
    def Get_parent() -> "Comm":
        """Null, as in any process that was not spawned."""
        return Comm()

    def Is_intra(self) -> bool:
        return True

    def Is_inter(self) -> bool:
        return False

    def Get_topology(self) -> int:
        return UNDEFINED if self._grid is None else constants.CART

    def Get_name(self) -> str:
        constant = self._constant_name()
        return self._name or (f"MPI_{constant}" if constant else "")

    def Set_name(self, name: str) -> None:
        self._name = name

    def Get_info(self) -> Info:
        """The hints in use, which are none."""
        return Info.Create()

    def Set_info(self, info: Info) -> None:
        check_type("info", info, Info)

    def Get_attr(self, keyval: int) -> int | None:
        return LARGEST_TAG if keyval == constants.TAG_UB else None

    def Get_errhandler(self) -> Errhandler:
        return Errhandler(ERRORS_RETURN)

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        if errhandler != ERRORS_RETURN:
            refuse("Any handler but ERRORS_RETURN", "error handlers")

    group, topology = property(Get_group), property(Get_topology)
    name, info = property(Get_name, Set_name), property(Get_info, Set_info)
    is_topo = property(lambda self: self._grid is not None)


class Intracomm(Comm):
    @mpi.method()
    def Create_group(self, group: Group, tag: int = 0) -> "Intracomm":
        """Only the members call it. Threads that do so at once give different tags."""
        members = self._check_subset(group)
        if group.Get_rank() == UNDEFINED:
            return Intracomm()
        return Intracomm._of(runtime.subgroup(self._group, list(members), integer(tag)))

    def Cart_map(self, dims: Sequence[int], periods: Sequence[bool] | None = None) -> int:
        return self.rank if self.rank < math.prod(dims) else UNDEFINED

    @mpi.method("all_gather")
    def Create_cart(
        self, dims: Sequence[int], periods: Sequence[bool] | None = None, reorder: bool = False
    ) -> "Cartcomm":
        """The ranks keep their order. Those that the grid has no place for get a null one."""
        dims = integers("dims", dims, len(dims))
        flags = [periods] * len(dims) if periods is None or isinstance(periods, bool) else periods
        grid = Grid(tuple(dims), tuple(integers("periods", map(bool, flags), len(dims))))
        if min(dims, default=1) < 1 or math.prod(dims) > self.size:
            raise MPIError(ERR_ARG, f"{self.size} ranks cannot fill a grid of {dims}")
        made: Cartcomm = self._split(Cartcomm, 0 if self.rank < math.prod(dims) else None, 0, grid)
        return made


class Topocomm(Intracomm, NeighborsBase):
    """A communicator whose ranks have neighbours."""


class Cartcomm(Topocomm):
    """A communicator whose ranks form a grid."""

    @property
    def _shape(self) -> Grid:
        if not self or self._grid is None:
            raise MPIError(ERR_COMM, "the communicator is null: this rank is not in the grid")
        return self._grid

    def _neighbors(self) -> list[int]:
        return self._shape.neighbors(self.rank)

    def Get_dim(self) -> int:
        return len(self._shape.dims)

    def Get_topo(self) -> tuple[list[int], list[int], list[int]]:
        """The dimensions, the periods and this rank's coordinates."""
        return list(self._shape.dims), list(self._shape.periods), self.Get_coords(self.rank)

    def Get_coords(self, rank: int) -> list[int]:
        return self._shape.coords(self._checked_rank("rank", rank, ERR_RANK))

    def Get_cart_rank(self, coords: Sequence[int]) -> int:
        rank = self._shape.rank(integers("coords", coords, self.Get_dim()))
        if rank == PROC_NULL:
            raise MPIError(ERR_ARG, f"{list(coords)} lies outside the grid of {self.dims}")
        return rank

    def Shift(self, direction: int, disp: int) -> tuple[int, int]:
        """The source and the destination of a shift along that axis. PROC_NULL past an edge."""
        if not 0 <= (axis := integer(direction)) < self.Get_dim():
            raise MPIError(constants.ERR_DIMS, f"a grid of {self.dims} has no axis {axis}")
        source, dest = (self._shape.shifted(self.rank, axis, integer(disp) * d) for d in (-1, 1))
        return source, dest

    @mpi.method("all_gather")
    def Sub(self, remain_dims: Sequence[bool]) -> "Cartcomm":
        """Cuts the grid into grids that have only those axes."""
        kept = integers("remain_dims", map(bool, remain_dims), self.Get_dim())
        corner = [0 if keeps else at for at, keeps in zip(self.coords, kept, strict=True)]
        grid = Grid(*(tuple(itertools.compress(each, kept)) for each in self._shape))
        made: Cartcomm = self._split(Cartcomm, self._shape.rank(corner), 0, grid)
        return made

    dim = ndim = property(Get_dim)
    topo = property(Get_topo)
    dims = property(lambda self: self.Get_topo()[0])
    periods = property(lambda self: self.Get_topo()[1])
    coords = property(lambda self: self.Get_topo()[2])


COMM_NULL = Comm()
COMM_WORLD = Intracomm._of("COMM_WORLD")
COMM_SELF = Intracomm._of("COMM_SELF")


def forget_ended_job() -> None:
    """For an executor's worker, which is a rank of one job after another."""
    if runtime.forget():
        for predefined in COMM_WORLD, COMM_SELF:
            vars(predefined).clear()
