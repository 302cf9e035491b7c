"""Strikes a job with its planned faults, and judges what its ranks make of them."""

import contextlib
import os
import random
import signal
import time
from dataclasses import dataclass, field

from soak import wires
from soak.job import Job
from soak.member import Order

HANG, WRONG, MISNAMED, BAD_GROUP = PROBLEMS = ("hangs", "wrong", "misnamed", "bad groups")
_PATIENCE_S = 30
_LAPS_AFTER_A_HARMLESS_RESET = 10


@dataclass
class Result:
    kind: str
    has_second_kill: bool = False
    detection_s: float | None = None  # until the last of the ranks has its error
    problems: dict[str, str] = field(default_factory=dict)
    story: str = ""


class _Over(Exception):
    """The job cannot go on to its next fault."""


class _Trial:
    def __init__(self, plan, network, job):
        self._plan, self._network, self._job = plan, network, job
        self._members = tuple(range(plan.size))
        self._latest, self._groups, self._gone = {}, {}, set()
        self._suspects = {}  # by rank: whom its errors may name
        self._may_be_refused = set()
        self.results = [Result("start")]

    def _fail(self, problem, text):
        self.results[-1].problems.setdefault(problem, text)
        if problem != MISNAMED:
            raise _Over

    def _judge(self, event):
        rank, said = event.rank, f"rank {event.rank}: {event.text}"
        if event.kind in ("wrong", "crashed"):
            self._fail(WRONG, said)
        elif event.kind == "error":
            if not event.named or not set(event.named) <= self._suspects.get(rank, set()):
                self._fail(MISNAMED, said)
            if rank not in self._suspects:
                raise _Over
        elif event.kind == "refused":
            self._gone.add(rank)
            if rank not in self._may_be_refused:
                self._fail(BAD_GROUP, said)
        elif event.kind == "regrouped":
            first = self._groups.setdefault(event.generation, event.members)
            if first != event.members:
                self._fail(BAD_GROUP, f"two groups: {first} and {event.members}")

    def _listen(self, timeout_s):
        news, ended = self._job.hear(timeout_s)
        for event in news:
            self._latest[event.rank] = event
            self._judge(event)
        for rank in set(ended) - self._gone:
            self._fail(WRONG, f"rank {rank} ended, with status {self._job.exit_status(rank)}")

    def _await(self, is_done, what):
        deadline = time.monotonic() + _PATIENCE_S
        while not is_done():
            if time.monotonic() > deadline:
                self._fail(HANG, f"waited in vain for {what}")
            self._listen(0.1)

    def _are(self, kind, ranks):
        return all(rank in self._latest and self._latest[rank].kind == kind for rank in ranks)

    def _order(self, ranks, *order):
        for rank in ranks:
            del self._latest[rank]
            self._job.order(rank, Order(*order))

    def _lap(self):
        self._order(self._members, "lap")
        self._await(lambda: self._are("parked", self._members), "a lap with no fault")

    def _kill(self, rank, number=signal.SIGKILL):
        self._gone.add(rank)
        for suspects in self._suspects.values():
            suspects.add(rank)
        os.kill(self._job.pids[rank], number)

    def _strike(self, fault, healing):
        target, everyone = min(fault.targets), set(self._members)
        host = self._plan.layout and self._network[self._plan.layout[target]]
        self._suspects = {rank: set(fault.targets) for rank in everyone}
        if fault.kind == "kill":
            self._kill(target)
        elif fault.kind == "stop":
            os.kill(self._job.pids[target], signal.SIGSTOP)
        elif fault.kind == "reset":
            pids = {rank: self._job.pids[rank] for rank in everyone}
            ends = wires.reset(host, pids, target, random.Random(fault.delay_s))
            self._suspects = {rank: set(ends) for rank in everyone}
        else:
            wires.partition(self._network, host)
            healing.callback(wires.heal, self._network)
            self._suspects |= dict.fromkeys(fault.targets, everyone - fault.targets)
        self._may_be_refused = everyone - set(fault.survivors) - {fault.second_victim}

    def _settle(self, fault, struck_at):
        """Until the survivors have a group that works, and the other running ranks are refused."""
        result, since = self.results[-1], time.monotonic()
        running = set(self._members) - (fault.targets if fault.kind in ("kill", "stop") else set())

        def events(kind, start):
            return [event for event in self._job.events if event.kind == kind and event.at > start]

        def was_harmless():
            laps = len(events("lap", since)) / len(running)
            return fault.kind == "reset" and laps >= _LAPS_AFTER_A_HARMLESS_RESET

        def is_settled():
            # A group may hold a rank that is killed as it forms, and must then shrink again.
            parked = [rank for rank in running - self._gone if self._are("parked", [rank])]
            for rank in parked:
                members = self._latest[rank].members
                if members == fault.survivors:
                    continue
                if set(members) != {*fault.survivors, fault.second_victim}:
                    self._fail(BAD_GROUP, f"the group is {members}, not {fault.survivors}")
                self._order([rank], "run")
            return self._are("parked", running - self._gone)

        self._await(lambda: events("error", struck_at) or was_harmless(), "an error")
        if not events("error", struck_at):
            raise _Over  # an idle link may yet turn out to be broken, and confuse the next verdict
        if fault.second_victim is not None:
            time.sleep(fault.second_delay_s)
            self._kill(fault.second_victim)
            result.has_second_kill = True
        self._await(is_settled, "the shrink")
        first_errors = {event.rank: event.at for event in reversed(events("error", struck_at))}
        result.detection_s = max(first_errors.values()) - struck_at

    def _wake(self, rank):
        # It was away, so it cannot tell who left whom.
        self._suspects = {rank: set(range(self._plan.processes))}
        os.kill(self._job.pids[rank], signal.SIGCONT)
        if self._members:
            self._lap()
            self._await(lambda: rank in self._gone, "the woken rank's refusal")
        else:  # nobody went on, so it may
            self._await(lambda: rank in self._gone or self._are("parked", [rank]), "the woken rank")

    def _start(self, ranks):
        for rank in ranks:
            self._job.start(rank)
        self._await(lambda: self._are("started", ranks), "the processes")

    def _grow(self, fault):
        """Until all that should be in the larger or restored group are, and it works."""
        result, size, victim = self.results[-1], len(fault.survivors), fault.second_victim
        address = self._latest[min(fault.targets or self._members)].text
        self._start([number for number, _ in fault.newcomers])
        everyone = {*self._members, *dict(fault.newcomers)}
        self._suspects = {rank: set() for rank in everyone}

        def send_in(newcomers):
            for number, rank in newcomers:
                self._order([number], "lap", size, address, rank)

        def strike(rank, number=signal.SIGKILL):
            if rank not in self._members:
                for suspects in self._suspects.values():
                    suspects.add(None)
            self._kill(rank, number)

        def is_settled():
            for rank in everyone - self._gone:
                if self._are("parked", [rank]) and self._latest[rank].members != fault.survivors:
                    if victim not in self._latest[rank].members:
                        group = self._latest[rank].members
                        self._fail(BAD_GROUP, f"the group is {group}, not {fault.survivors}")
                    self._order([rank], "run", size)
            return self._are("parked", fault.survivors)

        count = len(self._job.events)
        self._order(self._members, "run" if fault.targets else "grow", size)
        time.sleep(fault.delay_s)
        struck_at = time.monotonic()
        for rank in fault.targets:
            strike(rank)
        send_in(fault.newcomers if victim is None else fault.newcomers[:-1])
        if victim is not None:
            time.sleep(fault.second_delay_s)
            strike(victim, signal.SIGSTOP if fault.second_freezes else signal.SIGKILL)
            result.has_second_kill = True
            send_in(fault.newcomers[-1:])
        self._await(is_settled, "the new group")
        errors = [event for event in reversed(self._job.events[count:]) if event.kind == "error"]
        first_errors = {event.rank: event.at for event in errors if event.rank in self._members}
        if fault.targets:
            result.detection_s = max(first_errors.values()) - struck_at
        if fault.second_freezes:
            self._kill(victim)
        self._members, self._suspects = fault.survivors, {}

    def run(self):
        self._start(self._members)
        self._lap()
        self.results.clear()
        for fault in self._plan.faults:
            self.results.append(Result(fault.kind))
            if fault.newcomers:
                self._may_be_refused = set()
                self._grow(fault)
                continue
            self._order(self._members, "run")
            time.sleep(fault.delay_s)
            with contextlib.ExitStack() as healing:
                struck_at = time.monotonic()
                self._strike(fault, healing)
                self._settle(fault, struck_at)
            self._members = fault.survivors
            if fault.kind == "stop":
                self._wake(min(fault.targets))
            self._suspects = {}
            if fault.kind in ("stop", "partition"):
                self._lap()


def run(plan, network):
    """Returns a Result for each fault that struck, or one of kind "start" if the job never ran."""
    with contextlib.closing(Job(plan, network)) as job:
        trial, start = _Trial(plan, network, job), time.monotonic()
        with contextlib.suppress(_Over):
            trial.run()
    trial.results[-1].story = "\n".join(
        f"  {e.at - start:7.3f} s, rank {e.rank} of {e.members}: {e.kind} {e.text}"
        for e in sorted(job.events, key=lambda event: event.at)
        if e.kind not in ("started", "lap", "parked")
    )
    return trial.results
