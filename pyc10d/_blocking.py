"""The one hook for a thread that is about to block.

A callback, a finalizer or a signal handler can wait on a thread that others depend on. So whatever
may wait for long first calls `before_blocking()`, and such a thread's hook gets it a successor.
"""

import contextvars
import os
import threading
from collections.abc import Callable
from typing import Any

Hook = Callable[[], None]


class _Thread(threading.local):
    """`hook` is called before every wait of this thread, until it is set to None."""

    hook: Hook | None = None


this_thread = _Thread()
# A finalizer can run in a new thread before that has installed its hook.
_starting: dict[threading.Thread, Hook] = {}
_short_locks: list[Any] = []


def before_blocking() -> None:
    """Raises a RuntimeError if this thread must not wait, or if no successor can be started."""
    for lock in _short_locks:
        if lock._is_owned():
            raise RuntimeError(
                "this finalizer or signal handler has interrupted pyc10d at a point where it "
                "cannot wait. Start the call without waiting for it, or make it from ordinary code."
            )
    if (hook := this_thread.hook) is not None:
        hook()
    elif _starting:
        for thread, hook in _starting.copy().items():
            if thread.ident == threading.get_ident():
                hook()


def start_in_empty_context(thread: threading.Thread) -> None:
    """For threads that run users' code. On free-threaded Python they would otherwise keep their
    starter's context variables for life, such as its `no_grad()` or its remote call."""
    contextvars.Context().run(thread.start)


def start_thread(name: str, target: Callable[[], object], hook: Hook) -> threading.Thread:
    """A daemon thread that has the hook from its start."""

    def run() -> None:
        this_thread.hook = hook
        _starting.pop(thread, None)
        target()

    thread = threading.Thread(target=run, name=name, daemon=True)
    try:
        _starting[thread] = hook
        start_in_empty_context(thread)
    except BaseException:
        _starting.pop(thread, None)
        raise
    return thread


def short_lock() -> threading.RLock:
    """A lock, for a module's constant, under which `before_blocking()` refuses to wait.

    It is reentrant, and `with` on it runs no Python that Ctrl-C could interrupt.
    """
    _short_locks.append(lock := threading.RLock())
    return lock


def _forget_other_threads() -> None:
    this_thread.hook = None
    _starting.clear()
    for lock in _short_locks:
        if not lock._is_owned():
            lock._at_fork_reinit()


os.register_at_fork(after_in_child=_forget_other_threads)
