"""A group as the library's own layers use it. Its ranks count within the group.

The core orders single calls itself. A routine is several calls with Python between them. It takes
a reservation, one place in that order, in which it makes its calls.
"""

import contextlib
import functools
import math
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from pyc10d._blocking import before_blocking, start_in_empty_context
from pyc10d._native import (
    ALLOCATE,
    CALLS,
    COLLECTIVES,
    Arguments,
    Array,
    Context,
    Group,
    GroupOptions,
    Request,
    entry_for_any_call,
    nanoseconds,
    pending_requests,
)
from pyc10d.errors import DistBackendError, DistError, MismatchError, PeerLostError
from pyc10d.group import arguments
from pyc10d.group.callbacks import CallbackThread
from pyc10d.group.work import Work
from pyc10d.reduce_op import ReduceOp

T = TypeVar("T")
# `Communicator.call`, within a reservation.
Caller = Callable[..., Any]
_REENTERED = (
    "a signal handler, a finalizer or a custom op made a call on a group, or waited for its "
    "future, while interrupting another call on it. Set a flag there, and do that afterwards."
)


class _RoutineThread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="pyc10d routines", daemon=True)
        self.routines: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def run(self) -> None:
        while routine := self.routines.get():
            routine()
            del routine


class Communicator(Group):
    def __init__(self, context: Context, options: GroupOptions) -> None:
        self.callbacks = CallbackThread()
        self.exclusion: Exception | None = None  # why it can never be shrunk
        self._routine_thread: _RoutineThread | None = None
        self._is_starting = False  # under the lock below
        self._order = threading.RLock()  # keeps the queue in the order of the reservations
        self._threads_in_routines: dict[object, int] = {}
        self._mismatched: Work | None = None
        super().__init__(context, options)

    # ---- Single calls ----

    @entry_for_any_call
    def call(
        self,
        name: str,
        output: Any = None,
        input: Any = None,
        peer: int | None = 0,
        op: ReduceOp = ReduceOp.SUM,
        async_op: bool = False,
        *,
        algorithm: object = "auto",
        tag: int | None = 0,
        source: int | None = None,
        recv_tag: int | None = 0,
        flags: int = 0,
        output_split_sizes: Sequence[int] | None = None,
        input_split_sizes: Sequence[int] | None = None,
        timeout_s: float | None = None,
        intent: int = 0,
        label: bytes = b"",
        dtype: int | None = None,
        reservation: Request | None = None,
    ) -> Any:
        """Makes the call of that row of the core's table, with a built-in op.

        Args:
            peer: The root, or the other end of a transfer; None for any.
            tag: None for any. Negative ones are the library's own, and match only themselves.
            source: With `recv_tag`, the same two for the receive of a sendrecv.
            flags: Of a transfer, beside those of its row.
            intent: What a layer above makes the call for, which words its errors.
            label: At most 8 bytes, on which the ranks must agree too.
            dtype: The core's code for what a lone output's integers stand for.

        Returns:
            A `Work` if it is in the background, and the sender after a plain receive. Any other
            receive gives its `Status`, after its buffer if it allocates one. Otherwise None.
        """
        spec, splits = CALLS[name], (output_split_sizes, input_split_sizes)
        given = self._arguments(name, output, input, peer, op, algorithm, splits)
        given.set_options(async_op, nanoseconds(timeout_s), intent, label, dtype)
        given.set_matching(tag, source, recv_tag, flags)
        work = Work(self)
        work._output = list(output) if isinstance(output, list) else output
        if not (async_op or spec.is_background or spec.collective):
            before_blocking()
        try:
            self.submit(work, given, reservation)
            if async_op or spec.is_background:
                return work
            work._block(0)
        except BaseException:  # perhaps a signal handler's, between the start and the wait
            if work._address and not work.is_completed():
                work._interrupt()
            raise
        work._raise_error()
        flags |= spec.flags
        if not (spec.source or (spec.is_receive and flags)):
            return work._peer() if spec.is_receive else None
        status = work._status()
        return (work._take_data(), status) if status and flags & ALLOCATE else status

    def check(
        self,
        name: str,
        output: Any = None,
        input: Any = None,
        peer: int | None = 0,
        op: ReduceOp = ReduceOp.SUM,
        algorithm: object = "auto",
    ) -> None:
        """Raises what the call would for bad arguments. The op may be a custom one."""
        self.check_arguments(self._arguments(name, output, input, peer, op, algorithm))

    def _arguments(
        self,
        name: str,
        output: Any,
        input: Any,
        peer: int | None,
        op: ReduceOp,
        algorithm: object,
        splits: Sequence[Sequence[int] | None] = (None, None),
    ) -> Arguments:
        spec, is_root = CALLS[name], peer == self.rank

        def tensors(parameter: str, is_list: bool, value: Any) -> Sequence[Any]:
            if not parameter or (is_list and value is None and spec.peer and not is_root):
                return []
            return arguments.blocks(parameter, value, self.size) if is_list else [value]

        given = Arguments(spec, peer, op, algorithm)
        given.add_input(tensors(spec.input, spec.input_is_list, input), splits[1])
        outputs = tensors(spec.output, spec.output_is_list, output)
        given.add_output(outputs, splits[0], spec.writes(is_root))
        return given

    def shared_empty(self, shape: Any, dtype: Any, is_inherited: bool = True) -> Array:
        """`is_inherited` says whether a forked child gets a copy of it."""
        with self.counting("all_reduce"):
            shape, dtype = arguments.array_layout(shape, dtype)
            memory = self.share_array(math.prod(shape) * dtype.itemsize, is_inherited)
        return np.ndarray(shape, dtype, memory)

    # ---- Routines ----

    def run(self, collective: str, routine: Callable[[Caller], T], intent: int = 0) -> T:
        """Runs a routine on this thread. Errors name its calls by the `intent`."""
        reservation = Request(self)
        try:
            self._threads_in_routines[reservation] = threading.get_ident()
            reservation._reserve(self.address)
            return self._run_in(reservation, routine, intent)
        finally:
            try:  # a signal handler may raise after any call
                reservation._release(COLLECTIVES[collective])
            finally:
                self._threads_in_routines.pop(reservation, None)

    def _run_in(self, reservation: Request, routine: Callable[[Caller], T], intent: int) -> T:
        try:
            return routine(functools.partial(self.call, reservation=reservation, intent=intent))
        except DistError:
            raise  # the group is broken, or all ranks have agreed on it
        except BaseException as error:
            kind = DistBackendError if isinstance(error, MemoryError) else PeerLostError
            self.abort(kind, f"{type(error).__name__} in the middle of a call.")
            raise

    def start(
        self, collective: str, routine: Callable[[Caller], object], outputs: Any, intent: int = 0
    ) -> Work:
        """Runs a routine on the group's thread for them."""
        work = Work(self)
        work._output = outputs

        def run() -> None:
            try:
                self._run_in(work, routine, intent)
            except BaseException as error:
                work._error = error
                if isinstance(error, MismatchError) and self._mismatched is None:
                    self._mismatched = work
            finally:
                work._release(COLLECTIVES[collective])

        # Before the reservation, behind which a finalizer on the new thread could wait.
        thread = self._thread_for_routines()
        with self._order:
            if self._is_starting:
                raise DistError(_REENTERED)
            try:
                self._is_starting = True
                work._reserve(self.address)
                thread.routines.put(run)
                self.pass_reservation(work, thread.ident or 0)
            except DistError:  # the group has been destroyed
                thread.routines.put(None)
                raise
            except BaseException as error:
                self._abort_for_start(error)
                work._release(COLLECTIVES[collective])
                raise
            finally:
                self._is_starting = False
        return work

    def _abort_for_start(self, error: BaseException) -> None:
        """Ctrl-C breaks the group with the same error wherever in a call it arrives."""
        kind = PeerLostError if isinstance(error, KeyboardInterrupt) else DistBackendError
        self.abort(kind, f"it could not start a call: {error!r}")

    def _thread_for_routines(self) -> _RoutineThread:
        if self._routine_thread is None:
            self.check_owner()
            thread = _RoutineThread()
            try:
                start_in_empty_context(thread)
            except BaseException as error:
                thread.routines.put(None)
                self._abort_for_start(error)
                raise
            if self._routine_thread is None:
                self._routine_thread = thread
                self._threads_in_routines[thread] = thread.ident or 0
            else:  # another thread or a finalizer was quicker
                thread.routines.put(None)
        return self._routine_thread

    def check_can_wait(self) -> None:
        """For a wait that the core does not see."""
        self.check_owner()
        with self._order:
            if self._is_starting or threading.get_ident() in self._threads_in_routines.values():
                raise DistError(_REENTERED)

    # ---- The end ----

    def finish(self, patience_s: float | None, only_routines: bool = False) -> None:
        """Waits for the work in the background. Its errors stay with it."""
        if not self.is_owned or self.is_interrupted_here:
            return
        for work in pending_requests():
            if work._owner is self and work._is_background(only_routines):
                before_blocking()
                with contextlib.suppress(DistError):  # this thread has interrupted a routine
                    work._block(nanoseconds(patience_s))
                if "_future" in vars(work):
                    work.exception()

    def close(self) -> None:
        """Raises a mismatch that nobody has seen."""
        if not self.is_owned:
            return
        try:
            super().close()
        finally:
            if self._routine_thread is not None:
                self._routine_thread.routines.put(None)
            for work in pending_requests():
                work.is_completed()
        if (work := self._mismatched) is not None and not work._was_seen:
            work._raise_error()
