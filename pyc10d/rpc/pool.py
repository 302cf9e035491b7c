"""The threads that serve the requests. One that is about to block gives up its place.

There is no lock, since a finalizer may block such a thread anywhere. Each change to a set or a
dictionary here is atomic, and a race can only start a thread that finds no place and ends.
"""

import functools
import logging
import threading
import time
from collections.abc import Callable

from pyc10d import _blocking, _torch
from pyc10d._native.active_messages import FOREVER_NS, REQUESTS, ActiveMessages
from pyc10d.errors import DistBackendError

_log = logging.getLogger("pyc10d.rpc")


class _Member:
    place = -1


class Pool:
    def __init__(self, am: ActiveMessages, size: int, handle: Callable[..., None]) -> None:
        self._am, self._size, self._handle = am, size, handle
        self._places: dict[int, _Member] = {}
        self._idle: set[_Member] = set()
        self._threads: set[threading.Thread] = set()
        self._is_short_of_threads = False

    def grow(self) -> None:
        if not self._idle and len(self._places) < self._size:
            member = _Member()
            serve, hook = (functools.partial(f, member) for f in (self._serve, self._give_up_place))
            _blocking.start_thread("pyc10d rpc", serve, hook)
            self._is_short_of_threads = False

    def _try_to_grow(self) -> None:
        try:
            self.grow()
        except (RuntimeError, MemoryError) as error:
            if not self._is_short_of_threads:
                _log.warning("cannot start another thread for RPC: %r", error)
            self._is_short_of_threads = True

    def _take_place(self, member: _Member) -> bool:
        for member.place in range(self._size):
            if self._places.setdefault(member.place, member) is member:
                return True
        return False

    def _give_up_place(self, member: _Member) -> None:
        self._idle.discard(member)
        if self._places.get(member.place) is member:
            self._places.pop(member.place, None)
        self._try_to_grow()
        if self._is_short_of_threads and not self._places:
            raise DistBackendError(
                "cannot start a thread to serve RPC while this function waits. Raise the limit on "
                "threads or memory, or let the function return a future with @async_execution."
            )

    def _serve(self, member: _Member) -> None:
        take, places, idle = self._am.take, self._places, self._idle
        self._threads.add(threading.current_thread())
        while places.get(member.place) is member or self._take_place(member):
            try:
                idle.add(member)
                message = take(REQUESTS, FOREVER_NS)
                if not isinstance(message, tuple):
                    break  # closed; staying in `idle` keeps the pool from growing
                idle.discard(member)
                if not idle and len(places) < self._size:
                    self._try_to_grow()
                self._handle(*message)
            except BaseException:
                _log.exception("an RPC message could not be handled")
            message = 0  # lets go of the arguments
            _torch.enable_grad()  # or a function that turned it off would cut later calls' graphs
        self._threads.discard(threading.current_thread())

    def join(self, timeout_s: float) -> None:
        """After the close. A function that is still running is left to itself."""
        deadline = time.monotonic() + timeout_s
        for thread in self._threads.copy() - {threading.current_thread()}:
            thread.join(max(deadline - time.monotonic(), 0))
