"""Calls back into Python when work of the core ends. It has a thread only while there is some."""

import os
import threading

from pyc10d._native import Board, Handle
from pyc10d.group import relay

_IDLE_S = 0.25


class _Watcher:
    def __init__(self) -> None:
        self._lock, self._board = threading.Lock(), Board()
        self._callbacks: dict[int, relay.Step] = {}
        self._has_thread = False

    def watch(self, handle: Handle, callback: relay.Step) -> None:
        with self._lock:
            self._callbacks[handle.address] = callback
            self._board.watch(handle)
            if not self._has_thread:
                relay.start("pyc10d futures", self._next)
                self._has_thread = True

    def _next(self) -> relay.Step | None:
        while not (address := self._board.take(_IDLE_S)):
            with self._lock:
                if not self._callbacks:
                    self._has_thread = False
                    return None
        return self._callbacks.pop(address)


_watcher = _Watcher()


def _start_afresh() -> None:
    global _watcher
    _watcher = _Watcher()


os.register_at_fork(after_in_child=_start_afresh)


def watch(handle: Handle, callback: relay.Step) -> None:
    """At most once a handle. The callback keeps the handle alive."""
    _watcher.watch(handle, callback)
