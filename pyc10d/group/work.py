"""Calls that go on in the background."""

import functools
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

from pyc10d._native import Request, Status, WaitForAny, set_work_type, wait_for_any
from pyc10d._timeouts import Timeout
from pyc10d.errors import DistError, PeerLostError
from pyc10d.futures import Future, _waking

F = TypeVar("F", bound="WorkFuture")


class Work(Request):
    """A call in progress. Leave its arrays alone until it has completed.

    It goes on, and keeps its arrays alive, whether or not this handle is kept. It can be awaited.
    """

    def exception(self) -> BaseException | None:
        """Its error, once it has completed."""
        return self._take_error() if self.is_completed() else None

    def is_success(self) -> bool:
        """Whether it has completed without an error."""
        return self.is_completed() and self.exception() is None

    def result(self) -> Any:
        """Waits, and returns a list of the arrays that the call wrote, or an object and status."""
        self.wait()
        if isinstance(self._output, list | tuple):
            return list(self._output)
        return [] if self._output is None else [self._output]

    def synchronize(self) -> None:
        """Does nothing, as with Gloo: only a GPU has streams to order. Use `wait`."""

    def source_rank(self) -> int:
        """Waits for a receive, and returns the sender's rank in the group."""
        return self.status().group_src

    def status(self) -> Status:
        """Waits for a receive, and returns who sent how much, and with which tag."""
        if not self._is_receive():
            raise ValueError("only the work of a receive has a source rank and a status")
        self.wait()
        return cast(Status, self._status())

    def _source_rank(self) -> int:
        return self.source_rank()

    def get_future(self) -> Future[list[Any]]:
        """A future for `result()`. A group's callbacks run one after another, in the background."""
        return self._attach(WorkFuture)

    def __await__(self) -> Generator[Any, None, list[Any]]:
        return self.get_future().__await__()

    def _attach(self, kind: type[F]) -> F:
        self._owner.check_owner()
        made = kind(self)
        future: F = vars(self).setdefault("_future", made)  # atomic, where a lock could deadlock
        if future is not made:
            return future
        complete = functools.partial(self._complete, future)
        try:
            if self._owner.callbacks.is_idle and self.is_completed():
                complete()
            else:
                self._owner.callbacks.watch(self, complete)
        except BaseException:
            del vars(self)["_future"]
            raise
        return future

    def _complete(self, future: "WorkFuture") -> None:
        future._work = None
        if (error := self.exception()) is not None:
            future.set_exception(error)
            return
        try:
            result = self.result()
        except Exception as raised:  # by unpickling an object
            future.set_exception(raised)
        else:
            future.set_result(result)

    @staticmethod
    def _wait_for_any(
        works: Sequence["Work"], futures: Sequence[Future[Any]], timeout_s: float | None
    ) -> int:
        """For `futures.wait_any`: a work's index, or -1 for a future or the timeout."""
        if timeout_s is None:
            timeout_s = max(work._owner.options.timeout_s for work in works)
        if not futures:
            return wait_for_any(works, timeout_s)
        with _waking(wait := WaitForAny(timeout_s), futures):
            return wait.run(works)

    def _check_can_wait(self, _: float | None) -> None:
        if not self.is_completed():
            self._owner.check_can_wait()


# What a call returns that gives None only without `async_op`, or outside its group. A type checker
# then checks its use as a `Work`, but demands no test for None first.
if TYPE_CHECKING:
    WorkOrNone: TypeAlias = Work | Any
else:
    WorkOrNone = Work | None


class WorkFuture(Future[list[Any]]):
    """As with its work, Ctrl-C in its wait ends the call, so that the arrays are free again."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work: Work | None = work
        self._driver = work._check_can_wait

    def wait(self, timeout: Timeout | None = None) -> list[Any]:
        try:
            return super().wait(timeout)
        except (DistError, TypeError, ValueError):  # its own timeout, or a bad one
            raise
        except BaseException:
            if (work := self._work) is not None and not work.is_completed():
                work._interrupt()
            raise


class CoalescedFuture(WorkFuture):
    """torch's coalesced calls return a future where the others return a `Work`. This is both."""

    def is_completed(self) -> bool:
        return self.done()

    def get_future(self) -> Future[list[Any]]:
        return self


def as_future(work: Work | None) -> CoalescedFuture | None:
    if work is None:
        return None
    try:
        return work._attach(CoalescedFuture)
    except Exception as error:  # the call has failed, but its work would go on
        work._owner.abort(PeerLostError, f"it could not start a call: {error}")
        raise


set_work_type(Work)
