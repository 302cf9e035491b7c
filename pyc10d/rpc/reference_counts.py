"""Who holds each remote reference, as one worker sees it. There is no I/O and no lock here.

Every handle is a fork, with an id of its own, and the owner keeps a value while it knows of any. A
worker that passes a handle on pins its own fork until the owner has confirmed the new one. Nothing
depends on the order in which messages arrive.

When a worker dies, forks that it passed on may not have reached their owners yet. So its forks, and
the pins for it, stay until every live worker has said that it has none unconfirmed from the dead.
One that has joined since, or has put that death behind it, says so when it is asked.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

ADD, CONFIRM, RELEASE, DROP, CLEAR, CLEAR_TOO = range(6)

Message = tuple[Any, ...]


class ForkData(NamedTuple):
    """Travels with a handle."""

    owner: int
    reference: int
    fork: int


@dataclass(slots=True)
class _Fork:
    owner: int
    reference: int
    parent: int | None  # the worker whose pin keeps the value until this is confirmed
    is_confirmed: bool
    is_dropped: bool = False
    pins: int = 0


class ReferenceCounts:
    """After each call, its user empties `outbox`, `freed`, `confirmed` and `watched`.

    Any thread may call `new_reference`, `new_fork`, `creator_of` and `is_confirmed`.
    `members` are the first workers, by default all. Those who join later have higher ranks.
    """

    def __init__(self, rank: int, size: int, members: Iterable[int] | None = None) -> None:
        self._rank, self._size = rank, size
        self._live = set(range(size) if members is None else members)
        self._ids = itertools.count(rank, size)
        self._forks: dict[int, _Fork] = {}
        self._pins: dict[int, tuple[int, int]] = {}  # by child fork: its holder, and the own fork
        self._holders: dict[int, dict[int, int]] = {}  # by owned reference and fork
        self._dead = set(range(rank)) - self._live
        self._unsettled: set[int] = set()  # the dead whose forks and pins are still kept
        self._uncleared: set[int] = set()  # those of them that this worker is not yet clear of
        self._early: dict[int, list[Message]] = {}  # for workers who have yet to be heard of
        self._clears: dict[int, set[int]] = {}  # by dead worker: who is clear of it
        self.outbox: list[tuple[int, Message]] = []
        self.freed: list[int] = []
        self.confirmed: list[int] = []
        self.watched: set[int] = set()  # whose death must be reported through `lose`

    def creator_of(self, reference: int) -> int:
        return reference % self._size

    def is_confirmed(self, fork: int) -> bool:
        return (own := self._forks.get(fork)) is not None and own.is_confirmed

    def is_held(self, reference: int) -> bool:
        return reference in self._holders

    def counts(self) -> tuple[int, int, int]:
        return len(self._holders), len(self._forks), len(self._pins)

    def new_reference(self, owner: int) -> ForkData:
        """The first fork has the reference's own id. It goes with the call that makes the value."""
        reference = next(self._ids)
        return ForkData(owner, reference, reference)

    def new_fork(self, parent: ForkData) -> ForkData:
        return ForkData(parent.owner, parent.reference, next(self._ids))

    def create(self, first: ForkData) -> None:
        self._hold(first, None)

    def begin(self, reference: int) -> None:
        """On the owner, before that call arrives. Nothing pins the first fork until its ADD."""
        self._holders.setdefault(reference, {})[reference] = self.creator_of(reference)

    def share(self, fork: int, data: ForkData, receiver: int) -> None:
        own = self._forks[fork]
        self.watched.add(receiver)
        if own.owner == self._rank and receiver != self._rank:
            self._holders[own.reference][data.fork] = receiver
        else:
            own.pins += 1
            self._pins[data.fork] = receiver, fork
        if receiver in self._dead:
            self.withdraw(data)

    def withdraw(self, data: ForkData) -> None:
        """For a fork that was never sent."""
        self._unpin(data.fork)
        self._forget(data.reference, data.fork)

    def arrive(self, data: ForkData, sender: int) -> None:
        if sender == data.owner != self._rank:
            self._forks[data.fork] = _Fork(data.owner, data.reference, None, True)
        else:
            self._hold(data, sender)

    def drop(self, fork: int) -> None:
        if own := self._forks.get(fork):  # unless Ctrl-C came before its `create`
            own.is_dropped = True
            self._retire(fork)

    def receive(self, sender: int, message: Message) -> None:
        kind, *ids = message
        if kind == ADD:
            self._holders.setdefault(ids[0], {})[ids[1]] = sender
            self._send(sender, CONFIRM, ids[1])
        elif kind == CONFIRM:
            self._confirm(ids[0])
        elif kind == RELEASE:
            self._unpin(ids[0])
        elif kind == DROP:
            self._forget(*ids)
        else:
            self._hear_clear(sender, ids[0], kind == CLEAR)

    def _hear_clear(self, sender: int, dead: int, may_answer: bool) -> None:
        if dead in self._unsettled or dead not in self._dead:
            self._clears.setdefault(dead, set()).add(sender)
            self.watched.add(dead)
        # A worker that died before this one heard of it could not reach this one.
        if may_answer and dead not in self._unsettled and dead not in self._live:
            self._send(sender, CLEAR_TOO, dead)
        self._settle()

    def join(self, worker: int) -> None:
        self._live.add(worker)
        self.outbox += [(worker, message) for message in self._early.pop(worker, [])]
        for dead in self._unsettled - self._uncleared:
            self._send(worker, CLEAR, dead)

    def lose(self, worker: int) -> None:
        """Everything from that worker has arrived, and nothing more will."""
        self._dead.add(worker)
        self._live.discard(worker)
        self._unsettled.add(worker)
        self._uncleared.add(worker)
        for fork in [fork for fork, own in self._forks.items() if own.owner == worker]:
            self._confirm(fork)  # there is no value left to keep
        self._announce_clears()

    def _send(self, worker: int, *message: int) -> None:
        if worker in self._live:
            self.outbox.append((worker, message))
        elif worker not in self._dead:
            self._early.setdefault(worker, []).append(message)

    def _hold(self, data: ForkData, parent: int | None) -> None:
        self._forks[data.fork] = _Fork(data.owner, data.reference, parent, False)
        if data.owner == self._rank:
            self._holders.setdefault(data.reference, {})[data.fork] = self._rank
        if data.owner == self._rank or data.owner in self._dead:
            self._confirm(data.fork)
        else:
            self._send(data.owner, ADD, data.reference, data.fork)

    def _confirm(self, fork: int) -> None:
        own = self._forks.get(fork)
        if own is None or own.is_confirmed:
            return
        own.is_confirmed = True
        self.confirmed.append(fork)
        if own.parent == self._rank:
            self._unpin(fork)
        elif own.parent is not None:
            self._send(own.parent, RELEASE, fork)
        self._retire(fork)
        if own.parent in self._uncleared:
            self._announce_clears()

    def _unpin(self, child: int) -> None:
        if pin := self._pins.pop(child, None):
            self._forks[pin[1]].pins -= 1
            self._retire(pin[1])

    def _retire(self, fork: int) -> None:
        own = self._forks.get(fork)
        if own and own.is_dropped and own.is_confirmed and not own.pins:
            del self._forks[fork]
            if own.owner == self._rank:
                self._forget(own.reference, fork)
            else:
                self._send(own.owner, DROP, own.reference, fork)

    def _forget(self, reference: int, fork: int) -> None:
        holders = self._holders.get(reference)
        if holders and holders.pop(fork, None) is not None and not holders:
            del self._holders[reference]
            self.freed.append(reference)

    def _announce_clears(self) -> None:
        waiting = {own.parent for own in self._forks.values() if not own.is_confirmed}
        for dead in self._uncleared - waiting:
            self._uncleared.remove(dead)
            self._clears.setdefault(dead, set()).add(self._rank)
            for worker in self._live - {self._rank}:
                self._send(worker, CLEAR, dead)
        self._settle()

    def _settle(self) -> None:
        unsettled, clears = self._unsettled, self._clears
        if not unsettled or any(self._live - clears.get(dead, set()) for dead in unsettled):
            return
        while unsettled:
            del clears[unsettled.pop()]
        for child in [child for child, pin in self._pins.items() if pin[0] in self._dead]:
            self._unpin(child)
        for reference, holders in list(self._holders.items()):
            for fork in [fork for fork, holder in holders.items() if holder in self._dead]:
                self._forget(reference, fork)
