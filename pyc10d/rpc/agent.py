"""One worker: puts the parts of RPC together, starts them and ends them."""

import functools
import itertools
import logging
import operator
import pickle
import time
from collections.abc import Callable
from typing import Any

from pyc10d._native import Context
from pyc10d._native.active_messages import REPLIES, ActiveMessages
from pyc10d.errors import DistError, DistTimeoutError
from pyc10d.rpc import invocation, messages
from pyc10d.rpc.admission import Admitted
from pyc10d.rpc.client import Client
from pyc10d.rpc.membership import Membership
from pyc10d.rpc.reference_counts import ForkData
from pyc10d.rpc.references import References
from pyc10d.rpc.replies import ReplyThread
from pyc10d.rpc.server import Server
from pyc10d.rpc.termination import Termination
from pyc10d.rpc.workers import Workers

# How long a close waits for each of: the last messages to leave, and each kind of thread to end.
_CLOSE_S = 1.0

_log = logging.getLogger("pyc10d.rpc")


class Agent:
    def __init__(
        self,
        context: Context,
        shares_memory: bool,
        workers: Workers,
        admitted: Admitted | None,
        timeout_s: float,
        threads: int,
        handle_for: Callable[["Agent", ForkData, int], Any],
    ) -> None:
        """`admitted` is for a job whose workers join and leave."""
        self._context, self.rank, self.timeout_s = context, workers.rank, timeout_s
        self.workers, self.name, self.ranks = workers, workers.describe, workers.ranks
        self._am = am = ActiveMessages(context, shares_memory)
        wake: Any = functools.partial(am.send, self.rank, REPLIES, messages.WAKE, 0, [], 0)
        self.references = references = References(workers, wake)
        fork_of = operator.methodcaller("_live_fork", self)
        codec = messages.Codec(workers, references, fork_of, functools.partial(handle_for, self))
        self._server = server = Server(am, workers, codec, references, threads)
        self._client = client = Client(am, workers, codec, references, server.settle, wake)
        self._termination = Termination(self.rank, workers.infos)
        self._membership = admitted and Membership(
            admitted, am, workers, references, client, self._tell_member
        )
        self._replies = ReplyThread(
            am, client, server, references, self._termination, self._lose, self._hear_member
        )
        self.call, self.start_call, self.watch = client.call, client.start_call, am.watch
        self.notify = client.notify
        self.has_lost_any = self.is_terminating = False
        # The state of the layers above. Each has `lose(rank, error)`, for a worker that is gone.
        self.extensions: dict[str, Any] = {}

    def start(self) -> None:
        self._replies.start()
        self._server.pool.grow()
        if self._membership:
            self._membership.start()

    def _tell_member(self, peer: int, content: bytes) -> None:
        self._replies.tell(peer, messages.MEMBERS, content)

    def _hear_member(self, peer: int, content: bytes) -> None:
        if self._membership:
            self._membership.hear(peer, content)

    def disown(self) -> None:
        """In a forked child."""
        self._client.disown_all()
        if self._membership:
            self._membership.forget()

    def _lose(self, peer: int) -> None:
        self.has_lost_any = True
        self.workers.present.discard(peer)
        if self._membership:
            self._membership.lose(peer)
        for each in list(self.extensions.values()):
            error = self.workers.lost_error(peer)
            self._server.run_in_pool(functools.partial(each.lose, peer, error))

    def _begun_if_idle(self) -> int | None:
        """A call can set off a task, and a task a call, between any two of these readings."""
        client, begun = self._client, self._client.latest_id
        is_busy = client.has_calls() or self._server.has_tasks() or client.has_calls()
        return None if is_busy or begun != client.latest_id else begun

    def _tell_all(self, kind: int, content: bytes = b"") -> None:
        for rank in self.workers.infos:
            if rank != self.rank:
                self._replies.tell(rank, kind, content)

    def finish(self, timeout_s: float) -> None:
        """The wait of a graceful shutdown."""
        if not self._membership:
            self._await_all(timeout_s)
        elif busy := self._membership.leave(
            lambda: self._begun_if_idle() is not None, self.timeout_s, time.monotonic() + timeout_s
        ):
            raise DistTimeoutError(
                f"shutdown timed out after {timeout_s:g} s: {', '.join(map(self.name, busy))} "
                "still had calls in progress, or did not answer.",
                self.workers.ids(busy),
            )

    def _await_all(self, timeout_s: float) -> None:
        """Serves until no worker has anything left to do."""
        missing = self._termination.run(
            self._begun_if_idle,
            lambda *numbers: self._tell_all(messages.WAVE, pickle.dumps(numbers)),
            time.monotonic() + timeout_s,
        )
        for rank in self._termination.lost:
            _log.warning("%s died or shut down abruptly; shutting down without it", self.name(rank))
        if missing:
            raise DistTimeoutError(
                f"shutdown timed out after {timeout_s:g} s: {', '.join(map(self.name, missing))} "
                "had not called it, or still had calls in progress.",
                missing,
            )
        self._termination.end()
        self._tell_all(messages.BYE)

    def begin_closing(self) -> None:
        """Before running functions can find that RPC has ended."""
        self._server.is_closing = True

    def close(self) -> None:
        try:
            self._termination.end()
            if self._membership:
                self._membership.close()
            self._am.close(_CLOSE_S)
        finally:
            self._context.close()
            self._replies.join(_CLOSE_S)
            self._client.abandon_all()
            ranks = list(self.workers.infos)
            for each, rank in itertools.product(list(self.extensions.values()), ranks):
                each.lose(rank, DistError("RPC was shut down"))
            self._server.pool.join(_CLOSE_S)
            invocation.loop.stop(_CLOSE_S)
            self.references.clear()
