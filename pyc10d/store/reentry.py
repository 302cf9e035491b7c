"""Calls that a signal handler or a finalizer makes from inside a store's call.

Python can run either at almost any point. Where the interrupted thread holds a store's lock, or is
a TCPStore's server, a call would see a change half made or wait for its own thread, so it is
refused. The rule is the same for every store, since two threads could also wait for each other.

Ctrl-C arrives only as a Python function begins, as a loop goes round, or after a call. So what must
be undone is undone by `with` on a lock, or by the first statement of a `finally`.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.holds_lock = self.is_server = False
        self.postponed: list[Callable[[], object]] = []


_thread = _Thread()


def mark_server_thread() -> None:
    _thread.is_server = True


def check_may_call() -> None:
    if _thread.holds_lock or _thread.is_server:
        raise RuntimeError(
            "a signal handler or finalizer called a store while its thread was inside one, and "
            "the call was not made. Set a flag there, and make the call afterwards."
        )


def locked(lock: "threading.RLock", action: Callable[[], _Result]) -> _Result:
    """The caller has passed `check_may_call`, or is run by `when_unlocked`."""
    try:
        _thread.holds_lock = True
        with lock:
            return action()
    except BaseException:
        # Python 3.14 can run a handler after `with` has taken the lock and before its block, and
        # then never releases it. An RLock refuses to be released by a thread that does not hold it.
        with contextlib.suppress(RuntimeError):
            lock.release()
        raise
    finally:
        _thread.holds_lock = False
        while _thread.postponed:
            _run_postponed()


def _run_postponed() -> None:
    try:
        action = _thread.postponed.pop()
    except IndexError:  # a signal handler's own call has run it
        return
    action()


def when_unlocked(action: Callable[[], object]) -> None:
    """Runs it now, or as soon as this thread lets go of its lock. Closing is never refused."""
    if _thread.holds_lock:
        _thread.postponed.append(action)
    else:
        action()
