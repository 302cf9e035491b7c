"""What one rank of a trial does: traffic until an error, a shrink, and traffic again."""

import os
import time
import traceback
from dataclasses import dataclass

import pyc10d
from soak.traffic import Traffic, WrongResultError


@dataclass(frozen=True)
class Event:
    """Ranks are numbered as at the start of the job."""

    kind: str  # started, lap, parked, error, shrunk, refused, wrong or crashed
    rank: int
    at: float
    shrinks: int
    members: tuple[int, ...]
    named: tuple[int, ...] = ()
    text: str = ""


class _Member:
    def __init__(self, plan, rank, pipe):
        self._plan, self._rank, self._pipe = plan, rank, pipe
        self._members, self._shrinks = tuple(range(plan.size)), 0

    def tell(self, kind, error=None, text=""):
        named = tuple(self._members[rank] for rank in getattr(error, "ranks", ()))
        text = f"{type(error).__name__}: {error}" if error else text
        now = time.monotonic()
        self._pipe.send(Event(kind, self._rank, now, self._shrinks, self._members, named, text))

    def _work(self):
        """Parks after each lap, to spare the CPU, until it is told to run."""
        traffic, order = Traffic(f"{self._plan.seed} {self._shrinks}"), "lap"
        while True:
            traffic.lap()
            self.tell("lap" if order == "run" else "parked")
            if order != "run":
                order = self._pipe.recv()

    def live(self):
        self.tell("started")
        self._pipe.recv()
        pyc10d.init_process_group(transport=self._plan.transport, timeout=self._plan.timeout_s)
        while True:
            try:
                self._work()
            except (pyc10d.PeerLostError, pyc10d.DistTimeoutError) as error:
                self.tell("error", error)
            try:
                kept = pyc10d.shrink_group().shrunk_from
            except pyc10d.PeerLostError as error:
                self.tell("refused", error)
                return
            self._members = tuple(self._members[rank] for rank in kept)
            self._shrinks += 1
            assert self._members[pyc10d.get_rank()] == self._rank
            self.tell("shrunk")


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
