"""The threads that serve one receive queue. One that waits for a future gives up its place."""

import logging
import threading
import time
from collections.abc import Callable

from pyc10d import _blocking, _torch
from pyc10d._native.active_messages import FOREVER_NS, ActiveMessages

_log = logging.getLogger("pyc10d.rpc")


class Pool:
    def __init__(
        self, am: ActiveMessages, queue: int, size: int, handle: Callable[..., None]
    ) -> None:
        self._am, self._queue, self._size, self._handle = am, queue, size, handle
        self._lock = threading.Lock()
        self._threads: set[threading.Thread] = set()
        self._placed = self._idle = 0

    def start(self) -> None:
        with self._lock:
            self._grow()

    def _grow(self) -> None:
        if self._idle or self._placed >= self._size:
            return
        thread = threading.Thread(target=self._serve, name="pyc10d rpc", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            _log.warning("cannot start another thread for RPC: %s", error)
            return
        self._threads.add(thread)
        self._placed += 1
        self._idle += 1

    def _give_up_place(self) -> None:
        _blocking.this_thread.hook = None
        with self._lock:
            self._placed -= 1
            self._grow()

    def _serve(self) -> None:
        take, queue, lock, local = self._am.take, self._queue, self._lock, _blocking.this_thread
        give_up_place = self._give_up_place
        while isinstance(message := take(queue, FOREVER_NS), tuple):
            with lock:
                self._idle -= 1
                if not self._idle:
                    self._grow()
            local.hook = give_up_place
            try:
                self._handle(*message)
            except BaseException:
                _log.exception("an RPC message could not be handled")
            del message
            _torch.enable_grad()  # or a function that turned it off would cut later calls' graphs
            with lock:
                if local.hook is None:
                    if self._placed >= self._size:
                        break
                    self._placed += 1
                self._idle += 1
        with lock:
            self._threads.discard(threading.current_thread())

    def join(self, timeout_s: float) -> None:
        """After the close. A function that is still running is left to itself."""
        deadline = time.monotonic() + timeout_s
        with self._lock:
            threads = self._threads - {threading.current_thread()}
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
