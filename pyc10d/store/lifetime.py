"""What becomes of a store's sockets, files and locks at a fork, and when its owner goes."""

import os
import sys
import weakref
from collections.abc import Callable
from typing import Protocol


class _Inherited(Protocol):
    def after_fork(self) -> None:
        """Runs in the child, and lets go of what is the parent's without disturbing it."""


_inherited: weakref.WeakSet[_Inherited] = weakref.WeakSet()


def watch_forks(resource: _Inherited) -> None:
    _inherited.add(resource)


def _after_fork() -> None:
    for resource in list(_inherited):
        resource.after_fork()


os.register_at_fork(after_in_child=_after_fork)


class Lease:
    """Calls `release` once nobody holds the lease any more, or at exit."""

    def __init__(self, release: Callable[[], None]) -> None:
        finalizer = weakref.finalize(self, release)
        # A child of multiprocessing exits without running atexit's handlers, but runs these.
        if util := sys.modules.get("multiprocessing.util"):
            util.Finalize(self, finalizer, exitpriority=0)
