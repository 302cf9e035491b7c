"""Runs the requests of other workers, and this worker's own callbacks, in the pool."""

import collections
import functools
import logging
import threading
import traceback
from collections.abc import Callable
from typing import Any

from pyc10d import futures
from pyc10d._native import active_messages as core
from pyc10d._native.active_messages import FOREVER_NS, MARKED, REPLIES, REQUESTS, ActiveMessages
from pyc10d.rpc import call_context, failures, invocation, messages
from pyc10d.rpc.failures import Failure
from pyc10d.rpc.messages import Codec
from pyc10d.rpc.pool import Pool
from pyc10d.rpc.references import References, Value
from pyc10d.rpc.workers import Workers

_DEFERRED = (invocation.Early, invocation.Later)

_log = logging.getLogger("pyc10d.rpc")


class Server:
    def __init__(
        self,
        am: ActiveMessages,
        workers: Workers,
        codec: Codec,
        references: References,
        threads: int,
    ) -> None:
        self._am, self._workers, self._codec, self._references = am, workers, codec, references
        self.pool = Pool(am, threads, self._handle)
        self._tasks: collections.deque[Callable[[], object]] = collections.deque()
        self._unfinished: dict[object, int | None] = {}  # by task: the thread that runs it
        self._unsent: collections.deque[tuple[Any, ...]] = collections.deque()
        # Creations that succeeded. Their answers go in batches, since few callers wait for one.
        self.created: collections.deque[tuple[int, int]] = collections.deque()
        self.is_closing = False

    def send_surely(self, peer: int, queue: int, kind: int, id: int, parts: list[Any]) -> None:
        """For a message that somebody depends on, and whose failure nobody could be told of."""
        if self._am.send(peer, queue, kind, id, parts, FOREVER_NS) == -core.SYSTEM:
            self._unsent.append((peer, queue, kind, id, parts))

    def retry_unsent(self) -> None:
        for _ in range(len(self._unsent)):
            self.send_surely(*self._unsent.popleft())

    # ---- This worker's tasks ----

    def run_in_pool(self, task: Callable[[], object]) -> None:
        self._unfinished[task] = None
        self._tasks.append(task)
        self.send_surely(self._workers.rank, REQUESTS, messages.TASK, 0, [])

    def has_tasks(self) -> bool:
        """Apart from one that this thread is running."""
        return bool(set(self._unfinished.copy().values()) - {threading.get_ident()})

    def settle(self, future: futures.Future[Any], value: Any, error: BaseException | None) -> None:
        """Wakes the waiters now, and leaves the callbacks to the pool."""
        try:
            reactions = future._settle(value, error)
        except RuntimeError:
            return  # its user, or its timeout, has completed it
        if reactions:
            # The calls that waited for a value are as independent as any others.
            for batch in [[each] for each in reactions] if type(future) is Value else [reactions]:
                self.run_in_pool(functools.partial(futures._run, future, batch))

    def _run_task(self) -> None:
        task = self._tasks.popleft()
        try:
            self._unfinished[task] = threading.get_ident()
            task()
        finally:
            del self._unfinished[task]

    # ---- Requests ----

    def _handle(self, peer: int, kind: int, call_id: int, parts: list[Any]) -> None:
        if kind == messages.TASK:
            self._run_task()
            return
        outcome: invocation.Outcome = functools.partial(self._reply, peer, call_id)
        if not kind & MARKED:
            self._run(peer, kind, parts, [], outcome)
            return
        try:
            handles = self._codec.take_references(peer, kind, parts)
            if handles and kind & messages.KIND_BITS == messages.CREATE:
                outcome = functools.partial(self._store, handles[0], peer, call_id)
            unconfirmed = [each._fork.fork for each in handles if not each._was_confirmed]
            if unconfirmed:
                # As in torch, a function sees only references that their owners have confirmed.
                futures.collect_all(self._references.confirmations(unconfirmed)).add_done_callback(
                    lambda _: self._run(peer, kind, parts, handles, outcome)
                )
        except MemoryError as error:
            outcome(None, error)
        else:
            if not unconfirmed:
                self._run(peer, kind, parts, handles, outcome)

    def _run(
        self,
        peer: int,
        kind: int,
        parts: list[Any],
        handles: list[Any],
        outcome: invocation.Outcome,
    ) -> None:
        outer, has_context = None, False
        try:
            request = self._codec.unpack(peer, kind, parts, handles)
            if has_context := len(request) > 3:
                outer = call_context.current.get()
                call_context.switch(call_context.joiner(request[3])(request[4]))
            function = messages.own_function(request[0]) if type(request[0]) is str else request[0]
            result = invocation.call(function, request[1], request[2])
        except BaseException as error:
            outcome(None, error)
        else:
            del request, function
            if type(result) in _DEFERRED:
                invocation.deliver(result, outcome)
            else:
                outcome(result, None)
        finally:
            if has_context:
                call_context.switch(outer)

    def _failure_of(self, error: BaseException) -> Failure:
        if isinstance(error, failures.Relayed):
            return error.failure
        failure = failures.describe(error, self._workers.describe(self._workers.rank))
        traceback.clear_frames(error.__traceback__)  # or a cycle keeps the arguments alive
        _log.warning("a call failed %s", failure.text)  # its caller may never look
        return failure

    def _store(
        self, handle: Any, peer: int, call_id: int, result: Any, error: BaseException | None
    ) -> None:
        if error is None:
            self.settle(handle._value(), result, None)
            self.created.append((peer, call_id))
            self._references.request_flush()
        else:
            failure = self._failure_of(error)
            self.settle(handle._value(), failure, None)
            self._reply(peer, call_id, None, failures.Relayed(failure))

    def _reply(self, peer: int, call_id: int, result: Any, error: BaseException | None) -> None:
        if error is not None:
            self._reply_with_failure(peer, call_id, error)
        elif call_id:
            try:
                kind, parts, forks = self._codec.pack(peer, messages.RESULT, result, [])
            except BaseException as unpicklable:
                self._reply_with_failure(peer, call_id, unpicklable)
                if isinstance(unpicklable, KeyboardInterrupt):
                    raise
                return
            if (status := self._am.send(peer, REPLIES, kind, call_id, parts, FOREVER_NS)) < 0:
                self._references.withdraw(forks)
                if status == -core.SYSTEM:
                    self.send_surely(peer, REPLIES, messages.FAILURE, call_id, [])

    def _reply_with_failure(self, peer: int, call_id: int, error: BaseException) -> None:
        """A failure without parts says that there was no memory for more."""
        if self.is_closing:  # which may be the cause, so the caller is to see the worker go instead
            return
        try:
            _, parts, _ = self._codec.pack(peer, messages.FAILURE, self._failure_of(error), [])
        except MemoryError:
            parts = []
        if call_id:
            self.send_surely(peer, REPLIES, messages.FAILURE, call_id, parts)
