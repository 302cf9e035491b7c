"""Chooses the way to meet, from the arguments and the launcher."""

import contextlib

from pyc10d._net import addresses, settings
from pyc10d._net.places import TcpPlace, UnixPlace
from pyc10d._net.wire import Message
from pyc10d.rendezvous import at_place, meeting, mpi, on_board, over_mpi, slurm, torch_store
from pyc10d.rendezvous.boards import Board
from pyc10d.rendezvous.launcher import SRUN, Launch
from pyc10d.rendezvous.meeting import Meeting


def _at_master(place: TcpPlace, own: Message, timeout_s: float) -> Meeting:
    if not torch_store.holds(place.port):
        return at_place.meet(place, own, timeout_s)
    with contextlib.closing(torch_store.TorchStoreBoard(place, timeout_s)) as board:
        return on_board.meet(board, own, timeout_s)


def _needs_mpi(launch: Launch, host: str | None, port: int | None) -> bool:
    if not (launch.is_mpi and host and port):
        return launch.is_mpi
    # Programs often set MASTER_ADDR to localhost, which cannot serve several hosts.
    return addresses.is_loopback(host) and launch.local_size is not None and mpi.is_installed()


def _by_environment(launch: Launch, own: Message, timeout_s: float) -> Meeting:
    # A launcher's tasks may each start a job of their own. As in torch, the port names the job.
    port_name = (settings.text("MASTER_PORT") or "").lstrip("+0") or "unset"
    if launch.job is not None and launch.is_on_one_host:
        return at_place.meet(UnixPlace(f"{launch.job}/{port_name}"), own, timeout_s)
    host, port = settings.text("MASTER_ADDR"), settings.port("MASTER_PORT")
    host = host and (host.removeprefix("[").removesuffix("]") or host)
    if _needs_mpi(launch, host, port):
        return over_mpi.meet(
            mpi.world(launch.launcher, launch.size), own | {"master_port": port_name}, timeout_s
        )
    job = None
    if launch.launcher == SRUN:
        job = launch.job if port is None else None  # two jobs may derive the same port
        host, port = host or slurm.master_host(), port or slurm.master_port()
    if not host or port is None:
        raise ValueError(
            f"rank {launch.rank} of {launch.size} does not know where to meet the others. Set "
            "MASTER_ADDR to rank 0's host and MASTER_PORT to a free port there, or start the "
            "job with `pyc10d run`, mpirun, torchrun or srun."
        )
    return _at_master(TcpPlace(host, port, launch.is_on_one_host, job), own, timeout_s)


def open_meeting(
    launch: Launch, board: Board | None, master: tuple[str, int] | None, timeout_s: float
) -> Meeting:
    own = meeting.introduction(launch.rank, launch.size)
    if board is not None:
        return on_board.meet(board, own, timeout_s)
    if master is not None:
        return _at_master(TcpPlace(*master, launch.is_on_one_host), own, timeout_s)
    return _by_environment(launch, own, timeout_s)
