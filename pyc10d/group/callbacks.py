"""Completes a group's futures on one thread, in the order in which their works ended.

So callbacks that start collectives start them in the same order on every rank. The thread exists
only while there is something to watch, and is replaced when a callback waits. Nothing here waits
for a lock, which a signal handler or a finalizer could find held by its own thread.
"""

import atexit
import sys
import threading
import time
from collections.abc import Callable

from pyc10d import _blocking
from pyc10d._native import CompletionQueue, Request

_IDLE_S = 0.25
_EXIT_PATIENCE_S = 5.0

Callback = Callable[[], object]


class CallbackThread:
    def __init__(self) -> None:
        self._queue = CompletionQueue()
        self._watched: dict[int, Callback] = {}
        self._in_charge = threading.Lock()  # of the threads that start, one gets it

    @property
    def is_idle(self) -> bool:
        return not self._watched

    def watch(self, request: Request, callback: Callback) -> None:
        """At most once a request, which the callback keeps alive."""
        self._watched[request._address] = callback
        try:
            if not self._in_charge.locked():
                self._start(is_in_charge=False)
        except BaseException:
            del self._watched[request._address]
            raise
        self._queue.watch(request)

    def _start(self, is_in_charge: bool) -> None:
        address = 0

        def hand_over() -> None:
            nonlocal is_in_charge
            if is_in_charge:
                self._start(is_in_charge=True)  # if this raises, the thread stays in charge
                is_in_charge = False
                self._watched.pop(address, None)

        def serve() -> None:
            nonlocal address, is_in_charge
            is_in_charge = is_in_charge or self._in_charge.acquire(blocking=False)
            while is_in_charge:
                if address := self._queue.take(_IDLE_S):
                    try:
                        self._watched[address]()
                    except BaseException:
                        hand_over()
                        raise
                    ended, address = address, 0
                    if is_in_charge:
                        del self._watched[ended]
                elif not self._watched:
                    is_in_charge = False
                    self._in_charge.release()
                    is_in_charge = bool(self._watched) and self._in_charge.acquire(blocking=False)

        _blocking.start_thread("pyc10d futures", serve, hand_over)


@atexit.register
def _let_threads_leave_torch() -> None:
    """The interpreter's end would abort the process if one were still inside.

    This is registered before any group is made, and so runs after all have been closed.
    """
    deadline = time.monotonic() + _EXIT_PATIENCE_S
    for thread in threading.enumerate() if "torch" in sys.modules else ():
        if thread.name in ("pyc10d futures", "pyc10d routines"):
            thread.join(max(deadline - time.monotonic(), 0))
