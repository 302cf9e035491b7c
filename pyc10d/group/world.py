"""The default group, from init_process_group to the exit of the process."""

import atexit
import os
import sys

from pyc10d._native import Group, fail_at_exit
from pyc10d._timeouts import Timeout, to_seconds
from pyc10d.errors import DistError
from pyc10d.group.process_group import ProcessGroup
from pyc10d.rendezvous import hydra
from pyc10d.rendezvous.connect import connect
from pyc10d.rendezvous.join import Job

_BACKENDS = ("pyc10d", "gloo", "mpi", "cpu:gloo", "cpu:pyc10d")
_WORLD_ID = 1

default: ProcessGroup | None = None
_job: Job | None = None
_owner_pid = 0

# At import, since a rank may fail before init while the others wait in it.
hydra.end_job_if_this_rank_fails()


def resolve(group: object) -> ProcessGroup:
    if isinstance(group, ProcessGroup):
        return group
    if group is not None:
        raise TypeError(f"group must be a ProcessGroup, or None for the default, not {group!r}")
    if default is None:
        raise ValueError("there is no default process group yet; call init_process_group() first")
    return default


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: Timeout | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: object = None,
    *,
    transport: str | None = None,
) -> None:
    """Joins the job and creates the default group. Every rank calls it.

    Under a launcher no argument is needed, and a lone process is a world of one.

    Args:
        backend: Accepted so that ported code runs: "pyc10d", "gloo" or "mpi".
        init_method: Where to meet: "env://", the default, or "tcp://HOST:PORT".
        timeout: How long start-up, and any call, may wait without progress. 30 minutes by default.
        world_size: The number of ranks, if not the launcher's.
        rank: This process's rank, if not the launcher's.
        transport: "auto", "shm" or "tcp". By default PYC10D_TRANSPORT, or else "auto".
    """
    global default, _job, _owner_pid
    if default is not None and _owner_pid == os.getpid():
        raise ValueError("the default group exists already; call destroy_process_group() first")
    if backend is not None and str(backend).strip().lower() not in _BACKENDS:
        raise ValueError(f"pyc10d runs on CPUs and has no backend {backend!r}; leave it out")
    timeout_s = to_seconds(timeout)
    job = connect(init_method, store, rank, world_size, timeout_s, transport)
    try:
        core = Group(job.node, _WORLD_ID, range(len(job.peers)), timeout_s, job.is_crowded)
    except BaseException:
        job.node.close()
        raise
    default, _job = ProcessGroup(core, job.rank), job
    if _owner_pid != os.getpid():
        _owner_pid = os.getpid()
        _say_goodbye_at_exit()


def destroy_process_group(group: ProcessGroup | None = None) -> None:
    """Leaves the job and frees its sockets, memory and thread. Exiting does the same.

    Raises:
        MismatchError: The ranks' last calls disagreed, and no call has reported that.
    """
    global default, _job
    world, job = resolve(None), _job
    if group is not None and group is not world:
        raise ValueError(f"{group!r} is not a live process group")
    assert job is not None
    default = _job = None
    try:
        world._core.close()
    finally:
        job.node.close()


def _leave_at_exit() -> None:
    try:
        if default is not None:
            destroy_process_group()
    except DistError as error:
        print(f"pyc10d.{type(error).__name__} at exit: {error}", file=sys.stderr)
        fail_at_exit()


def _say_goodbye_at_exit() -> None:
    atexit.register(_leave_at_exit)
    # A child of multiprocessing skips atexit, and the others would take its exit for a death.
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, _leave_at_exit, exitpriority=-100)
