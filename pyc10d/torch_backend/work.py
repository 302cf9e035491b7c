"""A call's Work and future, as torch's types."""

import sys
import threading
from datetime import timedelta
from types import CodeType, FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join

from pyc10d import futures
from pyc10d._blocking import before_blocking
from pyc10d.group.work import Work
from pyc10d.torch_backend.arguments import tensors_in
from pyc10d.torch_backend.untraced import untraced

_torch: Any = torch._C
# About what it costs to have another thread complete a future. A call gets that long to end first,
# but for those in backward, which has better things to do.
_HAND_OVER_NS = 250_000
# Join is a few frames above the adapter; the rest is for wrappers, such as a profiler's.
_JOIN_DEPTH = 8
_JOIN = Join.notify_join_context.__code__


def _is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


class _HookOrder(threading.local):
    """Keeps the collectives of DistributedDataParallel's hooks in one order on all ranks.

    A hook's callback may start collectives, as PowerSGD's does, while backward goes on to the next
    bucket and starts its own. So within backward, a call waits for the earlier callbacks.
    """

    def __init__(self) -> None:
        self.unfinished: list[futures.Future[None]] = []

    def await_earlier(self) -> None:
        earlier, self.unfinished = self.unfinished, []
        if _is_in_backward():
            futures.wait_all(earlier)


hook_order = _HookOrder()


def _value(done: Any) -> Any:
    return done.value()


def _callers(depth: int) -> list[CodeType]:
    """Of the function that calls this, innermost first. Torch's own threads may have none."""
    frame = sys._getframe(1).f_back
    codes: list[CodeType] = []
    while frame is not None and len(codes) < depth:
        codes.append(frame.f_code)
        frame = frame.f_back
    return codes


def is_for_join() -> bool:
    """Whether torch's Join is counting the ranks that still have data.

    It hands that Work to C++ and drops it. What is then left of a Python subclass waits for ever.
    """
    return any(code is _JOIN for code in _callers(_JOIN_DEPTH))


def _succeeds_soon(work: Work, is_in_backward: bool) -> bool:
    if not work._owner.callbacks.is_idle:  # its callbacks must come after the earlier ones
        return False
    try:
        is_done = work._test() or (not is_in_backward and work._try_for(_HAND_OVER_NS))
        return is_done and work.wait()
    except Exception:  # the future will have it
        return False


def _notice_waits(_: FrameType, event: str, function: Any) -> None:
    """A profile function. Torch's futures wait in C++, where nothing else would tell us."""
    if event == "c_call" and function.__name__ == "wait":
        before_blocking()


@untraced
class TorchWork(dist.Work):
    """`wrap` makes them, since an `__init__` in Python would be a tenth of a small call."""

    _work: Work | None  # None for a call that has ended well already
    _outputs: Any  # a tensor, or lists of them
    _timeout: timedelta | None
    _future: Any = None
    _has_succeeded = False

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
        return tensors_in(self._outputs)

    def _source_rank(self) -> int:
        if self._work is None:
            raise ValueError("only the work of irecv has a source rank")
        return self._work.source_rank()

    source_rank = _source_rank

    def get_future(self) -> Any:
        if self._future is not None:
            return self._future
        work, is_in_backward = self._work, _is_in_backward()
        # The engine's own reducer, which adds no callbacks in Python.
        is_reducer = is_in_backward and all(
            code.co_name == "_engine_run_backward" for code in _callers(1)
        )
        outputs = tensors_in(self._outputs)
        if is_reducer and outputs and outputs[0].dtype is torch.float16:
            # Its built-in FP16 hook needs a C++ list, which Python can put only in a future that
            # is complete from the start.
            self.wait()
            self._future = _torch.fork(lambda: outputs)
        elif work is None or self._has_succeeded or _succeeds_soon(work, is_in_backward):
            future = _torch.Future([])
            future.set_result(outputs)
            self._future = future
        else:
            self._future = self._future_of(work, outputs, is_reducer)
        return self._future

    def _future_of(self, work: Work, outputs: list[Any], is_reducer: bool) -> Any:
        source: Any = torch.futures.Future()
        # set_exception only stores a value that Python raises, and DistributedDataParallel would
        # crash on it. What a callback raises is an error to C++ as well.
        future = source.then(_value)

        def complete(done: futures.Future[Any]) -> None:
            profile = sys.getprofile()
            try:
                if profile is None and not is_reducer:
                    sys.setprofile(_notice_waits)
                if done._error is None:
                    source.set_result(outputs)
                elif isinstance(done._error, Exception):
                    source.set_exception(done._error)
                else:
                    source.set_exception(RuntimeError(f"it was interrupted by {done._error!r}"))
            finally:
                if profile is None:
                    sys.setprofile(None)

        # If this is a callback, it may now wait where the thread that runs it cannot be replaced.
        before_blocking()
        completed = work.get_future().then(complete)
        if _is_in_backward() and not is_reducer:
            hook_order.unfinished.append(completed)
        return future

    def boxed(self) -> Any:
        """The box may outlive this object."""
        return self.as_native().boxed()

    def as_native(self) -> Any:
        """A Work that needs no Python object. Only its future tells of an error."""
        return _torch._distributed_c10d._create_work_from_future(self.get_future())


def wrap(work: Work | None, outputs: Any, timeout: timedelta | None) -> TorchWork:
    made = TorchWork()
    made._work, made._outputs, made._timeout = work, outputs, timeout
    return made


@untraced
class EndedWork:
    """That of a blocking call from Python. It is far cheaper to make than torch's class."""

    __slots__ = ("outputs",)
    outputs: Any

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(wrap(None, object.__getattribute__(self, "outputs"), None), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return TorchWork
