"""Lets one thread stop the function that another runs, in a process that must live on."""

import contextlib
import ctypes
import signal
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")

# It is ignored by default, so one that comes too late does no harm.
_SIGNAL = signal.SIGURG
# An exception may strike anywhere, also in clean-up, so a function first gets this long to end.
_GRACE_S = 0.05


class Stopped(BaseException):
    """Raised in a rank's function when the job has ended."""


class Interrupter:
    """Belongs to the thread that makes it, and interrupts it at most once."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self._is_main = threading.current_thread() is threading.main_thread()
        self._lock, self._has_ended = threading.Lock(), threading.Event()
        self.is_running = self.has_fired = self._is_signalled = False

    def run(self, function: Callable[[], T]) -> T:
        """Only this call can raise Stopped."""
        with self._handling_signal():
            try:
                with self._lock:
                    if self.has_fired:
                        raise Stopped
                    self.is_running = True
                return function()
            finally:
                # An exception that `fire` has set is raised by the time that the lock is ours.
                with self._lock:
                    self.is_running = False
                self._has_ended.set()

    def fire(self, wake: Callable[[], None]) -> None:
        """`wake` ends the waits in C that neither a signal nor an exception would."""
        with self._lock:
            self.has_fired, was_running = True, self.is_running
        wake()
        if was_running:
            self._has_ended.wait(_GRACE_S)
        with self._lock:
            if not self.is_running:
                return
            if self._is_main:  # a signal also ends a sleep or a read
                self._is_signalled = True
                signal.pthread_kill(self.thread, _SIGNAL)
            else:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(self.thread), ctypes.py_object(Stopped)
                )
            wake()

    def _on_signal(self, *_: object) -> None:
        if self._is_signalled and self.is_running:
            self._is_signalled = False
            raise Stopped

    @contextlib.contextmanager
    def _handling_signal(self) -> Iterator[None]:
        previous = signal.signal(_SIGNAL, self._on_signal) if self._is_main else None
        try:
            yield
        finally:
            if self._is_main:
                signal.signal(_SIGNAL, previous or signal.SIG_DFL)
