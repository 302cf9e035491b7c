"""Work of the core that is in progress, and the completion queues that report its end."""

import contextlib
import itertools
import logging
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from pyc10d._blocking import before_blocking
from pyc10d._native import _core
from pyc10d._native._core import ffi, lib
from pyc10d._native.status import check, last_error, raise_last_error
from pyc10d._timeouts import Timeout, to_seconds

# How many of the oldest requests each new one looks at.
_SWEPT = 8


def _uses_cffi_alone() -> bool:
    choice = os.environ.get("PYC10D_BINDING", "").strip().lower()
    if choice not in ("", "auto", "cffi"):
        raise ValueError(f"PYC10D_BINDING must be 'auto' or 'cffi', not {choice!r}")
    return choice == "cffi"


USES_CFFI_ALONE = _uses_cffi_alone()


def nanoseconds(seconds: float | None) -> int:
    return 0 if seconds is None else max(1, int(seconds * 1e9))


def address_of(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def log_stalls_after(seconds: float) -> None:
    """Zero for never."""
    lib.pyc_keep_stall_reports(int(min(seconds, 1e9) * 1e9))


def _log_stall(text: bytes) -> None:
    with contextlib.suppress(Exception):  # a broken handler is no reason to end the call
        logging.getLogger("pyc10d").warning("%s", text.decode(errors="replace"))


def _log_stalls() -> None:
    text = ffi.new("char[]", lib.PYC_ERROR_MESSAGE_BYTES)
    while lib.pyc_take_stall_report(text):
        _log_stall(ffi.string(text))


class Status(NamedTuple):
    """What a receive has taken, or a probe has found.

    Attributes:
        src: The sender's rank in the default group.
        group_src: Its rank in the group of the call.
        tag: The tag that it gave.
        size: The number of elements that it sent. An object's are its bytes.
        nbytes: Their length in bytes.
    """

    src: int
    group_src: int
    tag: int
    size: int
    nbytes: int


class _CffiRequest:
    """What request.c offers, through cffi alone."""

    _pending: dict["_CffiRequest", None] = {}  # noqa: RUF012
    _output: Any = None
    _held: object = None
    _error: BaseException | None = None
    _on_end: Callable[[], None] | None = None
    _timeout_ns: Callable[[Timeout | None], int]
    _raise_error: Callable[[], None]

    def __init__(self, owner: Any) -> None:
        self._owner, self._work = owner, ffi.new("pyc_work **")
        self._slot = address_of(self._work)
        with contextlib.suppress(RuntimeError):  # another thread has changed them
            for each in list(itertools.islice(self._pending, _SWEPT)):
                if self._pending.pop(each, False) is None:
                    self._pending[each] = None
                    each.is_completed()
        self._pending[self] = None

    def __del__(self, free: Any = lib.pyc_work_free) -> None:
        if "_work" in vars(self):
            free(self._work[0])

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"cannot pickle or copy a {type(self).__name__}")

    def is_completed(self) -> bool:
        """Whether it has ended, well or badly. Never blocks."""
        if not (self._work[0] and lib.pyc_work_is_done(self._work[0])):
            _log_stalls()
            return False
        if self._pending.pop(self, False) is None and self._on_end is not None:
            self._on_end()
        return True

    def wait(self, timeout: Timeout | None = None) -> bool:
        """Blocks until it has ended, and raises its error if it has one."""
        timeout_ns = self._timeout_ns(timeout)
        if not self.is_completed():
            before_blocking()
            self._block(timeout_ns)
        self._raise_error()
        return True

    def _test(self) -> bool:
        """`is_completed`, after making what progress there is to make."""
        lib.pyc_work_test(self._work[0])
        return self.is_completed()

    def _status(self) -> Status | None:
        """Of a receive that is done; None if it found nothing."""
        sent = lib.pyc_work_envelope(self._work[0])
        if sent.peer == lib.PYC_ANY_RANK:
            return None
        return Status(self._owner.names[sent.peer], sent.peer, sent.tag, sent.count, sent.bytes)

    def _take_data(self) -> Any:
        """What a receive that is done has allocated, as a writable buffer; then None."""
        size = lib.pyc_work_envelope(self._work[0]).bytes
        data = lib.pyc_work_take_data(self._work[0])
        return ffi.buffer(ffi.gc(data, lib.pyc_python_free, size), size) if data else None

    def _reserve(self, group_address: int) -> None:
        try:
            check(lib.pyc_group_reserve(ffi.cast("pyc_group *", group_address), self._work))
        finally:
            self._discard()

    def _discard(self) -> None:
        """If it has not started, it never will. Then nothing need keep it alive."""
        if not self._work[0]:
            self._pending.pop(self, None)

    def _release(self, collective: int) -> None:
        """If it has made no call, it counts as that collective, refused."""
        try:
            if work := self._work[0]:
                lib.pyc_reservation_release(work, collective)
        except MemoryError:  # all later calls would wait for it, so it gets a second try
            if work := self._work[0]:
                lib.pyc_reservation_release(work, collective)

    def _block(self, timeout_ns: int) -> None:
        wait = ffi.new("pyc_wait *", [timeout_ns])
        try:
            while (result := lib.pyc_work_progress(self._work[0], wait)) == lib.PYC_WAIT_AGAIN:
                _log_stalls()
        except BaseException:
            lib.pyc_work_interrupt(self._work[0], wait)
            raise
        if result == lib.PYC_WAIT_REFUSED:
            raise_last_error()
        self.is_completed()


if TYPE_CHECKING or USES_CFFI_ALONE:  # noqa: SIM108  mypy needs the statement
    _Base = _CffiRequest
else:
    _Base = _core.Request


class Request(_Base):
    """It lives, with `_output` and `_held`, until it is seen to be done.

    The layers above use the private members, which users of `Work` must not see.
    """

    _was_seen = False

    @property
    def _place(self) -> Any:
        """Where the core puts the pyc_work as it starts."""
        return ffi.cast("pyc_work **", self._slot)

    def _start(self, function: Callable[..., int], *arguments: object) -> None:
        """By a function of the core whose last parameter is the place."""
        try:
            check(function(*arguments, self._place))
        except BaseException:
            self._discard()
            raise

    @property
    def _address(self) -> int:
        return address_of(self._place[0])

    @staticmethod
    def _timeout_ns(timeout: Timeout | None) -> int:
        is_none = timeout is None or timeout in (0, timedelta(0))
        return 0 if is_none else nanoseconds(to_seconds(timeout))

    def _take_error(self) -> BaseException | None:
        """Of one that is done. The program has then seen it."""
        self._was_seen = True
        if self._error is None and lib.pyc_work_wait(self._place[0], 0) != lib.PYC_OK:
            self._error = last_error()
        return self._error

    def _raise_error(self) -> None:
        if (error := self._take_error()) is not None:
            raise error

    def _try_for(self, limit_ns: int) -> bool:
        """Whether it has ended after about that long at most. Running out of time is no error."""
        return bool(lib.pyc_work_try_for(self._place[0], limit_ns))

    def _peer(self) -> int:
        return int(lib.pyc_work_peer(self._place[0]))

    def _is_receive(self) -> bool:
        return bool(lib.pyc_work_role(self._place[0]) == lib.PYC_WORK_RECEIVE)

    def _is_background(self, only_routines: bool) -> bool:
        """False for a blocking call, which another thread may be in."""
        role = lib.pyc_work_role(self._place[0])
        if role == lib.PYC_WORK_RESERVATION:
            return type(self) is not Request
        return not only_routines and bool(lib.pyc_work_is_background(self._place[0]))

    def _cancel(self) -> bool:
        """Ends a receive that no send has matched, and says whether it was one."""
        return bool(lib.pyc_work_cancel(self._place[0]))

    def _interrupt(self) -> None:
        """Breaks the group, and returns once the arrays are free."""
        lib.pyc_work_interrupt(self._place[0], ffi.new("pyc_wait *"))


def pending_requests() -> list[Any]:
    if USES_CFFI_ALONE:
        return [each for each in list(_CffiRequest._pending) if each._work[0]]
    return _core.pending_requests()


class WaitForAny:
    """A wait for the first of several requests, which another thread may cut short."""

    def __init__(self, timeout_s: float, may_be_woken: bool = True) -> None:
        self._wait = ffi.new("pyc_any_wait *", [[nanoseconds(timeout_s)], may_be_woken])

    def release(self) -> None:
        lib.pyc_any_wait_wake(self._wait)

    def run(self, requests: Sequence[Request]) -> int:
        """The index of one that is done, or -1. However it ends, the requests go on."""
        works = ffi.new("pyc_work *[]", [each._place[0] for each in requests])
        before_blocking()
        while True:
            index: int = lib.pyc_work_progress_any(works, len(works), self._wait)
            if index != lib.PYC_ANY_WAIT_AGAIN:
                return index
            _log_stalls()


def wait_for_any(requests: Sequence[Request], timeout_s: float) -> int:
    """The same, where nothing cuts it short."""
    if USES_CFFI_ALONE:
        return WaitForAny(timeout_s, may_be_woken=False).run(requests)
    return _core.first_to_end(tuple(requests), nanoseconds(timeout_s))


def set_work_type(work_type: type[Request]) -> None:
    """Of what the entries return."""
    _core.configure_requests(work_type, raise_last_error, before_blocking, _log_stall, Status)


class CompletionQueue:
    """Tells one thread which watched requests have ended."""

    def __init__(self) -> None:
        created = ffi.new("pyc_completion_queue **")
        check(lib.pyc_completion_queue_create(created))
        self._pointer = ffi.gc(created[0], lib.pyc_completion_queue_free)

    def watch(self, request: Request) -> None:
        lib.pyc_completion_queue_watch(self._pointer, request._place[0])

    def take(self, timeout_s: float) -> int:
        """The address of a request, or 0."""
        address = address_of(lib.pyc_completion_queue_take(self._pointer, nanoseconds(timeout_s)))
        if not address:
            _log_stalls()
        return address


set_work_type(Request)
