"""Runs a worker's ReferenceCounts: the owned values, and the messages that the counts ask for.

Any thread, finalizer or signal handler may change a reference. Each change is only queued, which
needs no lock and cannot be left half done, and `flush` applies them in order.
"""

import collections
import contextlib
import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from pyc10d.futures import Future
from pyc10d.rpc.reference_counts import ForkData, ReferenceCounts
from pyc10d.rpc.workers import Workers


class Value(Future[Any]):
    """What a reference refers to, on its owner. Its result may be a Failure."""

    is_begun = False  # the call that makes it has arrived


class References:
    """`wake` tells the reply thread that a flush is needed."""

    def __init__(self, workers: Workers, wake: Callable[[], None]) -> None:
        self._workers, self._wake = workers, wake
        self._counts = ReferenceCounts(workers.rank, workers.capacity, workers.infos)
        self._changes: collections.deque[tuple[Any, ...]] = collections.deque()
        self._values: dict[int, Value] = {}
        self._confirmations: dict[int, Future[None]] = {}
        self._marked_seen = collections.Counter[int]()
        self._marked_sent: dict[int, int] = {}  # by lost worker, until all have been seen
        self._dead: set[int] = set()
        self.needs_flush = self.is_awaited = False
        self.new_reference = self._counts.new_reference

    # ---- From any thread ----

    def request_flush(self) -> None:
        if not self.needs_flush:
            self.needs_flush = True
            self._wake()

    def _change(self, *method_and_arguments: Any) -> None:
        self._changes.append(method_and_arguments)
        if not self.needs_flush:
            self.request_flush()

    def join(self, worker: int) -> None:
        self._change(self._counts.join, worker)

    def create(self, first: ForkData) -> None:
        self._change(self._counts.create, first)

    def drop(self, fork: int) -> None:
        self._change(self._counts.drop, fork)

    def share(self, parents: Sequence[ForkData], receiver: int) -> list[ForkData]:
        children = list(map(self._counts.new_fork, parents))
        for parent, child in zip(parents, children, strict=True):
            self._change(self._counts.share, parent.fork, child, receiver)
        return children

    def withdraw(self, forks: Sequence[ForkData]) -> None:
        for fork in forks:
            self._change(self._counts.withdraw, fork)

    def arrive(self, forks: Sequence[ForkData], sender: int, creates_first: bool) -> None:
        """Once for each marked message."""
        self._change(self._arrive, forks, sender, creates_first)

    def is_confirmed(self, fork: int) -> bool:
        return self._counts.is_confirmed(fork)

    def confirmations(self, forks: Sequence[int]) -> list[Future[None]]:
        """Has the forks, which have just arrived, confirmed without the usual delay."""
        futures: list[Future[None]] = [Future() for _ in forks]
        self._changes.append((self._await_confirmations, forks, futures))
        self.needs_flush = self.is_awaited = True
        self._wake()
        return futures

    def value_of(self, reference: int) -> Value:
        """The caller holds a handle. The value may come before or after this."""
        if (value := self._values.get(reference)) is None:
            value = self._values.setdefault(reference, Value())
            if self._counts.creator_of(reference) in self._dead:
                self._fail_orphan(reference, value)
        return value

    def made_value(self, reference: int) -> Value | None:
        value = self._values.get(reference)
        return value if value is not None and value.done() else None

    def _fail_orphan(self, reference: int, value: Value) -> None:
        with contextlib.suppress(RuntimeError):  # value_of and _forget_creator may both find it
            value.set_exception(self._workers.lost_error(self._counts.creator_of(reference)))

    def counts(self) -> dict[str, int]:
        owned, forks, pins = self._counts.counts()
        values, changes = len(self._values), len(self._changes)
        return {"owned": owned, "values": values, "forks": forks, "pins": pins, "changes": changes}

    def clear(self) -> None:
        values, self._values = self._values, {}
        values.clear()

    # ---- From the reply thread ----

    def receive(self, sender: int, batch: Any) -> bool:
        """Returns whether somebody is waiting, here or there, for what a flush would do."""
        is_urgent, messages = pickle.loads(batch)
        self._changes.extend([(self._counts.receive, sender, each) for each in messages])
        self.needs_flush = True
        return bool(is_urgent or self._confirmations)

    def lose(self, worker: int, marked: int) -> None:
        self._marked_sent[worker] = marked

    def _arrive(self, forks: Sequence[ForkData], sender: int, creates_first: bool) -> None:
        if creates_first and forks:
            self._counts.begin(forks[0].reference)
            self.value_of(forks[0].reference).is_begun = True
        for fork in forks:
            self._counts.arrive(fork, sender)
        self._marked_seen[sender] += 1

    def _await_confirmations(self, forks: Sequence[int], futures: list[Future[None]]) -> None:
        self._confirmations.update(zip(forks, futures, strict=True))
        self._counts.confirmed += filter(self._counts.is_confirmed, forks)

    def _is_finished(self, reference: int) -> bool:
        """If the call that makes the value is yet to come, it takes the reference up again."""
        if self._counts.is_held(reference) or (value := self._values.get(reference)) is None:
            return False
        creator = self._counts.creator_of(reference)
        return value.is_begun or creator == self._workers.rank or creator in self._dead

    def flush(
        self, send: Callable[[int, bytes], None], watch: Callable[[int], None]
    ) -> list[Callable[[], None]]:
        """Returns what is to run elsewhere, since it may run the user's code."""
        self.needs_flush = self.is_awaited = False
        counts, tasks = self._counts, []
        for _ in range(len(self._changes)):
            method, *arguments = self._changes.popleft()
            method(*arguments)
        for worker, marked in list(self._marked_sent.items()):
            if self._marked_seen[worker] >= marked:
                del self._marked_sent[worker]
                tasks += self._forget_creator(worker)

        batches = collections.defaultdict(list)
        for worker, message in counts.outbox:
            batches[worker].append(message)
        freed = [self._values.pop(each, None) for each in counts.freed if self._is_finished(each)]
        confirmed = [self._confirmations.pop(fork, None) for fork in counts.confirmed]
        watched = counts.watched
        counts.outbox, counts.freed, counts.confirmed, counts.watched = [], [], [], set()
        for worker, messages in batches.items():
            send(worker, pickle.dumps((bool(self._confirmations), messages)))
        for worker in watched:
            watch(worker)
        tasks += [functools.partial(each.set_result, None) for each in confirmed if each]
        return [*tasks, freed.clear] if freed else tasks

    def _forget_creator(self, worker: int) -> list[Callable[[], None]]:
        """Once all that a dead worker sent has been counted."""
        self._dead.add(worker)
        self._counts.lose(worker)
        orphans = {
            reference: value
            for reference, value in self._values.copy().items()
            if self._counts.creator_of(reference) == worker and not value.is_begun
        }
        self._counts.freed += orphans
        return [functools.partial(self._fail_orphan, *each) for each in orphans.items()]
