"""Start-up and the end. The module's groups are a world of their own, beside any default group."""

import socket
import threading
import time

from pyc10d._native import pending_requests
from pyc10d._timeouts import Timeout, to_seconds
from pyc10d._version import __version__
from pyc10d.errors import DistError
from pyc10d.group import arguments, world
from pyc10d.group.process_group import ProcessGroup, communicator_of
from pyc10d.MPI.constants import ERR_OTHER, SUBVERSION, THREAD_MULTIPLE, VERSION
from pyc10d.MPI.exceptions import MPIError, translate
from pyc10d.rendezvous import connect

_starting = threading.RLock()
_groups: dict[str, ProcessGroup] = {}
_is_finalized = False
_freed: dict[ProcessGroup, None] = {}  # that still have requests pending


def _start(timeout: Timeout | None = None, keep_going: bool = False) -> None:
    if _is_finalized:
        raise MPIError(ERR_OTHER, "MPI.Finalize() has been called")
    timeout_s = to_seconds(timeout)
    try:
        _groups["COMM_WORLD"] = world.found(
            lambda: connect.connect(None, None, -1, -1, timeout_s, None),
            timeout_s,
            keeps_going=arguments.flag("keep_going", keep_going),
        )
    except DistError as error:
        translate(error)
        raise


def subgroup(parent: ProcessGroup, ranks: list[int], tag: int = 0) -> ProcessGroup:
    """Of those ranks of COMM_WORLD, who alone call this."""
    home = world.world_of(parent)
    keeps_going = communicator_of(parent).options.keeps_going
    return home.create_group(ranks, home.timeout_s, keeps_going=keeps_going, parent=parent, tag=tag)


def free(group: ProcessGroup) -> None:
    """Its pending requests go on, as in MPI. A later call of this, or the end, then destroys it."""
    _freed[group] = None
    candidates = list(_freed)  # first, since another thread may add one that has become busy
    busy = [work._owner for work in pending_requests() if not work.is_completed()]
    for each in candidates:
        if communicator_of(each) not in busy and _freed.pop(each, False) is None:
            world.destroy_process_group(each)


def predefined_group(name: str) -> ProcessGroup:
    """Of COMM_WORLD or COMM_SELF. The first call joins the job."""
    with _starting:
        if not _groups:
            _start()
        if name not in _groups:
            everybody = _groups["COMM_WORLD"]
            _groups[name] = subgroup(everybody, [everybody.rank()])
        return _groups[name]


def Init(*, timeout: Timeout | None = None, keep_going: bool = False) -> None:
    """Joins the job, as the first use of a communicator otherwise does.

    The arguments are this library's own, and are those of `init_process_group`.
    """
    with _starting:
        if not _groups:
            _start(timeout, keep_going)
        elif timeout is not None or keep_going:
            raise MPIError(ERR_OTHER, "call MPI.Init(...) before any use of a communicator")


def Init_thread(required: int = THREAD_MULTIPLE) -> int:
    Init()
    return THREAD_MULTIPLE


def Finalize() -> None:
    """Waits for all ranks, and frees every communicator. A program need not call it."""
    global _is_finalized
    if _is_finalized:
        return
    everybody = predefined_group("COMM_WORLD")
    _is_finalized = True
    try:
        try:
            if not communicator_of(everybody).options.keeps_going:  # some may be dead
                everybody.barrier()
        finally:
            world.destroy_process_group(everybody)
    except DistError as error:
        translate(error)
        raise


def forget() -> bool:
    """Lets a process whose COMM_WORLD has been destroyed join another job. False if it has not."""
    global _is_finalized
    with _starting:
        if not _groups or any(_groups["COMM_WORLD"] in each.groups for each in world.worlds()):
            return False
        _groups.clear()
        _freed.clear()
        _is_finalized = False
    return True


def Is_initialized() -> bool:
    """Always true, as after importing mpi4py: any call may be made."""
    return True


def Is_finalized() -> bool:
    return _is_finalized


def Query_thread() -> int:
    return THREAD_MULTIPLE


def Is_thread_main() -> bool:
    return threading.current_thread() is threading.main_thread()


def Get_version() -> tuple[int, int]:
    return VERSION, SUBVERSION


def Get_library_version() -> str:
    return f"pyc10d {__version__}"


def get_vendor() -> tuple[str, tuple[int, ...]]:
    return "pyc10d", tuple(int(part) for part in __version__.split(".")[:3])


def Wtick() -> float:
    return time.get_clock_info("perf_counter").resolution


Wtime = time.perf_counter
Get_processor_name = socket.gethostname
