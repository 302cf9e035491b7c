"""The thread that takes the replies to futures, and the workers' messages about themselves.

It also keeps the deadlines and the reference counts. It leaves functions and callbacks to the pool,
and is replaced if unpickling or a finalizer blocks it.
"""

import collections
import functools
import itertools
import logging
import math
import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

from pyc10d import _blocking
from pyc10d._native.active_messages import KEEP_LAST, LOST, REPLIES, ActiveMessages
from pyc10d.rpc import messages
from pyc10d.rpc.client import Client
from pyc10d.rpc.references import References
from pyc10d.rpc.server import Server
from pyc10d.rpc.termination import Termination

# Reference counts are sent in batches this far apart, unless somebody waits for one.
_BATCH_S = 0.005
# Ctrl-C, or a lack of memory, can swallow a wake-up. This bounds the delay.
_LONGEST_SLEEP_S = 1.0

# For all but replies. A thread that has been replaced may still finish its message.
_lock = _blocking.short_lock()
_log = logging.getLogger("pyc10d.rpc")


def _refuse_wait_on(thread: int, _: float | None) -> None:
    if threading.get_ident() == thread:
        raise RuntimeError(
            "this finalizer has interrupted the delivery of the very result that it waits for. "
            "Use add_done_callback() instead."
        )


class ReplyThread:
    """`on_loss` is told of each worker that has gone, and `on_members` of those who join and leave.

    Neither may block.
    """

    def __init__(
        self,
        am: ActiveMessages,
        client: Client,
        server: Server,
        references: References,
        termination: Termination,
        on_loss: Callable[[int], None],
        on_members: Callable[[int, bytes], None],
    ) -> None:
        self._am, self._client, self._server = am, client, server
        self._references, self._termination, self._on_loss = references, termination, on_loss
        self._on_members = on_members
        self._flush_at = math.inf
        self._numbers, self._newest = itertools.count(), -1
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        number = next(self._numbers)
        serve, hook = (functools.partial(f, number) for f in (self._serve, self._step_aside))
        thread = _blocking.start_thread("pyc10d replies", serve, hook)
        if number > self._newest:
            self._newest, self._thread = number, thread

    def join(self, timeout_s: float) -> None:
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(timeout_s)

    def tell(self, peer: int, kind: int, content: bytes = b"") -> None:
        """A message for the peer's reply thread, which a reset does not lose."""
        self._server.send_surely(peer, REPLIES, kind | KEEP_LAST, 0, [content])

    def _step_aside(self, number: int) -> None:
        if number >= self._newest:
            self.start()

    def _serve(self, number: int) -> None:
        guard = functools.partial(_refuse_wait_on, threading.get_ident())
        take, complete = self._am.take, self._client.complete
        while number >= self._newest:
            try:
                timeout_ns = self._run_timers()
                if number < self._newest:
                    return
                message = take(REPLIES, timeout_ns)
                if not isinstance(message, tuple):
                    if message:
                        return  # closed
                    continue
                # Nothing is allocated before the guard or the lock, so no finalizer can run.
                if message[2] and message[1] != LOST:
                    complete(message, guard)
                else:
                    with _lock:
                        self._handle(*message)
                del message
            except Exception:
                _log.exception("an RPC reply could not be handled")

    def _handle(self, peer: int, kind: int, marked: int, parts: list[Any]) -> None:
        kind &= ~KEEP_LAST
        if kind == messages.WAKE:
            self._client.expire(now := time.monotonic(), now + _LONGEST_SLEEP_S)
            if self._references.is_awaited:
                self._flush()
        elif kind == messages.COUNTS:
            if self._references.receive(peer, parts[0]):
                self._flush()
        elif kind == messages.CREATED:
            for call_id in pickle.loads(parts[0]):
                self._client.finish(call_id, None)
        elif kind == messages.WAVE:
            self._termination.hear(peer, *pickle.loads(parts[0]))
        elif kind == messages.BYE:
            self._termination.hear_bye(peer)
        elif kind == messages.MEMBERS:
            self._on_members(peer, parts[0])
        elif kind == LOST:
            self._on_loss(peer)
            self._references.lose(peer, marked)
            self._client.lose(peer)
            self._termination.lose(peer)
            self._flush()
        else:
            _log.error("there was no memory for a message about references or the shutdown")

    def _flush(self) -> None:
        self._flush_at = math.inf
        for task in self._references.flush(self._send_counts, self._am.watch):
            self._server.run_in_pool(task)
        created = collections.defaultdict(list)
        for _ in range(len(self._server.created)):
            peer, call_id = self._server.created.popleft()
            created[peer].append(call_id)
        for peer, call_ids in created.items():
            self.tell(peer, messages.CREATED, pickle.dumps(call_ids))

    def _send_counts(self, peer: int, batch: bytes) -> None:
        self.tell(peer, messages.COUNTS, batch)

    def _run_timers(self) -> int:
        """Does what is due, and returns the nanoseconds until more is."""
        now, pending = time.monotonic(), self._client.pending
        if now >= self._flush_at or now >= pending.next_check:
            with _lock:
                self._client.expire(now, now + _LONGEST_SLEEP_S)
                self._server.retry_unsent()
                self._flush()
        if self._references.needs_flush and self._flush_at == math.inf:
            self._flush_at = now + _BATCH_S
        due = min(self._flush_at, pending.next_check, now + _LONGEST_SLEEP_S)
        return int((due - now) * 1e9) + 1 if due > now else 0
