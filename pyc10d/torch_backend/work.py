"""A call's Work and future, as torch's types."""

import atexit
import itertools
import sys
import threading
import time
import traceback
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join

from pyc10d import futures
from pyc10d._blocking import before_blocking
from pyc10d.group.work import Work
from pyc10d.torch_backend.untraced import untraced

_EXIT_PATIENCE_S = 5.0
# Join is three frames above the group; the rest is for wrappers, such as a profiler's.
_JOIN_DEPTH = 8


class _HookOrder(threading.local):
    """Keeps the collectives of DistributedDataParallel's hooks in one order on all ranks.

    A hook's callback may start collectives, as PowerSGD's does, while backward goes on to the next
    bucket and starts its own. So within backward, a call waits for the earlier callbacks.
    """

    def __init__(self) -> None:
        self.unfinished: list[futures.Future[None]] = []


_hooks = _HookOrder()


def _is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def await_earlier_hooks() -> None:
    if _hooks.unfinished:
        earlier, _hooks.unfinished = _hooks.unfinished, []
        if _is_in_backward():
            futures.wait_all(earlier)


def _value(done: Any) -> Any:
    return done.value()


def is_for_join() -> bool:
    """Whether torch's Join is counting the ranks that still have data.

    It hands that Work to C++ and drops it. What is then left of a Python subclass waits for ever.
    """
    frames = itertools.islice(traceback.walk_stack(sys._getframe(1)), _JOIN_DEPTH)
    return any(frame.f_code is Join.notify_join_context.__code__ for frame, _ in frames)


@untraced
class TorchWork(dist.Work):
    """`work` is None for a call that has ended well already."""

    def __init__(
        self, work: Work | None, outputs: list[Any], timeout: timedelta | None = None
    ) -> None:
        super().__init__()
        self._work, self._outputs, self._timeout = work, outputs, timeout
        self._future: Any = None
        self._has_succeeded = False

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if self._work is not None:
            self._work.wait(timeout or self._timeout)
            # torch's programs count on the future being done once its work has been waited for.
            if self._future is not None and not self._future.done():
                before_blocking()
                self._future.wait()
        self._has_succeeded = True
        return True

    def synchronize(self) -> None:
        """There are no streams on a CPU."""

    def is_completed(self) -> bool:
        return self._work is None or self._work.is_completed()

    def is_success(self) -> bool:
        return self._work is None or self._work.is_success()

    def exception(self) -> Any:
        return self._work and self._work.exception()

    def result(self) -> list[Any]:
        self.wait()
        return self._outputs

    def _source_rank(self) -> int:
        if self._work is None:
            raise ValueError("only the work of irecv has a source rank")
        return self._work.source_rank()

    source_rank = _source_rank

    def get_future(self) -> Any:
        if self._future is not None:
            return self._future
        source: Any = torch.futures.Future()
        if self._work is None or self._has_succeeded:
            source.set_result(self._outputs)
            self._future = source
            return source
        # set_exception only stores a value that Python raises, and DistributedDataParallel would
        # crash on it. What a callback raises is an error to C++ as well.
        self._future, outputs = source.then(_value), self._outputs

        def complete(done: futures.Future[Any]) -> None:
            if done._error is None:
                source.set_result(outputs)
            elif isinstance(done._error, Exception):
                source.set_exception(done._error)
            else:
                source.set_exception(RuntimeError(f"the call was interrupted by {done._error!r}"))

        # If this is a callback, it may now wait where the thread that runs it cannot be replaced.
        before_blocking()
        completed = self._work.get_future().then(complete)
        # The engine's own reducer adds no callbacks, and need never be held up.
        if _is_in_backward() and sys._getframe(1).f_code.co_name != "_engine_run_backward":
            _hooks.unfinished.append(completed)
        return self._future

    def as_native(self) -> Any:
        """A Work that needs no Python object. Only its future tells of an error."""
        bindings: Any = torch._C._distributed_c10d
        return bindings._create_work_from_future(self.get_future())


@atexit.register
def _let_threads_leave_torch() -> None:
    """The interpreter's end would abort one that is still inside. The groups are closed by now."""
    deadline = time.monotonic() + _EXIT_PATIENCE_S
    for thread in threading.enumerate():
        if thread.name in ("pyc10d futures", "pyc10d routines"):
            thread.join(max(deadline - time.monotonic(), 0))
