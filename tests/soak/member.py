"""What one rank of a trial does: traffic until an error, a new group, and traffic again."""

import os
import time
import traceback
from dataclasses import dataclass

import numpy as np

import pyc10d
from soak.traffic import Traffic, WrongResultError

_PATIENCE_S = 60


@dataclass(frozen=True)
class Order:
    kind: str  # lap, run or grow
    size: int | None = None  # that the group is to have after a failure; None to shrink it
    address: str | None = None  # for a newcomer, as is the rank
    rank: int = -1


@dataclass(frozen=True)
class Event:
    """Ranks are given as their processes' numbers, or as None until a newcomer's is known."""

    kind: str  # started, lap, parked, error, regrouped, refused, wrong or crashed
    rank: int
    at: float
    generation: int
    members: tuple[int, ...]
    named: tuple[int, ...] = ()
    text: str = ""


class _Member:
    def __init__(self, plan, rank, pipe):
        self._plan, self._rank, self._pipe = plan, rank, pipe
        self._members, self._generation = tuple(range(plan.size)), 0

    def tell(self, kind, error=None, text=""):
        named = tuple(self._members[rank] for rank in getattr(error, "ranks", ()))
        text = f"{type(error).__name__}: {error}" if error else text
        now = time.monotonic()
        self._pipe.send(Event(kind, self._rank, now, self._generation, self._members, named, text))

    def _work(self):
        """Parks after each lap, to spare the CPU, until it is told to run."""
        if None in self._members:
            self._introduce()
        traffic, is_running = Traffic(f"{self._plan.seed} {self._generation}"), False
        while True:
            traffic.lap()
            if is_running:
                self.tell("lap")
                continue
            self.tell("parked", text=pyc10d.join_address())
            self._order = self._pipe.recv()
            is_running = self._order.kind == "run"
            if self._order.kind == "grow":
                return self._grow(replace=False)

    def _introduce(self):
        table = np.empty((len(self._members), 2), np.int64)
        pyc10d.all_gather_into_tensor(table, np.array([self._rank, self._generation], np.int64))
        members, self._generation = tuple(table[:, 0].tolist()), int(table[:, 1].max())
        assert all(old in (None, new) for old, new in zip(self._members, members, strict=True))
        self._members = members
        self.tell("regrouped")

    def _grow(self, replace):
        rank = pyc10d.get_rank()
        group = pyc10d.grow_group(self._order.size, replace=replace, timeout=_PATIENCE_S)
        assert (group.rank(), group.size()) == (rank, self._order.size)
        ranks = range(group.size())
        self._members = tuple(None if r in group.joined else self._members[r] for r in ranks)
        self._generation += 1

    def _shrink(self):
        self._members = tuple(self._members[rank] for rank in pyc10d.shrink_group().shrunk_from)
        self._generation += 1
        assert self._members[pyc10d.get_rank()] == self._rank
        self.tell("regrouped")

    def live(self):
        self.tell("started")
        self._order = order = self._pipe.recv()
        timeout_s = _PATIENCE_S if order.address else self._plan.timeout_s
        pyc10d.init_process_group(
            None, order.address, timeout_s, rank=order.rank, transport=self._plan.transport
        )
        if order.address:
            self._members = (None,) * pyc10d.get_world_size()
        while True:
            try:
                while True:
                    self._work()
            except (pyc10d.PeerLostError, pyc10d.DistTimeoutError) as error:
                self.tell("error", error)
            try:
                self._grow(replace=True) if self._order.size else self._shrink()
            except pyc10d.PeerLostError as error:
                self.tell("refused", error)
                return


def main(plan, rank, host, environment, pipe):
    os.environ.clear()
    os.environ.update(environment)
    member = _Member(plan, rank, pipe)
    try:
        if host:
            host.enter()
        member.live()
    except WrongResultError as error:
        member.tell("wrong", error)
    except (EOFError, BrokenPipeError):
        pass  # the tool has gone
    except Exception:
        member.tell("crashed", text=traceback.format_exc())
