"""What a seed means: a job, its faults, and who should be left after each."""

import random
from dataclasses import dataclass

KINDS = ("kill", "stop", "reset", "partition")
HOSTS = 3


@dataclass(frozen=True)
class Fault:
    kind: str
    delay_s: float
    targets: frozenset[int]  # one rank, or one side of a partition
    survivors: tuple[int, ...]  # empty if no group may go on
    second_victim: int | None
    second_delay_s: float  # from the first error


@dataclass(frozen=True)
class Plan:
    seed: int
    size: int
    transport: str
    layout: tuple[int, ...] | None  # each rank's host, if the job is in namespaces
    timeout_s: float
    faults: tuple[Fault, ...]


def _has_quorum(side, electors):
    return 2 * len(side) > len(electors) or (
        2 * len(side) == len(electors) and min(electors) in side
    )


def _fault(dice, kind, members, layout):
    targets = {dice.choice(members)}
    if kind == "partition":
        host = layout[min(targets)]
        targets = {rank for rank in members if layout[rank] == host}
    survivors = set(members) if kind == "reset" else set(members) - targets
    if kind in ("stop", "partition") and not _has_quorum(survivors, members):
        survivors = targets if kind == "partition" else set()
    second = None
    if len(survivors) > 1 and dice.random() < 0.3:
        victim = dice.choice(sorted(survivors))
        if kind == "kill" or _has_quorum(survivors - {victim}, set(members) - {victim}):
            second, survivors = victim, survivors - {victim}
    second_delay_s = dice.uniform(0, dice.choice((0.005, 0.05, 0.05 if kind == "kill" else 1.2)))
    delay_s = dice.uniform(0, 0.04)
    return Fault(
        kind, delay_s, frozenset(targets), tuple(sorted(survivors)), second, second_delay_s
    )


def make(seed):
    dice = random.Random(seed)
    size, place = dice.randint(2, 6), dice.choice(("shm", "tcp", "hosts", "hosts", "hosts"))
    transport, layout = place, None
    if place == "hosts":
        transport = dice.choice(("auto", "auto", "tcp"))
        layout = [0, 1, *(dice.randrange(HOSTS) for _ in range(size - 2))]
        layout = tuple(dice.sample(layout, size))
    members, faults = tuple(range(size)), []
    while len(members) > 1 and len(faults) < 4:
        spans_hosts = layout and len({layout[rank] for rank in members}) > 1
        kind = dice.choices(KINDS, (1, 1, 2, 3) if spans_hosts else (1, 1, 0, 0))[0]
        faults.append(_fault(dice, kind, members, layout))
        members = faults[-1].survivors
    return Plan(seed, size, transport, layout, dice.choice((1.0, 1.5, 2.0)), tuple(faults))
