"""The reference counts of a job, with messages delayed at random and workers that come and die."""

import random

import pytest

from pyc10d.rpc.reference_counts import ForkData, ReferenceCounts


class Creation(ForkData):
    """The fork in the call that makes the value."""


def share(counts, parent, receiver):
    counts.share(parent.fork, child := counts.new_fork(parent), receiver)
    return child


class Job:
    def __init__(self, seed):
        self.random = random.Random(seed)
        size = self.random.randint(1, 5)
        self.counts = {rank: ReferenceCounts(rank, 100, range(size)) for rank in range(size)}
        self.may_grow = seed % 2
        self.known = {rank: set(range(size)) for rank in range(size)}  # less those it saw die
        self.size, self.handles, self.in_flight, self.untold, self.made = size, [], [], set(), set()

    def collect(self, rank):
        counts = self.counts[rank]
        self.in_flight += [(rank, to, message) for to, message in counts.outbox]
        counts.outbox.clear()

    def act(self):
        rank, choice = self.random.choice(list(self.counts)), self.random.random()
        counts, own = self.counts[rank], [each for each in self.handles if each[0] == rank]
        if choice < 0.02 and len(self.counts) > 1:
            return self.kill(rank)
        if choice < 0.06 and self.may_grow:
            return self.admit()
        if choice < 0.15:
            counts.create(first := counts.new_reference(self.choose_peer(rank)))
            self.handles.append((rank, first))
            self.in_flight.append((rank, first.owner, Creation(*share(counts, first, first.owner))))
        elif own and choice < 0.6:
            to = self.choose_peer(rank)
            self.in_flight.append((rank, to, share(counts, self.random.choice(own)[1], to)))
        elif own:
            self.drop(self.random.choice(own))
        self.collect(rank)

    def choose_peer(self, rank):
        return self.random.choice(sorted(self.known[rank] if self.may_grow else range(self.size)))

    def admit(self):
        """The newcomer gets the oldest member's list, on which there may be dead workers."""
        rank, members = self.size, self.known[min(self.counts)] | {self.size}
        for other, counts in self.counts.items():
            counts.join(rank)
            self.known[other].add(rank)
            self.collect(other)
        self.counts[rank], self.known[rank] = ReferenceCounts(rank, 100, members), members
        self.untold |= {(dead, rank) for dead in members - self.counts.keys()}
        self.size += 1

    def drop(self, handle):
        self.handles.remove(handle)
        self.counts[handle[0]].drop(handle[1].fork)
        self.collect(handle[0])

    def kill(self, rank):
        del self.counts[rank]
        self.handles = [handle for handle in self.handles if handle[0] != rank]
        self.in_flight = [
            each for each in self.in_flight if each[0] != rank or self.random.random() < 0.7
        ]
        self.untold |= {(rank, other) for other in self.counts}

    def deliver(self):
        """A worker hears of a death after the dead one's last message, in any other order."""
        pairs = {each[:2] for each in self.in_flight}
        if (news := sorted(self.untold - pairs)) and (
            not self.in_flight or self.random.random() < 0.3
        ):
            dead, rank = self.random.choice(news)
            self.untold.remove((dead, rank))
            if rank in self.counts:
                self.counts[rank].lose(dead)
                self.known[rank].discard(dead)
        elif self.in_flight:
            sender, rank, message = self.in_flight.pop(self.random.randrange(len(self.in_flight)))
            if rank in self.counts and isinstance(message, ForkData):
                if isinstance(message, Creation):
                    self.counts[rank].begin(message.reference)
                    self.made.add(message.reference)
                self.counts[rank].arrive(message, sender)
                self.handles.append((rank, message))
            elif rank in self.counts:
                self.counts[rank].receive(sender, message)
        else:
            return False
        if rank in self.counts:
            self.collect(rank)
        return True

    def assert_held_values_live(self):
        travelling = [
            m for _, to, m in self.in_flight if isinstance(m, ForkData) and to in self.counts
        ]
        for data in [handle[1] for handle in self.handles] + travelling:
            if data.owner in self.counts and data.reference in self.made:
                assert self.counts[data.owner].is_held(data.reference)


@pytest.mark.parametrize("block", range(4))
def test_a_value_lives_while_it_is_held_and_no_longer(block):
    for seed in range(400 * block, 400 * (block + 1)):
        job = Job(seed)
        for _ in range(80):
            job.act() if job.random.random() < 0.5 else job.deliver()
            job.assert_held_values_live()
        while job.deliver() or job.handles:
            job.assert_held_values_live()
            if job.handles and job.random.random() < 0.3:
                job.drop(job.random.choice(job.handles))
        assert all(counts.counts() == (0, 0, 0) for counts in job.counts.values()), seed
