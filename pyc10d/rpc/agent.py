"""One worker: its calls to others, and what it does with each message.

A blocking call reads its own reply. One thread takes the other replies and the reference counts.
It leaves functions and callbacks to the pool, and is replaced if unpickling waits for a future.
"""

import collections
import functools
import itertools
import logging
import math
import pickle
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from pyc10d import _blocking, futures
from pyc10d._native import active_messages as core
from pyc10d._native import raise_last_error
from pyc10d._native.active_messages import (
    FOREVER_NS,
    KEEP_LAST,
    MARKED,
    REPLIES,
    REQUESTS,
    TOO_LARGE,
    ActiveMessages,
)
from pyc10d.errors import DistError, DistNetworkError, DistTimeoutError, PeerLostError
from pyc10d.rendezvous.join import Job
from pyc10d.rpc import call_context, failures, invocation, messages
from pyc10d.rpc.failures import Failure, RemoteError
from pyc10d.rpc.options import WorkerInfo
from pyc10d.rpc.pending import PendingCall, PendingCalls, RpcFuture
from pyc10d.rpc.pool import Pool
from pyc10d.rpc.reference_counts import ForkData
from pyc10d.rpc.references import References, Value
from pyc10d.rpc.termination import Termination

# Reference counts are sent in batches this far apart, unless somebody waits for one.
_BATCH_S = 0.005
_LAST_WORDS_S = 1.0

_log = logging.getLogger("pyc10d.rpc")


def _nanoseconds(timeout_s: float) -> int:
    return FOREVER_NS if timeout_s == math.inf else int(timeout_s * 1e9) + 1


class Agent:
    def __init__(
        self,
        job: Job,
        shares_memory: bool,
        names: list[str],
        timeout_s: float,
        threads: int,
        make_reference: Callable[["Agent", ForkData], Any],
    ) -> None:
        self.job, self.rank, self.timeout_s = job, job.rank, timeout_s
        self.workers = [WorkerInfo(name, rank) for rank, name in enumerate(names)]
        self.ranks = {name: rank for rank, name in enumerate(names)}
        self.references = References(self.rank, len(names), self._nudge, self._lost_error)
        self._am, self._make_reference = ActiveMessages(job.node, shares_memory), make_reference
        self._pool = Pool(self._am, REQUESTS, threads, self._handle_request)
        self._termination, self._pending = Termination(self.rank, len(names)), PendingCalls()
        # 0 is the id of the messages that answer no call.
        self._call_ids, self._latest_id = itertools.count(1), 0
        self._busy: set[object] = set()  # blocking calls, and tasks, that keep a shutdown waiting
        self._tasks: collections.deque[Callable[[], object]] = collections.deque()
        self._flush_at, self._is_urgent = math.inf, False
        # Creations that succeeded. Their answers go in batches, since few callers wait for one.
        self._created: collections.deque[tuple[int, int]] = collections.deque()
        self._lost: list[int] = []
        self.has_lost_any = False
        self._has_said_bye: set[int] = set()
        # The state of the layers above. Each has `lose(rank, error)`, for a worker that is gone.
        self.extensions: dict[str, Any] = {}
        self.watch = self._am.watch

    def start(self) -> None:
        self._replace_reply_thread()
        self._pool.start()

    # ---- Errors ----

    def name(self, rank: int) -> str:
        return f"worker {self.workers[rank].name!r} (rank {rank}, {self.job.peers[rank].label})"

    def _lost_error(self, rank: int) -> PeerLostError:
        return PeerLostError(
            f"{self.name(rank)} has died or shut down. Its output may say why.", [rank]
        )

    def _timeout_error(self, rank: int, function: object, timeout_s: float) -> DistTimeoutError:
        called = getattr(function, "__qualname__", function)
        return DistTimeoutError(
            f"{self.name(rank)} did not answer the call of {called} within {timeout_s:g} s. "
            "It may still run there. For slow functions, pass a longer timeout.",
            [rank],
        )

    def _error_for(self, status: int, rank: int, function: object, timeout_s: float) -> Exception:
        if status == core.PEER_LOST:
            return self._lost_error(rank)
        if status == core.TIMEOUT:
            return self._timeout_error(rank, function, timeout_s)
        raise_last_error()

    # ---- Messages out and in ----

    def _seal(
        self, peer: int, kind: int, value: Any, first: list[Any]
    ) -> tuple[int, list[Any], list[ForkData]]:
        override = None
        if (along := call_context.current.get()) is not None and kind != messages.FAILURE:
            override = functools.partial(along.reduce, peer, kind == messages.RESULT)
            if kind != messages.RESULT and along.leave_for(peer):
                value = (*value, along)
        parts = messages.pack(value, first, override)
        if not first:
            return kind, parts, []
        forks = self.references.share([each._fork_in(self) for each in first], peer)
        return kind | MARKED | KEEP_LAST, [*parts, pickle.dumps(list(map(tuple, forks)))], forks

    def _admit(self, peer: int, kind: int, parts: list[Any]) -> list[Any]:
        """Takes the forks off a marked message, and returns their references."""
        forks = [ForkData(*each) for each in pickle.loads(parts.pop())] if parts else []
        self.references.arrive(forks, peer, kind & messages.KIND_BITS == messages.CREATE)
        return [self._make_reference(self, fork) for fork in forks]

    def _open(self, peer: int, kind: int, parts: list[Any], references: list[Any]) -> Any:
        if kind & core.RESET:
            what = (
                "result"
                if kind & messages.KIND_BITS in (messages.RESULT, messages.FAILURE)
                else "request"
            )
            raise DistNetworkError(
                f"the network reset the connection from {self.name(peer)} to "
                f"{self.name(self.rank)}, and this call's {what} was lost. The function "
                f"{'has run' if what == 'result' else 'has not run'}, and further calls will work.",
                sorted({peer, self.rank}),
            )
        if kind & TOO_LARGE:
            raise MemoryError(
                f"{self.name(self.rank)} has no memory for a message from {self.name(peer)}"
            )
        try:
            return messages.unpack(parts, references)
        except Exception as error:
            raise RemoteError(
                f"{self.name(self.rank)} cannot unpickle a message from {self.name(peer)}: "
                f"{error!r}. Functions and classes go by name, so both must be able to import them."
            ) from error

    def _result_of(self, peer: int, kind: int, _: int, parts: list[Any]) -> Any:
        value = self._open(
            peer, kind, parts, self._admit(peer, kind, parts) if kind & MARKED else []
        )
        if kind & messages.KIND_BITS == messages.FAILURE:
            raise value.rebuild()
        return value

    def _tell(self, peer: int, kind: int, *parts: bytes) -> None:
        self._am.send(peer, REPLIES, kind | KEEP_LAST * bool(parts), 0, list(parts), FOREVER_NS)

    def _nudge(self) -> None:
        self._am.send(self.rank, REPLIES, messages.NUDGE, 0, [], 0)

    # ---- Calls to others ----

    def call(self, peer: int, request: tuple[Any, Any, Any], timeout_s: float) -> Any:
        kind, parts, forks = self._seal(peer, messages.CALL, request, [])
        _blocking.before_blocking()
        call_id = self._latest_id = next(self._call_ids)
        self._busy.add(call_id)
        try:
            reply = self._am.call(peer, REQUESTS, kind, call_id, parts, _nanoseconds(timeout_s))
            if isinstance(reply, tuple):
                return self._result_of(*reply)
            if reply < 0 and forks:
                self.references.withdraw(forks)
            raise self._error_for(abs(reply), peer, request[0], timeout_s)
        finally:
            self._busy.discard(call_id)

    def start_call(
        self, peer: int, request: tuple[Any, Any, Any], timeout_s: float, creates: object = None
    ) -> RpcFuture:
        first = [] if creates is None else [creates]
        kind, parts, forks = self._seal(
            peer, messages.CREATE if first else messages.CALL, request, first
        )
        future, pending, deadline = RpcFuture(), self._pending, time.monotonic() + timeout_s
        call_id = self._latest_id = next(self._call_ids)
        pending.calls[call_id] = PendingCall(future, peer, deadline, timeout_s, request[0])
        status = self._am.send(peer, REQUESTS, kind, call_id, parts, _nanoseconds(timeout_s))
        if status < 0:
            self.references.withdraw(forks)
        if status and (status < 0 or status == core.INTERRUPTED):
            pending.calls.pop(call_id, None)
            self.settle(future, None, self._error_for(abs(status), peer, request[0], timeout_s))
        elif deadline < pending.next_check:
            pending.check_by(deadline)
            self._nudge()
        if not first:
            self._am.hand_over()
        return future

    def notify(self, peer: int, function: Callable[..., None], *args: object) -> None:
        """A call outside any call context and without an answer."""
        parts = [pickle.dumps((function, args, {}))]
        self._am.send(
            peer, REQUESTS, messages.CALL | KEEP_LAST, 0, parts, _nanoseconds(self.timeout_s)
        )

    # ---- The pool's threads ----

    def run_in_pool(self, task: Callable[[], object]) -> None:
        self._busy.add(task)
        self._tasks.append(task)
        self._am.send(self.rank, REQUESTS, messages.TASK, 0, [], 0)

    def _handle_request(self, peer: int, kind: int, call_id: int, parts: list[Any]) -> None:
        if kind == messages.TASK:
            task = self._tasks.popleft()
            try:
                task()
            finally:
                self._busy.discard(task)
            return
        references = self._admit(peer, kind, parts) if kind & MARKED else []
        outcome: invocation.Outcome = functools.partial(self._reply, peer, call_id)
        if references and kind & messages.KIND_BITS == messages.CREATE:
            outcome = functools.partial(self._store, references[0], peer, call_id)
        if references and (
            awaited := self.references.confirmations([each._fork_in(self) for each in references])
        ):
            # As in torch, a function sees only references that their owners have confirmed.
            futures.collect_all(awaited).add_done_callback(
                lambda _: self._run(peer, kind, parts, references, outcome)
            )
            self._is_urgent = True
            self._nudge()
        else:
            self._run(peer, kind, parts, references, outcome)

    def _run(
        self,
        peer: int,
        kind: int,
        parts: list[Any],
        references: list[Any],
        outcome: invocation.Outcome,
    ) -> None:
        token = None
        try:
            request = self._open(peer, kind, parts, references)
            if len(request) > 3:
                token, request = call_context.current.set(request[3]), request[:3]
            result = invocation.call(*request)
        except BaseException as error:
            outcome(None, error)
        else:
            del request
            invocation.deliver(result, outcome)
        finally:
            if token is not None:
                call_context.current.reset(token)

    def _failure_of(self, error: BaseException) -> Failure:
        if isinstance(error, failures.Relayed):
            return error.failure
        failure = failures.describe(error, self.name(self.rank))
        traceback.clear_frames(error.__traceback__)  # or a cycle keeps the arguments alive
        _log.warning("a call failed %s", failure.text)  # its caller may never look
        return failure

    def _store(
        self, reference: Any, peer: int, call_id: int, result: Any, error: BaseException | None
    ) -> None:
        if error is None:
            self.settle(reference._value(), result, None)
            self._created.append((peer, call_id))
            self.references.note_change()
        else:
            failure = self._failure_of(error)
            self.settle(reference._value(), failure, None)
            self._reply(peer, call_id, None, failures.Relayed(failure))

    def _reply(self, peer: int, call_id: int, result: Any, error: BaseException | None) -> None:
        failure = None if error is None else self._failure_of(error)
        if not call_id:
            return
        if failure is None:
            try:
                kind, parts, forks = self._seal(peer, messages.RESULT, result, [])
            except Exception as unpicklable:
                failure = self._failure_of(unpicklable)
        if failure is not None:
            kind, parts, forks = self._seal(peer, messages.FAILURE, failure, [])
        if self._am.send(peer, REPLIES, kind, call_id, parts, FOREVER_NS) < 0 and forks:
            self.references.withdraw(forks)

    # ---- The reply thread ----

    def settle(self, future: futures.Future[Any], value: Any, error: BaseException | None) -> None:
        """Wakes the waiters now, and leaves the callbacks to the pool."""
        try:
            reactions = future._settle(value, error)
        except RuntimeError:
            return  # its user has completed it
        # The calls that waited for a value are as independent as any others.
        for batch in [[each] for each in reactions] if type(future) is Value else [reactions]:
            if batch:
                self.run_in_pool(functools.partial(futures._run, future, batch))

    def _complete(self, peer: int, kind: int, call_id: int, parts: list[Any]) -> None:
        self._busy.add(call_id)
        call, value, error = self._pending.calls.pop(call_id, None), None, None
        try:
            if call is None and kind & MARKED:  # too late, but its references must be let go
                self._admit(peer, kind, parts)
            elif call is not None:
                try:
                    value = self._result_of(peer, kind, call_id, parts)
                except BaseException as raised:
                    error = raised.with_traceback(None)
                self.settle(call.future, value, error)
        finally:
            self._busy.discard(call_id)

    def _confirm_creations(self, call_ids: list[int]) -> None:
        self._busy.add(0)
        for call_id in call_ids:
            if call := self._pending.calls.pop(call_id, None):
                self.settle(call.future, None, None)
        self._busy.discard(0)

    def _lose(self, peer: int, marked: int) -> None:
        self.has_lost_any = True
        self.references.lose(peer, marked)
        for call in self._pending.take_where(lambda call: call.peer == peer):
            self.settle(call.future, None, self._lost_error(peer))
        if peer not in self._has_said_bye:
            self._lost.append(peer)
        self._termination.lose(peer)
        for each in list(self.extensions.values()):
            self.run_in_pool(functools.partial(each.lose, peer, self._lost_error(peer)))

    def _handle_reply(self, peer: int, kind: int, call_id: int, parts: list[Any]) -> None:
        if call_id and kind != core.LOST:
            self._complete(peer, kind, call_id, parts)
            return
        kind &= ~KEEP_LAST
        if kind == messages.NUDGE:
            if self._is_urgent:
                self._flush()
        elif kind == messages.COUNTS:
            if self.references.receive(peer, parts[0]):
                self._flush()
        elif kind == messages.CREATED:
            self._confirm_creations(pickle.loads(parts[0]))
        elif kind == messages.WAVE:
            self._termination.hear(peer, *pickle.loads(parts[0]))
        elif kind == messages.BYE:
            self._has_said_bye.add(peer)
            self._termination.end()
        elif kind == core.LOST:
            self._lose(peer, call_id)
            self._flush()

    def _flush(self) -> None:
        self._flush_at, self._is_urgent = math.inf, False
        send = lambda peer, batch: self._tell(peer, messages.COUNTS, batch)  # noqa: E731
        for task in self.references.flush(send, self._am.watch):
            self.run_in_pool(task)
        created = collections.defaultdict(list)
        while self._created:
            peer, call_id = self._created.popleft()
            created[peer].append(call_id)
        for peer, call_ids in created.items():
            self._tell(peer, messages.CREATED, pickle.dumps(call_ids))

    def _tend(self) -> int:
        """Does what is due, and returns the nanoseconds until more is."""
        now = time.monotonic()
        if now >= self._flush_at:
            self._flush()
        if self.references.needs_flush and self._flush_at == math.inf:
            self._flush_at = now + _BATCH_S
        if now >= self._pending.next_check:
            for call in self._pending.take_expired():
                self.settle(
                    call.future, None, self._timeout_error(call.peer, call.function, call.timeout_s)
                )
        return _nanoseconds(max(min(self._flush_at, self._pending.next_check) - now, 0))

    def _replace_reply_thread(self) -> None:
        thread = threading.Thread(target=self._take_replies, name="pyc10d replies", daemon=True)
        thread.start()
        self._reply_thread = thread

    def _take_replies(self) -> None:
        def step_aside() -> None:
            _blocking.this_thread.hook = None
            self._replace_reply_thread()

        _blocking.this_thread.hook = step_aside
        while _blocking.this_thread.hook:
            try:
                message = self._am.take(REPLIES, self._tend())
                if isinstance(message, tuple):
                    self._handle_reply(*message)
                elif message:
                    return
                del message
            except Exception:
                _log.exception("an RPC reply could not be handled")

    # ---- The end ----

    def _begun_if_idle(self) -> int | None:
        begun = self._latest_id
        is_busy = self._pending.calls or self._busy or self._pending.calls
        return None if is_busy or begun != self._latest_id else begun

    def _tell_all(self, kind: int, *parts: bytes) -> None:
        for worker in self.workers:
            if worker.id != self.rank:
                self._tell(worker.id, kind, *parts)

    def await_all(self, timeout_s: float) -> None:
        """Serves until no worker has anything left to do."""
        missing = self._termination.run(
            self._begun_if_idle,
            lambda *numbers: self._tell_all(messages.WAVE, pickle.dumps(numbers)),
            time.monotonic() + timeout_s,
        )
        for rank in self._lost:
            _log.warning("%s died or shut down abruptly; shutting down without it", self.name(rank))
        if missing:
            raise DistTimeoutError(
                f"shutdown timed out after {timeout_s:g} s: {', '.join(map(self.name, missing))} "
                "had not called it, or still had calls in progress.",
                missing,
            )
        self._tell_all(messages.BYE)

    def close(self) -> None:
        try:
            self._am.close(_LAST_WORDS_S)
        finally:
            self.job.node.close()
            if self._reply_thread is not threading.current_thread():
                self._reply_thread.join(_LAST_WORDS_S)
            for call in self._pending.take_where(lambda _: True):
                if not call.future.done():
                    call.future.set_exception(DistError("RPC was shut down before the reply came"))
            for each, worker in itertools.product(list(self.extensions.values()), self.workers):
                each.lose(worker.id, DistError("RPC was shut down"))
            self._pool.join(_LAST_WORDS_S)
            invocation.loop.stop(_LAST_WORDS_S)
            self.references.clear()
