"""Results that come later, with the API of torch.futures."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import logging
import operator
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from pyc10d._blocking import before_blocking
from pyc10d._context_vars import uninterrupted
from pyc10d._timeouts import Timeout, to_seconds
from pyc10d.errors import DistTimeoutError

if TYPE_CHECKING:
    import concurrent.futures

__all__ = ["Future", "collect_all", "wait_all", "wait_any"]

T = TypeVar("T")
S = TypeVar("S")

# A callback, and the future that gets its outcome, if any does.
_Reaction = tuple[Callable[[Any], Any], "Future[Any] | None"]

# A signal that lands on another thread does not wake the main one, which alone runs the handlers.
_SIGNAL_CHECK_S = 0.1
# Ctrl-C can stop the thread that completes a future before it has woken the others.
_LONGEST_SLEEP_S = 1.0
# What a callback returns to leave its future pending.
_NOT_YET = object()

_is_done = operator.attrgetter("_done")
_log = logging.getLogger(__name__)


class Future(Generic[T]):
    """A value or an exception that is set once. Any thread may use it, and asyncio may await it."""

    # wait() first calls this with the seconds it has left, so that it can do the work itself.
    _driver: Callable[[float | None], None] | None = None
    _parents: tuple[Future[Any], ...] = ()
    _done = False
    _value: T
    _error: BaseException | None = None
    _traceback: TracebackType | None = None

    def __init__(self, *, devices: Iterable[object] | None = None) -> None:
        if devices:
            raise ValueError(f"pyc10d runs on CPUs only; leave out devices={devices!r}")
        # There is no lock, which a finalizer or a signal handler could find held by its own
        # thread. Deleting this is atomic, and gives the right to complete the future.
        self._is_open = True
        self._reactions: list[_Reaction] = []
        self._sleepers: list[Any] = []  # each has a release()

    def __repr__(self) -> str:
        outcome = "done" if self._error is None else f"failed with {self._error!r}"
        return f"<Future {outcome if self._done else 'pending'}>"

    def __reduce__(self) -> str:
        raise TypeError("a Future cannot be pickled or copied; pass the result of its wait()")

    def done(self) -> bool:
        """Whether there is a result or an exception yet."""
        return self._done

    def value(self) -> T:
        """The result of a future that is done. Raises its exception, if it has one."""
        if not self._done:
            raise RuntimeError("this future is not done yet; call wait() instead of value()")
        if self._error is not None:
            # Otherwise the traceback would grow with every raise.
            raise self._error.with_traceback(self._traceback)
        return self._value

    def wait(self, timeout: Timeout | None = None) -> T:
        """Blocks until done, and returns value(). After a timeout the future is still pending."""
        seconds = None if timeout is None else _to_seconds_or_zero(timeout)
        if not self._done:
            deadline = None if seconds is None else time.monotonic() + seconds
            self._drive(deadline)
            if not self._done and _seconds_until(deadline) != 0:
                _sleep([self], deadline)
            if not self._done:
                raise DistTimeoutError(
                    f"timed out after {seconds:g} s waiting for a future. It is still pending, "
                    "and can be waited for again."
                )
        return self.value()

    def __await__(self) -> Generator[Any, None, T]:
        if not self._done:
            import asyncio  # slow to import, and whoever awaits has it already

            loop, finished = asyncio.get_running_loop(), asyncio.Event()

            def wake(_: Future[T]) -> None:
                with contextlib.suppress(RuntimeError):  # the loop has been closed
                    loop.call_soon_threadsafe(finished.set)

            self._react(wake, None)
            yield from finished.wait().__await__()
        return self.value()

    def to_concurrent(self) -> concurrent.futures.Future[T]:
        """A future of the standard library with the same outcome, which cannot be cancelled.

        It is for `concurrent.futures.wait`, and through `asyncio.wrap_future` for `asyncio.wait`.
        """
        import concurrent.futures

        follower: concurrent.futures.Future[T] = concurrent.futures.Future()
        follower.set_running_or_notify_cancel()

        def follow(finished: Future[T]) -> None:
            if finished._error is None:
                follower.set_result(finished._value)
            else:
                follower.set_exception(finished._error)

        self._react(follow, None)
        return follower

    def then(self, callback: Callable[[Future[T]], S]) -> Future[S]:
        """A future for what `callback(self)` returns or raises once this one is done."""
        child: Future[S] = Future()
        child._parents = (self,)
        self._react(callback, child)
        return child

    def add_done_callback(self, callback: Callable[[Future[T]], object]) -> None:
        """Calls `callback(self)` once done. What it raises is logged."""
        self._react(callback, None)

    def set_result(self, result: T) -> None:
        """Completes the future with a value, and runs its callbacks."""
        self._complete(result, None)

    def set_exception(self, result: BaseException) -> None:
        """Completes the future with an exception, which `wait` and `value` then raise."""
        if not isinstance(result, BaseException):
            raise TypeError(f"set_exception takes an exception instance, not {result!r}")
        self._complete(None, result)

    def _complete(self, value: Any, error: BaseException | None) -> None:
        if reactions := self._settle(value, error):
            _run(self, reactions)

    def _settle(self, value: Any, error: BaseException | None) -> list[_Reaction]:
        """Wakes the waiters, and returns the reactions for the caller to run."""
        try:
            del self._is_open
        except AttributeError:
            raise RuntimeError(
                "this future is already done; it can be completed only once"
            ) from None
        # Python runs no signal handler before the next call.
        if error is not None:
            self._error, self._traceback = error, error.__traceback__
        self._value = value
        self._done = True
        if self._sleepers:
            for sleeper in self._sleepers.copy():
                _wake(sleeper)
        reactions = []
        while self._reactions:
            try:
                reactions.append(self._reactions.pop())
            except IndexError:  # _react has taken its own back
                break
        reactions.reverse()
        self._driver, self._parents = None, ()
        return reactions

    def _react(self, callback: Callable[[Any], Any], child: Future[Any] | None) -> None:
        if not callable(callback):
            raise TypeError(f"callback must be a function that takes the future, not {callback!r}")
        # As in asyncio, it sees the context variables of the code that added it.
        run: Callable[..., Any] = uninterrupted(contextvars.copy_context).run
        reaction = (functools.partial(run, callback), child)
        if not self._done:
            self._reactions.append(reaction)
            if not self._done:
                return
            try:
                self._reactions.remove(reaction)
            except ValueError:
                return  # the thread that has just completed the future took it
        _run(self, [reaction])

    def _drive(self, deadline: float | None) -> None:
        unvisited: list[Future[Any]] = [self]
        seen: set[Future[Any]] = set()
        while unvisited and not self._done:
            future = unvisited.pop()
            if not future._done and future not in seen:
                seen.add(future)
                if (driver := future._driver) is not None:
                    driver(_seconds_until(deadline))
                unvisited += future._parents[::-1]


@contextlib.contextmanager
def _waking(sleeper: Any, futures: Sequence[Future[Any]]) -> Iterator[None]:
    """Within the block, each future that is done calls `sleeper.release()`."""
    try:
        for future in futures:
            future._sleepers.append(sleeper)
        if any(map(_is_done, futures)):
            _wake(sleeper)
        yield
    finally:
        _forget(sleeper, futures)


def _forget(sleeper: Any, futures: Sequence[Future[Any]]) -> None:
    for future in futures:
        if sleeper in future._sleepers:
            future._sleepers.remove(sleeper)


def _wake(sleeper: Any) -> None:
    try:  # noqa: SIM105  every reply of RPC comes through here
        sleeper.release()
    except RuntimeError:  # a lock that another of its futures has released
        pass


def _sleep(futures: Sequence[Future[Any]], deadline: float | None) -> None:
    """Until one of them is done."""
    before_blocking()
    is_main = threading.current_thread() is threading.main_thread()
    longest_s = _SIGNAL_CHECK_S if is_main else _LONGEST_SLEEP_S
    sleeper = threading.Lock()
    sleeper.acquire()
    try:
        for future in futures:
            future._sleepers.append(sleeper)
        while not any(map(_is_done, futures)) and (left_s := _seconds_until(deadline)) != 0:
            sleeper.acquire(timeout=longest_s if left_s is None else min(left_s, longest_s))
    finally:
        _forget(sleeper, futures)


def _to_seconds_or_zero(timeout: Timeout) -> float:
    return 0.0 if timeout in (0, timedelta(0)) else to_seconds(timeout)


def _seconds_until(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0.0)


def _run(finished: Future[Any], reactions: list[_Reaction]) -> None:
    """Depth first as recursion would go, but on a list, so that a chain may have any length."""
    unrun = [(finished, reaction) for reaction in reversed(reactions)]
    interruption: BaseException | None = None
    while unrun:
        future, (callback, child) = unrun.pop()
        value, error = None, None
        try:
            value = callback(future)
        except BaseException as raised:
            error = raised
            sources = (future,) if child is None else child._parents
            # A Ctrl-C that is only passed on from a future has interrupted its thread already.
            if isinstance(raised, KeyboardInterrupt) and all(
                raised is not f._error for f in sources
            ):
                interruption = raised
            elif child is None:
                _log.exception("a future's callback %r raised", callback)
        if child is not None and value is not _NOT_YET:
            try:
                unrun += [(child, reaction) for reaction in reversed(child._settle(value, error))]
            except RuntimeError:
                _log.exception("the outcome of a future's callback %r is dropped", callback)
    if interruption is not None:
        raise interruption


def _is_instance(candidate: object, module: str) -> bool:
    """Nobody can hold a future from a module that has not been imported."""
    return isinstance(candidate, getattr(sys.modules.get(module), "Future", ()))


def _adopt(future: Any) -> Future[Any]:
    """One of ours as it is, or one of ours that follows torch's or concurrent.futures'."""
    if isinstance(future, Future):
        return future
    if _is_instance(future, "concurrent.futures"):
        getter = "result"
    elif _is_instance(future, "torch._C"):
        getter = "wait"
    else:
        raise TypeError(
            "expected a Future of pyc10d, torch or concurrent.futures, not "
            f"{type(future).__name__}. For a Work, pass its get_future()."
        )
    adopted: Future[Any] = Future()

    def follow(finished: Any) -> None:
        if getter == "result" and not finished.cancelled() and finished.exception() is not None:
            adopted.set_exception(finished.exception())  # raising it would make a cycle
            return
        try:
            value = getattr(finished, getter)()
        except BaseException as error:
            adopted.set_exception(error)
        else:
            adopted.set_result(value)

    future.add_done_callback(follow)
    return adopted


def collect_all(futures: Iterable[Any]) -> Future[list[Future[Any]]]:
    """A future for the list of `futures`, once all are done. It fails as soon as one does."""
    members = [_adopt(future) for future in futures]
    collected: Future[list[Future[Any]]] = Future()
    collected._parents = tuple(members)
    successes, outcomes = itertools.count(1), itertools.count()

    def count(member: Future[Any]) -> object:
        if (member._error is None and next(successes) < len(members)) or next(outcomes):
            return _NOT_YET
        member.value()
        return members

    if not members:
        collected.set_result(members)
    for member in members:
        member._react(count, collected)
    return collected


def wait_all(futures: Iterable[Any]) -> list[Any]:
    """Waits for all, and returns their values or raises the first exception to come."""
    return [future.value() for future in collect_all(futures).wait()]


def wait_any(items: Iterable[Any], timeout: Timeout | None = None) -> int:
    """Waits until one of the works or futures is done, well or badly, and returns its index.

    Neither a timeout nor Ctrl-C ends any of them. Without a timeout, works have their group's.

    Raises:
        DistTimeoutError: None was done in time.
    """
    seconds = None if timeout is None else _to_seconds_or_zero(timeout)
    members = [each if hasattr(each, "_wait_for_any") else _adopt(each) for each in items]
    if not members:
        raise ValueError("wait_any needs at least one work or future")
    futures = [each for each in members if isinstance(each, Future)]
    works: list[Any] = [each for each in members if not isinstance(each, Future)]
    if not futures:
        if (first := works[0]._wait_for_any(works, futures, seconds)) >= 0:
            return int(first)
    elif works:
        works[0]._wait_for_any(works, futures, seconds)
    elif seconds != 0 and not any(map(_is_done, futures)):
        _sleep(futures, None if seconds is None else time.monotonic() + seconds)
    for index, each in enumerate(members):
        if each._done if isinstance(each, Future) else each.is_completed():
            return index
    patience = "the group's timeout" if seconds is None else f"{seconds:g} s"
    raise DistTimeoutError(
        f"timed out after {patience} waiting for any of {len(members)} works or futures. They are "
        "still pending, and can be waited for again."
    )
