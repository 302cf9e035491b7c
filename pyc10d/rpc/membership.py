"""Who is in a job whose workers join and leave, as one member sees it.

Every member watches every other, so each sees a death for itself. The oldest one that can listen at
the rendezvous admits newcomers, and tells the others before the newcomer's `init_rpc` returns.
"""

import contextlib
import logging
import pickle
import queue
import time
from collections.abc import Callable
from typing import Any

from pyc10d import _blocking
from pyc10d._native.active_messages import ActiveMessages
from pyc10d._timeouts import SIGNAL_CHECK_S, backoff
from pyc10d.errors import DistBackendError
from pyc10d.rendezvous import limits
from pyc10d.rpc import admission
from pyc10d.rpc.admission import Admitted, Member
from pyc10d.rpc.client import Client
from pyc10d.rpc.options import WorkerInfo
from pyc10d.rpc.references import References
from pyc10d.rpc.workers import Workers

_JOINED, _HEARD, _LEAVING, _STILL_CALLING = range(4)

# A frozen member delays one newcomer by this much. It catches up when it runs again.
_HEARD_S = 5.0
_STOP_S = 3.0

_lock = _blocking.short_lock()
_log = logging.getLogger("pyc10d.rpc")


def workers_of(admitted: Admitted) -> Workers:
    workers = Workers(admitted.own.slot, admission.CAPACITY, is_dynamic=True)
    for each in admitted.members:
        workers.add(each.slot, WorkerInfo(each.name, each.id), each.peer.label)
    return workers


class Membership:
    """What `tell` sends comes to `hear` on that peer's reply thread, once and in order."""

    def __init__(
        self,
        admitted: Admitted,
        am: ActiveMessages,
        workers: Workers,
        references: References,
        client: Client,
        tell: Callable[[int, bytes], None],
    ) -> None:
        self._admitted, self._own, self._am, self._workers = admitted, admitted.own, am, workers
        self._references, self._client, self._send = references, client, tell
        self._live = {each.slot: each for each in admitted.members}  # with those who are leaving
        self._next_slot = self._own.slot + 1
        self._unheard: dict[int, int] = {}  # by member: the announcements that it has not answered
        self._frozen: set[int] = set()  # those that have delayed a newcomer, and not caught up
        self._answers: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_calling: dict[int, bool] = {}  # by member: its answer to this one's leaving
        self._server: admission.Server | None = None
        self._is_leaving = False

    def start(self) -> None:
        with _lock:
            for slot in self._live:
                self._am.watch(slot)
            self._take_role()

    def _tell(self, peer: int, *message: Any) -> None:
        self._send(peer, pickle.dumps(message))

    def _others(self) -> list[int]:
        return [slot for slot in self._live.copy() if slot != self._own.slot]

    # ---- Admitting. With the lock, but for the server's two callbacks. ----

    def _take_role(self) -> None:
        if self._is_leaving or self._server:
            return
        place = self._admitted.place
        able = [
            slot
            for slot, each in self._live.items()
            if slot not in self._workers.leaving
            and (each.peer.host == admission.FIRST_HOST or not place.needs_first_host)
        ]
        if min(able, default=None) != self._own.slot:
            place.presence.show()
            return
        try:
            server = admission.Server(self._admitted, self._listed, self._admit, self._hand_on)
            server.start()
        except (OSError, RuntimeError) as problem:
            _log.warning("no worker can join at %s for now: %r", place, problem)
            return
        self._server = server
        # The last server may have died when it had told only some of the members.
        self._announce(self._listed())

    def _hand_on(self) -> None:
        """Until this member listened, only its presence kept a newcomer from starting a new job."""
        with _lock:
            self._admitted.place.presence.hand_on()
            self._announce([])  # at which another member shows the job

    def _listed(self) -> list[Member]:
        return list(self._live.copy().values())

    def _announce(self, members: list[Member]) -> None:
        for slot in self._others():
            self._unheard[slot] = self._unheard.get(slot, 0) + 1
            self._tell(slot, _JOINED, members)

    def _add(self, member: Member) -> None:
        self._next_slot = max(self._next_slot, member.slot + 1)
        self._live[member.slot] = member
        limits.raise_descriptor_limit(len(self._live))
        self._references.join(member.slot)
        self._am.add_peer(member.slot, self._admitted.reachable(member.peer))
        self._workers.add(member.slot, WorkerInfo(member.name, member.id), member.peer.label)

    def _admit(self, newcomer: Member) -> list[Member] | str:
        with _lock:
            for key, what in ((newcomer.name, "name"), (newcomer.id, "rank")):
                if (slot := self._workers.ranks.get(key)) in self._workers.present:
                    return (
                        f"the {what} {key!r} is taken by {self._workers.describe(slot)}. Give each "
                        f"worker a {what} of its own, and each job a port or file of its own."
                    )
            if self._next_slot >= admission.CAPACITY:
                raise DistBackendError(
                    f"this job has used up its {admission.CAPACITY} admissions; start a new one"
                )
            newcomer = newcomer._replace(slot=self._next_slot)
            awaited = [slot for slot in self._others() if slot not in self._frozen]
            self._announce([newcomer])
            self._add(newcomer)
            members = self._listed()
        deadline = time.monotonic() + _HEARD_S
        while any(map(self._unheard.get, awaited)) and time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                self._answers.get(timeout=SIGNAL_CHECK_S)
        with _lock:
            self._frozen.update(filter(self._unheard.get, awaited))
        return members

    # ---- From the reply thread ----

    def hear(self, peer: int, content: bytes) -> None:
        topic, *details = pickle.loads(content)
        with _lock:
            if topic == _JOINED:
                for each in details[0]:
                    if each.slot > self._own.slot and each.slot not in self._workers.infos:
                        self._add(each)
                self._take_role()
                self._tell(peer, _HEARD)
            elif topic == _HEARD:
                self._unheard[peer] -= 1
                if not self._unheard[peer]:
                    self._frozen.discard(peer)
                self._answers.put(None)
            elif topic == _LEAVING:
                if peer not in self._workers.leaving:
                    self._workers.leaving.add(peer)
                    self._workers.present.discard(peer)
                    self._take_role()
                self._tell(peer, _STILL_CALLING, self._client.has_calls_to(peer))
            else:
                self._is_calling[peer] = details[0]

    def lose(self, peer: int) -> None:
        with _lock:
            self._live.pop(peer, None)
            self._unheard.pop(peer, None)
            self._answers.put(None)
            if peer < self._own.slot and peer not in self._workers.leaving:
                self._next_slot += 1  # it may have given one out, and told only others
            self._take_role()

    # ---- Leaving ----

    def _stop_admitting(self) -> None:
        with _lock:
            self._is_leaving = True
        if self._server:
            self._server.stop(_HEARD_S + _STOP_S)

    def leave(self, is_idle: Callable[[], bool], patience_s: float, deadline: float) -> list[int]:
        """Serves until nobody needs this worker. Returns those who still did at the deadline.

        A member that is silent for `patience_s` is left behind. After Ctrl-C it can be repeated.
        """
        latest_id = self._client.latest_id
        # Their functions may call back, which they cannot once this worker has left the list.
        if not any(not self._client.has_calls(latest_id) for _ in backoff(deadline)):
            return [self._own.slot]
        self._stop_admitting()
        asked_at: dict[int, float] = {}
        for _ in backoff(deadline, first_s=0.0005, longest_s=0.02):
            awaited = [slot for slot in self._others() if self._is_needed_by(slot, asked_at)]
            silent = [slot for slot in awaited if time.monotonic() - asked_at[slot] > patience_s]
            if awaited == silent and is_idle():
                for slot in silent:
                    _log.warning("%s is silent; leaving without it", self._workers.describe(slot))
                return []
        return awaited or [self._own.slot]

    def _is_needed_by(self, slot: int, asked_at: dict[int, float]) -> bool:
        """Asks, unless the answer is no or is still to come."""
        with _lock:
            answer = self._is_calling.get(slot)
            if answer or (answer is None and slot not in asked_at):
                self._is_calling.pop(slot, None)
                asked_at[slot] = time.monotonic()
                self._tell(slot, _LEAVING)
        return answer is not False

    def close(self) -> None:
        self._stop_admitting()
        if self._server is None and self._admitted.authenticator:
            self._admitted.authenticator.close(keeping=set())
        self._admitted.place.close()

    def forget(self) -> None:
        """In a forked child."""
        if self._server:
            self._server.close_sockets()
        self._admitted.place.presence.forget()
