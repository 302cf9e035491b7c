"""Calls that go on in the background."""

import contextlib
import threading
from collections.abc import Callable, Generator
from datetime import timedelta
from typing import Any

from pyc10d._native import Group, Handle, Mail
from pyc10d._timeouts import Timeout, to_seconds
from pyc10d.errors import DistError, PeerLostError
from pyc10d.futures import Future
from pyc10d.group import relay, watcher

_SIGNAL_CHECK_S = 0.05


class Work:
    """A call in progress. Leave its arrays alone until it has completed.

    It goes on, and keeps its arrays alive, whether or not this handle is kept. It can be awaited.
    """

    def __init__(self, outputs: list[Any], on_end: Callable[["Work"], None]) -> None:
        self._outputs, self._on_end = outputs, on_end
        self._lock = threading.RLock()
        self._has_ended = self._was_seen = self._future_is_claimed = False
        self._error: BaseException | None = None
        self._future: Future[list[Any]] | None = None

    def is_completed(self) -> bool:
        """Whether it has ended, well or badly. Never blocks."""
        return self._has_ended

    def wait(self, timeout: Timeout | None = None) -> bool:
        """Blocks until it has ended, and raises its error if it has one.

        Like Ctrl-C, a timeout ends the call and breaks the group. None or zero leaves the group's.
        """
        timeout_s = None if timeout is None or timeout in (0, timedelta(0)) else to_seconds(timeout)
        if not self._has_ended:
            self._block(timeout_s)
        self._was_seen = True
        if self._error is not None:
            raise self._error
        return True

    def exception(self) -> BaseException | None:
        """Its error, once it has completed."""
        self._was_seen |= self.is_completed()
        return self._error

    def is_success(self) -> bool:
        """Whether it has completed without an error."""
        return self.is_completed() and self.exception() is None

    def result(self) -> list[Any]:
        """Waits, and returns the arrays that the call wrote."""
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        """Waits for a receive, and returns the sender's rank in the group."""
        raise ValueError("only the work of irecv has a source rank")

    def _source_rank(self) -> int:
        return self.source_rank()

    def get_future(self) -> Future[list[Any]]:
        """A future for `result()`. Its callbacks run on a background thread, or in a waiter."""
        with self._lock:
            if self._future is not None:
                return self._future
            future = self._future = Future()
            future._driver, self._was_seen = self._drive_future, True
        if self.is_completed():
            self._complete_future()
        else:
            self._watch()
        return future

    def __await__(self) -> Generator[Any, None, list[Any]]:
        return self.get_future().__await__()

    def _block(self, timeout_s: float | None) -> None:
        raise NotImplementedError

    def _watch(self) -> None:
        """Sees to it that `_complete_future` is called after the end."""

    def _end(self, error: BaseException | None) -> None:
        self._error, self._has_ended = error, True
        self._on_end(self)

    def _drive_future(self, timeout_s: float | None) -> None:
        if timeout_s is None:  # a future outlives a timeout, which the work would not
            with contextlib.suppress(Exception):
                self.wait()
        self._complete_future()

    def _complete_future(self) -> None:
        with self._lock:
            future = self._future
            if not self.is_completed() or future is None or self._future_is_claimed:
                return
            self._future_is_claimed = True
        if self._error is None:
            future.set_result(self._outputs)
        else:
            future.set_exception(self._error)


class CoreWork(Work):
    """One call or transfer, which needs no Python until it has ended."""

    def __init__(self, handle: Handle, outputs: list[Any], on_end: Callable[[Work], None]) -> None:
        super().__init__(outputs, on_end)
        self._handle, self._is_watched = handle, False

    def is_completed(self) -> bool:
        if not self._has_ended and self._handle.has_started and self._handle.is_done():
            with self._lock:
                if not self._has_ended:
                    self._end(self._collect())
        return self._has_ended

    def source_rank(self) -> int:
        request = self._handle.request
        if not isinstance(request, Mail) or request.struct.is_send:
            return super().source_rank()
        self.wait()
        return self._handle.peer()

    def _collect(self) -> BaseException | None:
        try:
            self._handle.wait(None)
        except DistError as error:
            return error
        self._handle.request.store()
        return None

    def _block(self, timeout_s: float | None) -> None:
        if not self._handle.is_done():
            relay.before_blocking()
            try:
                self._handle.wait(timeout_s)
            except BaseException:
                self._was_seen = True
                self.is_completed()
                raise
        self.is_completed()

    def _watch(self) -> None:
        with self._lock:
            was_watched, self._is_watched = self._is_watched, True
        if not was_watched:
            watcher.watch(self._handle, self._complete_future)


class RoutineWork(Work):
    """Several calls with Python between them, which a lane's thread runs."""

    def __init__(
        self, core: Group, routine: relay.Step, outputs: list[Any], on_end: Callable[[Work], None]
    ) -> None:
        super().__init__(outputs, on_end)
        self._core, self._routine = core, routine
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        try:
            self._routine()
        except BaseException as error:
            self._end(error)
        else:
            self._end(None)
        del self._routine
        self._running.release()

    def _has_stopped(self, timeout_s: float) -> bool:
        if self._running.acquire(timeout=timeout_s):
            self._running.release()
        return self._has_ended

    def _block(self, timeout_s: float | None) -> None:
        self._core.check_owner()
        relay.before_blocking()
        try:
            if timeout_s is not None and not self._has_stopped(timeout_s):
                self._core.hurry(timeout_s)
            while not self._has_stopped(_SIGNAL_CHECK_S):
                pass
        except BaseException:
            self._core.abort(PeerLostError, "it was interrupted by a signal.")
            while not self._has_stopped(_SIGNAL_CHECK_S):  # until it lets go of the arrays
                pass
            raise
        finally:
            if timeout_s is not None:
                self._core.hurry(None)
