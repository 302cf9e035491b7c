"""The ledgers of a job, with every message delayed at random and workers that die."""

import random

import pytest

from pyc10d.rpc.ownership import Ledger, Ticket


class Creation(Ticket):
    """The ticket in the call that makes the value."""


class Job:
    def __init__(self, seed):
        self.random = random.Random(seed)
        size = self.random.randint(1, 5)
        self.ledgers = {rank: Ledger(rank, size) for rank in range(size)}
        self.size, self.handles, self.in_flight, self.untold, self.made = size, [], [], set(), set()

    def collect(self, rank):
        ledger = self.ledgers[rank]
        self.in_flight += [(rank, to, message) for to, message in ledger.outbox]
        ledger.outbox.clear()

    def act(self):
        rank, choice = self.random.choice(list(self.ledgers)), self.random.random()
        ledger, own = self.ledgers[rank], [each for each in self.handles if each[0] == rank]
        if choice < 0.02 and len(self.ledgers) > 1:
            return self.kill(rank)
        if choice < 0.15:
            first = ledger.create(self.random.randrange(self.size))
            self.handles.append((rank, first))
            self.in_flight.append(
                (rank, first.owner, Creation(*ledger.share(first.fork, first.owner)))
            )
        elif own and choice < 0.6:
            to = self.random.randrange(self.size)
            self.in_flight.append((rank, to, ledger.share(self.random.choice(own)[1].fork, to)))
        elif own:
            self.drop(self.random.choice(own))
        self.collect(rank)

    def drop(self, handle):
        self.handles.remove(handle)
        self.ledgers[handle[0]].drop(handle[1].fork)
        self.collect(handle[0])

    def kill(self, rank):
        del self.ledgers[rank]
        self.handles = [handle for handle in self.handles if handle[0] != rank]
        self.in_flight = [
            each for each in self.in_flight if each[0] != rank or self.random.random() < 0.7
        ]
        self.untold |= {(rank, other) for other in self.ledgers}

    def deliver(self):
        """A worker hears of a death after the dead one's last message, in any other order."""
        pairs = {each[:2] for each in self.in_flight}
        if (news := sorted(self.untold - pairs)) and (
            not self.in_flight or self.random.random() < 0.3
        ):
            dead, rank = self.random.choice(news)
            self.untold.remove((dead, rank))
            if rank in self.ledgers:
                self.ledgers[rank].lose(dead)
        elif self.in_flight:
            sender, rank, message = self.in_flight.pop(self.random.randrange(len(self.in_flight)))
            if rank in self.ledgers and isinstance(message, Ticket):
                if isinstance(message, Creation):
                    self.ledgers[rank].begin(message.reference)
                    self.made.add(message.reference)
                self.ledgers[rank].arrive(message, sender)
                self.handles.append((rank, message))
            elif rank in self.ledgers:
                self.ledgers[rank].receive(sender, message)
        else:
            return False
        if rank in self.ledgers:
            self.collect(rank)
        return True

    def assert_held_values_live(self):
        travelling = [
            m for _, to, m in self.in_flight if isinstance(m, Ticket) and to in self.ledgers
        ]
        for ticket in [handle[1] for handle in self.handles] + travelling:
            if ticket.owner in self.ledgers and ticket.reference in self.made:
                assert self.ledgers[ticket.owner].is_held(ticket.reference)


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
        assert all(ledger.counts() == (0, 0, 0) for ledger in job.ledgers.values()), seed
