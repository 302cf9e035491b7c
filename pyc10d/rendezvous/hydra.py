"""The mpirun of MPICH and Intel MPI.

PMI could name the job and end it, but whoever initialises PMI spoils it for a later MPI_Init.
"""

import contextlib
import os
from pathlib import Path

from pyc10d._native import abort_job_on_failure
from pyc10d._net import wire


def pid_namespace() -> str:
    """Containers that share a network, and so its Unix sockets, may each have the same pids."""
    try:
        return os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def proxy() -> int:
    """The process that started this host's ranks: the nearest ancestor that is not this rank."""
    own = {f"{name}={os.environ[name]}".encode() for name in ("PMI_RANK", "PMI_SIZE")}
    pid = os.getppid()
    with contextlib.suppress(OSError):  # another user's process is no wrapper of this rank
        while own <= set(Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")):
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return pid


def job() -> str | None:
    """None if the proxy is out of sight, as it is for a rank in a container of its own."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        if wire.peer_of(int(os.environ["PMI_FD"])) == (0, os.geteuid()):
            return None
    pid = proxy()
    return f"pmi/{pid_namespace()}/{pid}" if pid else None


def end_job_if_this_rank_fails() -> None:
    """Left alone, this launcher ignores the failure of a rank that has not called MPI_Init."""
    if not {"PMI_FD", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"} <= os.environ.keys():
        return
    with contextlib.suppress(OSError, ValueError):
        descriptor = int(os.environ["PMI_FD"])
        # A child inherits the variable without the descriptor, so the number may mean anything.
        if wire.peer_of(descriptor)[0] == proxy():
            abort_job_on_failure(descriptor)
