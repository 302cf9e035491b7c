"""Calls in progress, and what a receive found."""

import pickle
import threading
from collections.abc import Sequence
from typing import Any, Self

from pyc10d._native import mpi, wait_for_any
from pyc10d.errors import DistError, MismatchError, PeerLostError
from pyc10d.group.work import Work
from pyc10d.MPI.constants import ANY_SOURCE, ANY_TAG, ERR_REQUEST, PROC_NULL, SUCCESS, UNDEFINED
from pyc10d.MPI.datatypes import Datatype
from pyc10d.MPI.exceptions import MPIError, check_type, left_out, translate
from pyc10d.MPI.handles import Handle
from pyc10d.MPI.messages import types_match
from pyc10d.MPI.predefined import BYTE


class Status:
    """The source, the tag and the length of a message. `count` is in bytes."""

    __slots__ = ("cancelled", "count", "error", "source", "tag")

    def __init__(self, status: "Status | None" = None) -> None:
        self._set()
        self.error = SUCCESS
        if status is not None:
            check_type("status", status, Status)
            self._set(status.source, status.tag, status.count, status.cancelled)
            self.error = status.error

    def _set(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, count: int = 0, cancelled: bool = False
    ) -> None:
        self.source, self.tag, self.count, self.cancelled = source, tag, count, cancelled

    def __eq__(self, other: object) -> bool:
        names = Status.__slots__
        return isinstance(other, Status) and all(
            getattr(self, n) == getattr(other, n) for n in names
        )

    def __repr__(self) -> str:
        return f"<MPI.Status: source {self.source}, tag {self.tag}, {self.count} bytes>"

    def Get_source(self) -> int:
        return self.source

    def Set_source(self, source: int) -> None:
        self.source = source

    def Get_tag(self) -> int:
        return self.tag

    def Set_tag(self, tag: int) -> None:
        self.tag = tag

    def Get_error(self) -> int:
        return self.error

    def Set_error(self, error: int) -> None:
        self.error = error

    def Get_count(self, datatype: Datatype = BYTE) -> int:
        """UNDEFINED unless the message is a whole number of them."""
        check_type("datatype", datatype, Datatype)
        count, rest = divmod(self.count, datatype.extent)
        return UNDEFINED if rest else count

    def Get_elements(self, datatype: Datatype) -> int:
        return self.Get_count(datatype)

    def Set_elements(self, datatype: Datatype, count: int) -> None:
        self.count = count * datatype.extent

    def Is_cancelled(self) -> bool:
        return self.cancelled

    def Set_cancelled(self, flag: bool) -> None:
        self.cancelled = bool(flag)


def check_status(status: Status | None) -> None:
    if status is not None:
        check_type("status", status, Status)


def check_received(expected: int, sent: int, sender: int) -> None:
    """Takes the core's codes of the dtypes."""
    ours, theirs = mpi.DTYPES[expected], mpi.DTYPES[sent]
    if ours is not None and theirs is not None and not types_match(ours, theirs):
        raise MismatchError(
            f"rank {sender} sent {theirs}, but the receive is for {ours}. Give both the same "
            "datatype, or give one MPI.BYTE.",
            [sender],
        )


def pickled(obj: object) -> bytes:
    return pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)


def unpickle(data: Any) -> Any:
    return pickle.loads(data) if data is not None and memoryview(data).nbytes else None


@left_out("the additions of MPI 4", "Get_status_all", "Get_status_any", "Get_status_some")
class Request(Handle):
    """A call in progress. A wait, or a test that succeeds, makes it null.

    The lower-case methods also give the objects that were received.
    """

    # The fast path makes requests too, and sets just these. `_target` is a `Work`, or what a status
    # gets if there is nothing to wait for. `_receives` is the core's code for a receive's dtype,
    # mpi.OBJECT, or None.
    __slots__ = ("_receives",)

    def __init__(self, request: Self | None = None) -> None:
        super().__init__(request)
        self._receives: int | None = None if request is None else request._receives

    @classmethod
    def _started(cls, work: Work | None, receives: int | None = None) -> Self:
        """No work stands for a transfer with PROC_NULL."""
        made = cls._of(WITH_PROC_NULL if work is None else work)
        made._receives = receives
        return made

    def _is_done(self) -> bool:
        return not isinstance(work := self._target, Work) or bool(work._test())

    def _describe(self, status: Status | None) -> None:
        """It is done."""
        check_status(status)
        if status is None:
            return
        if not isinstance(work := self._target, Work):
            status._set(*work or ())
        elif self._receives is None or (found := work._status()) is None:
            status._set()
        else:
            status._set(found.group_src, found.tag, found.nbytes)

    def _finish(self, status: Status | None) -> Any:
        """Waits, and returns any object."""
        check_status(status)
        work = self._target
        try:
            if isinstance(work, Work):
                work.wait()
        except DistError:
            with _cancelling:
                if self._target is not _CANCELLED:  # by another thread
                    raise
        finally:
            if not isinstance(work, Work) or work.is_completed():
                self._describe(status)
            work, self._target = self._target, None
        if not isinstance(work, Work) or self._receives is None:
            return None
        if self._receives == mpi.OBJECT:
            return unpickle(work._take_data())
        if (found := work.status()).nbytes:
            check_received(self._receives, mpi.sent_dtype(work), found.src)
        return None

    @mpi.method(form=mpi.WAITS)
    def Wait(self, status: Status | None = None) -> bool:
        Request.wait(self, status)
        return True

    @mpi.method(form=mpi.WAITS | mpi.OBJECTS)
    def wait(self, status: Status | None = None) -> Any:
        check_type("each request", self, Request)
        return self._finish(status)

    def Test(self, status: Status | None = None) -> bool:
        return self._is_done() and self.Wait(status)

    def test(self, status: Status | None = None) -> tuple[bool, Any]:
        return (True, self.wait(status)) if self._is_done() else (False, None)

    def Get_status(self, status: Status | None = None) -> bool:
        """A test that leaves the request as it is."""
        if is_done := self._is_done():
            self._describe(status)
        return is_done

    def Cancel(self) -> None:
        """Withdraws a receive that no send has matched. Any other call goes on."""
        self._check()
        with _cancelling:
            if not isinstance(work := self._target, Work) or self._receives is None:
                return
            # MPI's ranks wait for each other at exit, so there a receive outlasts its source.
            if work._cancel() or isinstance(work.exception(), PeerLostError):
                self._target = _CANCELLED

    def Free(self) -> None:
        """The call goes on."""
        self._check()
        super().Free()

    get_status, cancel = Get_status, Cancel

    def _check(self) -> None:
        if not self:
            raise MPIError(ERR_REQUEST, "the request is null: it has been waited for, or freed")

    # ---- Several requests ----

    @staticmethod
    def Waitall(requests: Sequence["Request"], statuses: Sequence[Status] | None = None) -> bool:
        if statuses is None:
            return all(map(Request.Wait, requests))
        Request.waitall(requests, statuses)
        return True

    @staticmethod
    def waitall(requests: Sequence["Request"], statuses: Sequence[Status] | None = None) -> Any:
        if statuses is None:
            return list(map(Request.wait, requests))
        return list(map(Request.wait, requests, _enough(statuses, len(requests))))

    @staticmethod
    def Testall(requests: Sequence["Request"], statuses: Sequence[Status] | None = None) -> bool:
        return Request.testall(requests, statuses)[0]

    @staticmethod
    def testall(
        requests: Sequence["Request"], statuses: Sequence[Status] | None = None
    ) -> tuple[bool, Any]:
        if all(requests[index]._is_done() for index in _active(requests)):
            return True, Request.waitall(requests, statuses)
        return False, None

    @staticmethod
    def Waitany(requests: Sequence["Request"], status: Status | None = None) -> int:
        return Request.waitany(requests, status)[0]

    @staticmethod
    def waitany(requests: Sequence["Request"], status: Status | None = None) -> tuple[int, Any]:
        index = _await_one(requests)
        return index, (REQUEST_NULL if index == UNDEFINED else requests[index]).wait(status)

    @staticmethod
    def Testany(requests: Sequence["Request"], status: Status | None = None) -> tuple[int, bool]:
        return Request.testany(requests, status)[:2]

    @staticmethod
    def testany(
        requests: Sequence["Request"], status: Status | None = None
    ) -> tuple[int, bool, Any]:
        if not (active := _active(requests)):
            return UNDEFINED, True, REQUEST_NULL.wait(status)
        for index in active:
            if requests[index]._is_done():
                return index, True, requests[index].wait(status)
        return UNDEFINED, False, None

    @staticmethod
    def Waitsome(
        requests: Sequence["Request"], statuses: Sequence[Status] | None = None
    ) -> list[int] | None:
        return Request.waitsome(requests, statuses)[0]

    @staticmethod
    def waitsome(
        requests: Sequence["Request"], statuses: Sequence[Status] | None = None
    ) -> tuple[list[int] | None, Any]:
        _await_one(requests)
        return Request.testsome(requests, statuses)

    @staticmethod
    def Testsome(
        requests: Sequence["Request"], statuses: Sequence[Status] | None = None
    ) -> list[int] | None:
        return Request.testsome(requests, statuses)[0]

    @staticmethod
    def testsome(
        requests: Sequence["Request"], statuses: Sequence[Status] | None = None
    ) -> tuple[list[int] | None, Any]:
        if not (active := _active(requests)):
            return None, None
        done = [index for index in active if requests[index]._is_done()]
        return done, Request.waitall([requests[index] for index in done], statuses)


WITH_PROC_NULL = (PROC_NULL,)
_CANCELLED = (ANY_SOURCE, ANY_TAG, 0, True)
_cancelling = threading.RLock()  # so that a thread which it wakes finds the request marked
REQUEST_NULL = Request()


def _active(requests: Sequence[Request]) -> list[int]:
    for each in requests:
        check_type("each request", each, Request)
    return [index for index, each in enumerate(requests) if each._target is not None]


def _enough(statuses: Sequence[Status], count: int) -> list[Status | None]:
    """A list grows, as in mpi4py."""
    if isinstance(statuses, list):
        statuses += [Status() for _ in range(count - len(statuses))]
    return [*statuses, *[None] * (count - len(statuses))]


def _await_one(requests: Sequence[Request]) -> int:
    """The index of one that is done, or UNDEFINED if all are null."""
    if not (active := _active(requests)):
        return UNDEFINED
    works = [requests[index]._target for index in active]
    for index, work in zip(active, works, strict=True):
        if not isinstance(work, Work):
            return index
    try:
        found = wait_for_any(works, works[0]._owner.options.timeout_s)
        if found < 0:  # so the first ends with the error that names who is missing
            works[0]._block(1)
    except BaseException as error:
        translate(error)
        raise
    return active[max(found, 0)]
