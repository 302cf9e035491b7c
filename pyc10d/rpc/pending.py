"""The calls whose futures wait for a reply, and their deadlines."""

import collections
import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from pyc10d import futures
from pyc10d.rpc.failures import as_runtime_error

S = TypeVar("S")

# The deadlines of finished calls are cleared out once they are this many more than the others.
_SPARE_DEADLINES = 64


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


@dataclass(slots=True)
class PendingCall:
    future: RpcFuture
    peer: int
    deadline: float
    timeout_s: float
    function: object


class PendingCalls:
    """A caller adds to `calls` and `unsorted`, atomically, and the reply thread does the rest.

    If the deadline is before `next_check`, the caller must then wake that thread.
    """

    def __init__(self) -> None:
        self.calls: dict[int, PendingCall] = {}
        self.unsorted: collections.deque[int] = collections.deque()
        self.next_check = 0.0
        self._deadlines: list[tuple[float, int]] = []  # a heap

    def expired(self, now: float, latest_check: float) -> list[int]:
        calls, deadlines, found = self.calls, self._deadlines, []
        self.next_check = math.inf  # so that a caller who comes meanwhile wakes this thread again
        for _ in range(len(self.unsorted)):
            if call := calls.get(call_id := self.unsorted.popleft()):
                heapq.heappush(deadlines, (call.deadline, call_id))
        if len(deadlines) > 2 * len(calls) + _SPARE_DEADLINES:
            deadlines[:] = [each for each in deadlines if each[1] in calls]
            heapq.heapify(deadlines)
        while deadlines and (deadlines[0][0] <= now or deadlines[0][1] not in calls):
            found.append(heapq.heappop(deadlines)[1])
        self.next_check = min(deadlines[0][0], latest_check) if deadlines else latest_check
        return found
