"""Completes a group's futures on one thread, in the order in which their works ended.

So callbacks that start collectives start them in the same order on every rank. The thread exists
only while there is something to watch, and is replaced when a callback waits.
"""

import threading
from collections.abc import Callable

from pyc10d import _blocking
from pyc10d._native import Board, Handle

_IDLE_S = 0.25

Callback = Callable[[], object]


class Watcher:
    def __init__(self) -> None:
        self._lock, self._board = threading.Lock(), Board()
        self._watched: dict[int, tuple[Handle, Callback]] = {}
        self._has_thread = False

    @property
    def is_idle(self) -> bool:
        return not self._watched

    def watch(self, handle: Handle, callback: Callback) -> None:
        """At most once a handle."""
        with self._lock:
            if not self._has_thread:
                self._start_thread()
                self._has_thread = True
            self._watched[handle.address] = handle, callback
            self._board.watch(handle)

    def _start_thread(self) -> None:
        threading.Thread(target=self._serve, name="pyc10d futures", daemon=True).start()

    def _next(self) -> int:
        while not (address := self._board.take(_IDLE_S)):
            with self._lock:
                if not self._watched:
                    self._has_thread = False
                    break
        return address

    def _serve(self) -> None:
        def replace() -> None:
            self._start_thread()  # if this raises, the thread stays in charge
            _blocking.this_thread.hook = None
            del self._watched[address]

        _blocking.this_thread.hook = replace
        while _blocking.this_thread.hook is not None and (address := self._next()):
            try:
                self._watched[address][1]()
            finally:
                if _blocking.this_thread.hook is not None:
                    del self._watched[address]
