"""Keeps hold of every process below this one, so that none outlives the job."""

import ctypes
import os
import signal
from collections.abc import Set

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))) != 0:
        raise OSError(ctypes.get_errno(), f"prctl({option}): {os.strerror(ctypes.get_errno())}")


def adopt_orphans() -> None:
    """Become the parent of any descendant that loses its own, daemons included."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with(parent: int) -> None:
    """Have the kernel kill this process when `parent` ends."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        signal.raise_signal(signal.SIGKILL)


def children() -> set[int]:
    # Not every kernel has /proc/PID/task/TID/children.
    return {pid for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))) if _is_child(pid)}


def _is_child(pid: int) -> bool:
    try:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def is_frozen(child: int) -> bool:
    """Stopped by SIGSTOP, and so not by Ctrl-Z."""
    state = os.waitid(os.P_PID, child, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
    return state is not None and (state.si_code, state.si_status) == (
        os.CLD_STOPPED,
        signal.SIGSTOP,
    )


def kill_all(spare: Set[int] = frozenset()) -> None:
    """Kill and reap the descendants, a generation at a time. Needs `adopt_orphans`."""
    spared = set(spare)
    while generation := children() - spared:
        for pid in generation:
            try:
                os.kill(pid, signal.SIGKILL)
            except PermissionError:
                spared.add(pid)
        for pid in generation - spared:
            os.waitpid(pid, 0)
