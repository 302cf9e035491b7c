"""This worker's calls to others. A blocking call reads its own reply."""

import itertools
import math
import pickle
import time
from collections.abc import Callable
from threading import get_ident
from typing import Any

from pyc10d._blocking import before_blocking
from pyc10d._native import active_messages as core
from pyc10d._native import raise_last_error
from pyc10d._native.active_messages import KEEP_LAST, MARKED, REQUESTS, ActiveMessages
from pyc10d.errors import DistError
from pyc10d.futures import Future
from pyc10d.rpc import messages
from pyc10d.rpc.messages import Codec, Request, nanoseconds
from pyc10d.rpc.pending import PendingCall, PendingCalls, RpcFuture
from pyc10d.rpc.reference_counts import ForkData
from pyc10d.rpc.references import References
from pyc10d.rpc.workers import Workers


def _refuse_after_fork(_: float | None) -> None:
    raise DistError("this process was forked from an RPC worker; only that one gets the reply")


class Client:
    """`settle` completes a future, and `wake` has the reply thread look at the deadlines."""

    def __init__(
        self,
        am: ActiveMessages,
        workers: Workers,
        codec: Codec,
        references: References,
        settle: Callable[[Future[Any], Any, BaseException | None], None],
        wake: Callable[[], None],
    ) -> None:
        self._am, self._workers, self._codec, self._references = am, workers, codec, references
        self._settle, self._wake = settle, wake
        self.pending = PendingCalls()
        # 0 is the id of the messages that answer no call.
        self._call_ids, self.latest_id = itertools.count(1), 0
        # By call: the thread that is sending it or blocks in it, and its peer.
        self._callers: dict[int, tuple[int, int]] = {}
        # A call is among the callers before it looks here, so `has_calls_to` cannot miss it.
        self._leaving = workers.leaving

    def _error_for(self, status: int, peer: int, function: object, timeout_s: float) -> Exception:
        if status == core.PEER_LOST:
            return self._workers.lost_error(peer)
        if status == core.TIMEOUT:
            return self._workers.timeout_error(peer, function, timeout_s)
        raise_last_error(of_group=False)

    def _withdraw_if_unsent(self, parts: list[Any], forks: list[ForkData]) -> None:
        """After a signal handler has raised. The core empties `parts` if it had not sent them."""
        if not parts:
            self._references.withdraw(forks)

    def _result_of(self, peer: int, kind: int, _: int, parts: list[Any]) -> Any:
        handles = self._codec.take_references(peer, kind, parts) if kind & MARKED else []
        value = self._codec.unpack(peer, kind, parts, handles)
        if kind & messages.KIND_BITS == messages.FAILURE:
            raise value.rebuild()
        return value

    # ---- From any thread. Ctrl-C can come after any call, so records are made inside `try`. ----

    def call(self, peer: int, request: Request, timeout_s: float) -> Any:
        before_blocking()
        call_id = self.latest_id = next(self._call_ids)
        try:
            self._callers[call_id] = get_ident(), peer
            if peer in self._leaving:
                raise self._workers.lost_error(peer)
            kind, parts, forks = self._codec.pack(peer, messages.CALL, request, [])
            try:
                reply = self._am.call(peer, REQUESTS, kind, call_id, parts, nanoseconds(timeout_s))
            except BaseException:
                self._withdraw_if_unsent(parts, forks)
                raise
            if isinstance(reply, tuple):
                return self._result_of(*reply)
            if reply < 0:
                self._references.withdraw(forks)
            raise self._error_for(abs(reply), peer, request[0], timeout_s)
        finally:
            self._callers.pop(call_id, None)

    def start_call(
        self, peer: int, request: Request, timeout_s: float, creates: object = None
    ) -> RpcFuture:
        kind, handles = (messages.CALL, []) if creates is None else (messages.CREATE, [creates])
        future, pending, status = RpcFuture(), self.pending, 0
        call_id = self.latest_id = next(self._call_ids)
        try:
            self._callers[call_id] = get_ident(), peer
            kind, parts, forks = self._codec.pack(peer, kind, request, handles)
            deadline = time.monotonic() + timeout_s
            pending.calls[call_id] = PendingCall(future, peer, deadline, timeout_s, request[0])
            try:
                status = (
                    -core.PEER_LOST
                    if peer in self._leaving
                    else self._am.send(peer, REQUESTS, kind, call_id, parts, nanoseconds(timeout_s))
                )
            except BaseException:
                self._withdraw_if_unsent(parts, forks)
                raise
            if status < 0:
                self._references.withdraw(forks)
                self.finish(call_id, self._error_for(-status, peer, request[0], timeout_s))
            pending.unsorted.append(call_id)
        except BaseException:
            pending.calls.pop(call_id, None)
            raise
        finally:
            self._callers.pop(call_id, None)
        if deadline < pending.next_check:
            self._wake()
        if creates is None:
            self._am.hand_over()
        return future

    def notify(
        self, peer: int, function: Callable[..., None], args: tuple[Any, ...], timeout_s: float
    ) -> None:
        """A call with plain arguments, outside any call context, that is not answered."""
        parts = [pickle.dumps((messages.own_names.get(id(function), function), args, {}))]
        self._am.send(peer, REQUESTS, messages.CALL | KEEP_LAST, 0, parts, nanoseconds(timeout_s))

    def has_calls(self, latest_id: float = math.inf) -> bool:
        """Apart from those that this thread was making when a signal handler interrupted it."""
        callers, calls = self._callers.copy(), self.pending.calls.copy()
        own = {call_id for call_id, (thread, _) in callers.items() if thread == get_ident()}
        return any(
            each <= latest_id and each not in own for each in itertools.chain(callers, calls)
        )

    def has_calls_to(self, peer: int) -> bool:
        """A call is pending before it leaves the callers, so these are read first."""
        return any(to == peer for _, to in self._callers.copy().values()) or any(
            call.peer == peer for call in self.pending.calls.copy().values()
        )

    def finish(self, call_id: int, error: BaseException | None) -> None:
        """Without a value. It stays pending until its callbacks count as work in progress."""
        if call := self.pending.calls.get(call_id):
            self._settle(call.future, None, error)
            self.pending.calls.pop(call_id, None)

    def abandon_all(self) -> None:
        """After the close, when there is no pool for the callbacks."""
        for call_id in list(self.pending.calls):
            if (call := self.pending.calls.pop(call_id, None)) and not call.future.done():
                call.future.set_exception(DistError("RPC was shut down before the reply came"))

    def disown_all(self) -> None:
        """In a forked child, where no callback may run."""
        for call in list(self.pending.calls.values()):
            call.future._driver = _refuse_after_fork

    # ---- From the reply thread ----

    def complete(
        self, reply: tuple[int, int, int, list[Any]], guard: Callable[[Any], None]
    ) -> None:
        """`guard` is called by whoever waits for the future while its result is unpickled."""
        if (call := self.pending.calls.get(reply[2])) is None:
            peer, kind, _, parts = reply
            if kind & MARKED:  # too late, but its references must be let go
                self._codec.take_references(peer, kind, parts)
            return
        call.future._driver = guard
        try:
            value, error = self._result_of(*reply), None
        except BaseException as raised:
            value, error = None, raised.with_traceback(None)
        self._settle(call.future, value, error)
        self.pending.calls.pop(reply[2], None)

    def expire(self, now: float, latest_check: float) -> None:
        for call_id in self.pending.expired(now, latest_check):
            if call := self.pending.calls.get(call_id):
                error = self._workers.timeout_error(call.peer, call.function, call.timeout_s)
                self.finish(call_id, error)

    def lose(self, peer: int) -> None:
        for call_id, call in self.pending.calls.copy().items():
            if call.peer == peer:
                self.finish(call_id, self._workers.lost_error(peer))
