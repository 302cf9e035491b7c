"""The ways into a job."""

import os
from typing import Any

from pyc10d._net import keys
from pyc10d.rendezvous import launcher, meeting, mpi, on_board, over_mpi, url
from pyc10d.rendezvous.boards import Board, FileBoard, StoreBoard
from pyc10d.rendezvous.choice import open_meeting
from pyc10d.rendezvous.join import Job, choose_transport, join


def connect(
    init_method: object, store: Any, rank: object, size: object, timeout_s: float, transport: object
) -> Job:
    """Checks init_process_group's arguments, and meets the other ranks."""
    way, chosen = url.parse(init_method), choose_transport(transport)
    board: Board | None = None
    if store is not None:
        if init_method is not None:
            raise ValueError("init_method and store each say where to meet; give only one")
        board = StoreBoard(store)
    elif way.path is not None:
        board = FileBoard(way.path)
    launch = launcher.resolve(
        way.merged("rank", launcher.argument("rank", rank)),
        way.merged("world_size", launcher.argument("world_size", size)),
    )
    return join(
        launch.rank, launch.size, chosen, lambda: open_meeting(launch, board, way.master, timeout_s)
    )


def connect_for_torch(store: Any, rank: int, size: int, timeout_s: float) -> Job:
    """Unless it was given a key, this takes one from torch's store, and is then as open as that.

    So the job must never serve RPC or the object calls, which unpickle.
    """
    key = keys.from_variable() or store.compare_set("pyc10d/key", "", os.urandom(32).hex())
    own, board = meeting.introduction(rank, size), StoreBoard(store)
    return join(
        rank, size, choose_transport(None), lambda: on_board.meet(board, own, timeout_s, key)
    )


def connect_mpi(comm: Any, timeout_s: float, transport: object) -> Job:
    """Meets the ranks of an mpi4py communicator, which all make this call."""
    chosen = choose_transport(transport)
    mpi.check_communicator(comm)
    if (launch := launcher.of_mpirun()) is not None:
        mpi.check_matches(launch.launcher, launch.size)
    mpi.end_job_if_this_rank_fails()
    rank, size = comm.Get_rank(), comm.Get_size()
    own = meeting.introduction(rank, size)
    return join(rank, size, chosen, lambda: over_mpi.meet(comm, own, timeout_s))
