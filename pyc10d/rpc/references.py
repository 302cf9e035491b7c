"""Runs a worker's Ledger: its lock, the owned values, and the messages that it asks for."""

import collections
import functools
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any

from pyc10d.futures import Future
from pyc10d.rpc.ownership import Ledger, Ticket


class Value(Future[Any]):
    """What a reference refers to, on its owner. Its result may be a Failure."""

    is_begun = False  # the call that makes it has arrived


class References:
    def __init__(
        self,
        rank: int,
        size: int,
        nudge: Callable[[], None],
        lost_error: Callable[[int], Exception],
    ) -> None:
        self._ledger, self._lock = Ledger(rank, size), threading.RLock()
        self._nudge, self._lost_error = nudge, lost_error
        self._values: dict[int, Value] = {}
        self._confirmations: dict[int, Future[None]] = {}
        self._dropped: collections.deque[int] = collections.deque()
        self._marked_seen = [0] * size
        self._marked_sent: dict[int, int] = {}  # by lost worker, until all have been seen
        self._dead: set[int] = set()
        self.needs_flush = False

    def note_change(self) -> None:
        if not self.needs_flush:
            self.needs_flush = True
            self._nudge()

    def create(self, owner: int) -> Ticket:
        with self._lock:
            ticket = self._ledger.create(owner)
        self.note_change()
        return ticket

    def drop(self, fork: int) -> None:
        """Takes no lock, since the collector may call it anywhere."""
        self._dropped.append(fork)
        self.note_change()

    def share(self, forks: Sequence[int], receiver: int) -> list[Ticket]:
        with self._lock:
            tickets = [self._ledger.share(fork, receiver) for fork in forks]
        self.note_change()
        return tickets

    def withdraw(self, tickets: Sequence[Ticket]) -> None:
        with self._lock:
            for ticket in tickets:
                self._ledger.withdraw(ticket)
        self.note_change()

    def arrive(self, tickets: Sequence[Ticket], sender: int, creates_first: bool) -> None:
        """Once for each marked parcel."""
        with self._lock:
            if creates_first and tickets:
                self._ledger.begin(tickets[0].reference)
                self.value_of(tickets[0].reference).is_begun = True
            for ticket in tickets:
                self._ledger.arrive(ticket, sender)
            self._marked_seen[sender] += 1
        self.note_change()

    def is_confirmed(self, fork: int) -> bool:
        with self._lock:
            return self._ledger.is_confirmed(fork)

    def confirmations(self, forks: Sequence[int]) -> list[Future[None]]:
        """For those that are not confirmed yet."""
        with self._lock:
            pending = [fork for fork in forks if not self._ledger.is_confirmed(fork)]
            return [self._confirmations.setdefault(fork, Future()) for fork in pending]

    def value_of(self, reference: int) -> Value:
        """The caller holds a handle. The value may come before or after this."""
        with self._lock:
            if (value := self._values.get(reference)) is None:
                value = self._values[reference] = Value()
                if (creator := self._ledger.creator_of(reference)) in self._dead:
                    value.set_exception(self._lost_error(creator))
            return value

    def made_value(self, reference: int) -> Value | None:
        value = self._values.get(reference)
        return value if value is not None and value.done() else None

    def receive(self, sender: int, batch: Any) -> bool:
        """Returns whether somebody is waiting, here or there, for what a flush would do."""
        is_urgent, messages = pickle.loads(batch)
        with self._lock:
            for message in messages:
                self._ledger.receive(sender, message)
        self.needs_flush = True
        return bool(is_urgent or self._confirmations)

    def lose(self, worker: int, marked: int) -> None:
        self._marked_sent[worker] = marked

    def flush(
        self, send: Callable[[int, bytes], None], watch: Callable[[int], None]
    ) -> list[Callable[[], None]]:
        """Returns what is to run elsewhere, since it may run the user's code."""
        self.needs_flush, ledger = False, self._ledger
        tasks: list[Callable[[], None]] = []
        with self._lock:
            while self._dropped:
                ledger.drop(self._dropped.popleft())
            for worker, marked in list(self._marked_sent.items()):
                if self._marked_seen[worker] >= marked:
                    del self._marked_sent[worker]
                    tasks.append(self._bury(worker))
            outbox, watched, ledger.outbox, ledger.watched = (
                ledger.outbox,
                ledger.watched,
                [],
                set(),
            )
            # A reference that was freed before its value came may have been taken up again since.
            freed = [
                self._values.pop(each, None) for each in ledger.freed if not ledger.is_held(each)
            ]
            confirmed = [self._confirmations.pop(fork, None) for fork in ledger.confirmed]
            ledger.freed, ledger.confirmed = [], []
        batches = collections.defaultdict(list)
        for worker, message in outbox:
            batches[worker].append(message)
        for worker, messages in batches.items():
            send(worker, pickle.dumps((bool(self._confirmations), messages)))
        for worker in watched:
            watch(worker)
        tasks += [functools.partial(each.set_result, None) for each in confirmed if each]
        return [*tasks, freed.clear] if freed else tasks

    def _bury(self, worker: int) -> Callable[[], None]:
        self._dead.add(worker)
        self._ledger.lose(worker)
        orphans = [
            value
            for reference, value in self._values.items()
            if self._ledger.creator_of(reference) == worker and not value.is_begun
        ]

        def fail_orphans() -> None:
            for value in orphans:
                value.set_exception(self._lost_error(worker))

        return fail_orphans

    def counts(self) -> dict[str, int]:
        with self._lock:
            owned, forks, pins = self._ledger.counts()
            return {"owned": owned, "values": len(self._values), "forks": forks, "pins": pins}

    def clear(self) -> None:
        with self._lock:
            values, self._values = self._values, {}
        values.clear()
