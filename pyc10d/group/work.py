"""Calls that go on in the background."""

import threading
from collections.abc import Callable, Generator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from pyc10d._blocking import before_blocking
from pyc10d._native import Handle, Mail
from pyc10d._timeouts import Timeout, to_seconds
from pyc10d.errors import DistError, PeerLostError
from pyc10d.futures import Future

if TYPE_CHECKING:
    from pyc10d.group.sequencer import Sequencer

_SIGNAL_CHECK_S = 0.05


class Work:
    """A call in progress. Leave its arrays alone until it has completed.

    It goes on, and keeps its arrays alive, whether or not this handle is kept. It can be awaited.
    """

    def __init__(self, owner: "Sequencer", outputs: list[Any]) -> None:
        self._owner, self._outputs = owner, outputs
        self._lock = threading.RLock()
        self._has_ended = self._was_seen = False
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
        """A future for `result()`. A group's callbacks run one after another, in the background."""
        return self._attach(Future())

    def __await__(self) -> Generator[Any, None, list[Any]]:
        return self.get_future().__await__()

    def _attach(self, future: Future[list[Any]]) -> Future[list[Any]]:
        core, watcher = self._owner.core, self._owner.watcher
        core.check_owner()
        with self._lock:
            if self._future is None:
                self._future, self._was_seen = future, True
                future._driver = lambda _: core.check_owner()
                if watcher.is_idle and self.is_completed():
                    self._complete_future()
                else:
                    self._watch()
            return self._future

    def _block(self, timeout_s: float | None) -> None:
        raise NotImplementedError

    def _watch(self) -> None:
        """Sees to it that the watcher calls `_complete_future` after the end. With the lock."""
        raise NotImplementedError

    def _end(self, error: BaseException | None) -> None:
        self._error, self._has_ended = error, True
        self._owner.note_end(self)

    def _complete_future(self) -> None:
        assert self._future is not None
        if (error := self.exception()) is None:
            self._future.set_result(self._outputs)
        else:
            self._future.set_exception(error)


class CoalescedFuture(Future[list[Any]]):
    """torch's coalesced calls return a future where the others return a `Work`. This is both."""

    def is_completed(self) -> bool:
        return self.done()

    def get_future(self) -> Future[list[Any]]:
        return self


def as_future(work: Work | None) -> Any:
    return work and work._attach(CoalescedFuture())


class CoreWork(Work):
    """One call or transfer, which needs no Python until it has ended."""

    def __init__(self, owner: "Sequencer", handle: Handle, outputs: list[Any]) -> None:
        super().__init__(owner, outputs)
        self._handle = handle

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
        if self._handle.request is not None:
            self._handle.request.store()
        return None

    def _block(self, timeout_s: float | None) -> None:
        if not self._handle.is_done():
            before_blocking()
            try:
                self._handle.wait(timeout_s)
            except BaseException:
                self._was_seen = True
                self.is_completed()
                raise
        self.is_completed()

    def _watch(self) -> None:
        self._owner.watcher.watch(self._handle, self._complete_future)


class RoutineWork(Work):
    """Several calls with Python between them, which the lane's thread runs."""

    def __init__(
        self, owner: "Sequencer", routine: Callable[[], object], outputs: list[Any]
    ) -> None:
        super().__init__(owner, outputs)
        self._core, self._routine = owner.core, routine
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        error = None
        try:
            self._routine()
        except BaseException as raised:
            error = raised
        del self._routine
        with self._lock:
            self._end(error)
            if self._future is not None:
                self._watch()
        self._running.release()

    def _watch(self) -> None:
        if self._has_ended:
            self._owner.watcher.watch(self._core.finished_handle(), self._complete_future)

    def _has_stopped(self, timeout_s: float) -> bool:
        if self._running.acquire(timeout=timeout_s):
            self._running.release()
        return self._has_ended

    def _block(self, timeout_s: float | None) -> None:
        self._core.check_owner()
        before_blocking()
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
