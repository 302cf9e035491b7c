"""Calls a function for a remote caller, whichever way it gives its result."""

import functools
import threading
from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import Any

from pyc10d import futures
from pyc10d._blocking import start_in_empty_context
from pyc10d.rpc.failures import RemoteError

Outcome = Callable[[Any, BaseException | None], None]


class Later:
    """A result that comes with a future. `then` makes the real one from the future's value."""

    def __init__(
        self, future: futures.Future[Any], then: Callable[[Any], Any] | None = None
    ) -> None:
        self.future, self.then = future, then


class Early(functools.partial[None]):
    """The result of some work, which reports it once to the Outcome that it gets, and may go on."""


class _Loop:
    """Runs the `async def` functions. Its thread starts with the first."""

    def __init__(self) -> None:
        # Of two threads that start a loop at once, the first to append wins.
        self._started: list[tuple[Any, threading.Thread]] = []

    def submit(self, coroutine: Coroutine[Any, Any, Any]) -> futures.Future[Any]:
        import asyncio

        if not (started := self._started):
            loop = asyncio.new_event_loop()
            thread = threading.Thread(target=loop.run_forever, name="pyc10d asyncio", daemon=True)
            try:
                start_in_empty_context(thread)
            except BaseException:
                loop.close()
                coroutine.close()
                raise
            started.append((loop, thread))
        return futures._adopt(asyncio.run_coroutine_threadsafe(_guarded(coroutine), started[0][0]))

    def forget(self) -> None:
        self._started = []

    def stop(self, timeout_s: float) -> None:
        started, self._started = self._started, []
        for loop, thread in started:
            loop.call_soon_threadsafe(loop.stop)
            if thread is not threading.current_thread():
                thread.join(timeout_s)
            if not thread.is_alive():
                loop.close()


async def _guarded(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """asyncio would let these two end the loop."""
    try:
        return await coroutine
    except (SystemExit, KeyboardInterrupt) as error:
        raise RemoteError(f"the function raised {error!r}") from error


loop = _Loop()


def call(function: Any, args: Any, kwargs: Any) -> Any:
    """The result, or a Later."""
    result = function(*args, **kwargs)
    if type(result) is CoroutineType:
        return Later(loop.submit(result))
    if getattr(getattr(function, "func", function), "_returns_future", False) is not True:
        return result
    try:
        return Later(futures._adopt(result))
    except TypeError:
        raise RemoteError(
            f"{getattr(function, '__qualname__', function)} is decorated with async_execution, so "
            f"it must return a Future, not {type(result).__name__}"
        ) from None


def deliver(result: Any, outcome: Outcome) -> None:
    """Holds no thread while a Later is pending."""
    if type(result) is Early:
        result(outcome)
        return
    if type(result) is not Later:
        outcome(result, None)
        return
    then = result.then

    def resume(done: futures.Future[Any]) -> None:
        if done._error is not None:  # raising it would tie this frame into its traceback
            outcome(None, done._error)
            return
        try:
            value = done.value() if then is None else then(done.value())
        except BaseException as error:
            outcome(None, error)
        else:
            deliver(value, outcome)

    result.future.add_done_callback(resume)
