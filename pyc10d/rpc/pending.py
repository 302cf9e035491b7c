"""The calls whose futures wait for a reply, and their deadlines."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from pyc10d import futures
from pyc10d.rpc.failures import as_runtime_error

S = TypeVar("S")

# Deadlines are found by looking at all calls, so that a finished call leaves nothing behind.
_LEAST_PAUSE_S = 0.01


class RpcFuture(futures.Future[Any]):
    def then(self, callback: Callable[[futures.Future[Any]], S]) -> futures.Future[S]:
        def guarded(done: futures.Future[Any]) -> S:
            try:
                return callback(done)
            except Exception as error:
                both = as_runtime_error(error)
                if both is error:
                    raise
                raise both.with_traceback(error.__traceback__) from error.__cause__

        child = RpcFuture()
        child._parents = (self,)
        self._react(guarded if callable(callback) else callback, child)
        return child


class PendingCall(NamedTuple):
    future: RpcFuture
    peer: int
    deadline: float
    timeout_s: float
    function: object


class PendingCalls:
    """Each operation on the dictionary is atomic, and whoever pops a call completes it."""

    def __init__(self) -> None:
        self.calls: dict[int, PendingCall] = {}
        self.next_check, self._lock = math.inf, threading.Lock()

    def check_by(self, deadline: float) -> None:
        with self._lock:
            self.next_check = min(self.next_check, deadline)

    def take_where(self, is_wanted: Callable[[PendingCall], bool]) -> list[PendingCall]:
        wanted = [key for key, call in self.calls.copy().items() if is_wanted(call)]
        return [call for key in wanted if (call := self.calls.pop(key, None))]

    def take_expired(self) -> list[PendingCall]:
        with self._lock:
            now, self.next_check = time.monotonic(), math.inf
        expired = self.take_where(lambda call: call.deadline <= now)
        soonest = min((call.deadline for call in self.calls.copy().values()), default=math.inf)
        self.check_by(max(soonest, now + _LEAST_PAUSE_S))
        return expired
