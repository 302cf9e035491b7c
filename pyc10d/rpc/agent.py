"""One worker: puts the parts of RPC together, starts them and ends them."""

import functools
import itertools
import logging
import operator
import pickle
import time
from collections.abc import Callable
from typing import Any

from pyc10d._native.active_messages import REPLIES, ActiveMessages
from pyc10d.errors import DistError, DistTimeoutError
from pyc10d.rendezvous.join import Job
from pyc10d.rpc import invocation, messages
from pyc10d.rpc.client import Client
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
        job: Job,
        shares_memory: bool,
        names: list[str],
        timeout_s: float,
        threads: int,
        handle_for: Callable[["Agent", ForkData, int], Any],
    ) -> None:
        self._job, self.rank, self.timeout_s = job, job.rank, timeout_s
        self._workers = workers = Workers(job.rank, names, [peer.label for peer in job.peers])
        self.workers, self.name = workers.infos, workers.describe
        self.ranks = {name: rank for rank, name in enumerate(names)}
        self._am = am = ActiveMessages(job.context, shares_memory)
        wake: Any = functools.partial(am.send, self.rank, REPLIES, messages.WAKE, 0, [], 0)
        self.references = references = References(workers, wake)
        fork_of = operator.methodcaller("_live_fork", self)
        codec = messages.Codec(workers, references, fork_of, functools.partial(handle_for, self))
        self._server = server = Server(am, workers, codec, references, threads)
        self._client = client = Client(am, workers, codec, references, server.settle, wake)
        self._termination = Termination(self.rank, len(names))
        self._replies = ReplyThread(am, client, server, references, self._termination, self._lose)
        self.call, self.start_call, self.watch = client.call, client.start_call, am.watch
        self.notify, self.disown_calls = client.notify, client.disown_all
        self.has_lost_any = self.is_terminating = False
        # The state of the layers above. Each has `lose(rank, error)`, for a worker that is gone.
        self.extensions: dict[str, Any] = {}

    def start(self) -> None:
        self._replies.start()
        self._server.pool.grow()

    def _lose(self, peer: int) -> None:
        self.has_lost_any = True
        for each in list(self.extensions.values()):
            error = self._workers.lost_error(peer)
            self._server.run_in_pool(functools.partial(each.lose, peer, error))

    def _begun_if_idle(self) -> int | None:
        """A call can set off a task, and a task a call, between any two of these readings."""
        client, begun = self._client, self._client.latest_id
        is_busy = client.has_calls() or self._server.has_tasks() or client.has_calls()
        return None if is_busy or begun != client.latest_id else begun

    def _tell_all(self, kind: int, content: bytes = b"") -> None:
        for worker in self.workers:
            if worker.id != self.rank:
                self._replies.tell(worker.id, kind, content)

    def await_all(self, timeout_s: float) -> None:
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

    def close(self) -> None:
        try:
            self._termination.end()
            self._am.close(_CLOSE_S)
        finally:
            self._job.context.close()
            self._replies.join(_CLOSE_S)
            self._client.abandon_all()
            for each, worker in itertools.product(list(self.extensions.values()), self.workers):
                each.lose(worker.id, DistError("RPC was shut down"))
            self._server.pool.join(_CLOSE_S)
            invocation.loop.stop(_CLOSE_S)
            self.references.clear()
