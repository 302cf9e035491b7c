"""Runs a worker's ReferenceCounts: its lock, the owned values, and the changes that it asks for."""

import collections
import functools
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any

from pyc10d.futures import Future
from pyc10d.rpc.reference_counts import ForkData, ReferenceCounts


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
        self._counts, self._lock = ReferenceCounts(rank, size), threading.RLock()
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

    def create(self, owner: int) -> ForkData:
        with self._lock:
            data = self._counts.create(owner)
        self.note_change()
        return data

    def drop(self, fork: int) -> None:
        """Takes no lock, since the collector may call it anywhere."""
        self._dropped.append(fork)
        self.note_change()

    def share(self, forks: Sequence[int], receiver: int) -> list[ForkData]:
        with self._lock:
            shared = [self._counts.share(fork, receiver) for fork in forks]
        self.note_change()
        return shared

    def withdraw(self, shared: Sequence[ForkData]) -> None:
        with self._lock:
            for data in shared:
                self._counts.withdraw(data)
        self.note_change()

    def arrive(self, shared: Sequence[ForkData], sender: int, creates_first: bool) -> None:
        """Once for each marked message."""
        with self._lock:
            if creates_first and shared:
                self._counts.begin(shared[0].reference)
                self.value_of(shared[0].reference).is_begun = True
            for data in shared:
                self._counts.arrive(data, sender)
            self._marked_seen[sender] += 1
        self.note_change()

    def is_confirmed(self, fork: int) -> bool:
        with self._lock:
            return self._counts.is_confirmed(fork)

    def confirmations(self, forks: Sequence[int]) -> list[Future[None]]:
        """For those that are not confirmed yet."""
        with self._lock:
            pending = [fork for fork in forks if not self._counts.is_confirmed(fork)]
            return [self._confirmations.setdefault(fork, Future()) for fork in pending]

    def value_of(self, reference: int) -> Value:
        """The caller holds a handle. The value may come before or after this."""
        with self._lock:
            if (value := self._values.get(reference)) is None:
                value = self._values[reference] = Value()
                if (creator := self._counts.creator_of(reference)) in self._dead:
                    value.set_exception(self._lost_error(creator))
            return value

    def made_value(self, reference: int) -> Value | None:
        value = self._values.get(reference)
        return value if value is not None and value.done() else None

    def receive(self, sender: int, batch: Any) -> bool:
        """Returns whether somebody is waiting, here or there, for what a flush would do."""
        is_urgent, changes = pickle.loads(batch)
        with self._lock:
            for message in changes:
                self._counts.receive(sender, message)
        self.needs_flush = True
        return bool(is_urgent or self._confirmations)

    def lose(self, worker: int, marked: int) -> None:
        self._marked_sent[worker] = marked

    def flush(
        self, send: Callable[[int, bytes], None], watch: Callable[[int], None]
    ) -> list[Callable[[], None]]:
        """Returns what is to run elsewhere, since it may run the user's code."""
        self.needs_flush, counts = False, self._counts
        tasks: list[Callable[[], None]] = []
        with self._lock:
            while self._dropped:
                counts.drop(self._dropped.popleft())
            for worker, marked in list(self._marked_sent.items()):
                if self._marked_seen[worker] >= marked:
                    del self._marked_sent[worker]
                    tasks.append(self._bury(worker))
            outbox, watched, counts.outbox, counts.watched = (
                counts.outbox,
                counts.watched,
                [],
                set(),
            )
            # A reference that was freed before its value came may have been taken up again since.
            freed = [
                self._values.pop(each, None) for each in counts.freed if not counts.is_held(each)
            ]
            confirmed = [self._confirmations.pop(fork, None) for fork in counts.confirmed]
            counts.freed, counts.confirmed = [], []
        batches = collections.defaultdict(list)
        for worker, message in outbox:
            batches[worker].append(message)
        for worker, changes in batches.items():
            send(worker, pickle.dumps((bool(self._confirmations), changes)))
        for worker in watched:
            watch(worker)
        tasks += [functools.partial(each.set_result, None) for each in confirmed if each]
        return [*tasks, freed.clear] if freed else tasks

    def _bury(self, worker: int) -> Callable[[], None]:
        self._dead.add(worker)
        self._counts.lose(worker)
        orphans = [
            value
            for reference, value in self._values.items()
            if self._counts.creator_of(reference) == worker and not value.is_begun
        ]

        def fail_orphans() -> None:
            for value in orphans:
                value.set_exception(self._lost_error(worker))

        return fail_orphans

    def counts(self) -> dict[str, int]:
        with self._lock:
            owned, forks, pins = self._counts.counts()
            return {"owned": owned, "values": len(self._values), "forks": forks, "pins": pins}

    def clear(self) -> None:
        with self._lock:
            values, self._values = self._values, {}
        values.clear()
