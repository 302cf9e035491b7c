"""What a seed means: a job, its faults, and who should be left after each."""

import random
from dataclasses import dataclass

KINDS = ("kill", "stop", "reset", "partition", "replace", "join")
HOSTS = 3
_MOST_RANKS, _MOST_FAULTS = 6, 6


@dataclass(frozen=True)
class Fault:
    """Processes are numbered as they start, so the first ones by their ranks."""

    kind: str
    delay_s: float
    targets: frozenset[int]  # one rank, or one side of a partition
    survivors: tuple[int, ...]  # by rank; empty if no group may go on
    second_victim: int | None
    second_delay_s: float  # from the first error, or from the newcomers' start
    newcomers: tuple[tuple[int, int], ...] = ()  # each with the rank that it asks for
    second_freezes: bool = False


@dataclass(frozen=True)
class Plan:
    seed: int
    size: int
    transport: str
    layout: tuple[int, ...] | None  # each process's host, if the job is in namespaces
    timeout_s: float
    faults: tuple[Fault, ...]
    processes: int


def _has_quorum(side, electors):
    return 2 * len(side) > len(electors) or (2 * len(side) == len(electors) and electors[0] in side)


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
        if kind == "kill" or _has_quorum(survivors - {victim}, [m for m in members if m != victim]):
            second, survivors = victim, survivors - {victim}
    second_delay_s = dice.uniform(0, dice.choice((0.005, 0.05, 0.05 if kind == "kill" else 1.2)))
    delay_s = dice.uniform(0, 0.04)
    survivors = tuple(member for member in members if member in survivors)
    return Fault(kind, delay_s, frozenset(targets), survivors, second, second_delay_s)


def _growth(dice, kind, members, first_new):
    """A second victim, who may be a newcomer, is made up for by one more newcomer, the last."""
    after, targets = list(members), set()
    if kind == "replace":
        ranks = [dice.randrange(len(members))]
        targets = {members[ranks[0]]}
    else:
        ranks = list(range(len(members), min(len(members) + dice.randint(1, 2), _MOST_RANKS)))
        after += ranks
    for number, rank in enumerate(ranks):
        after[rank] = first_new + number
    second, freezes, stayers = None, False, [member for member in members if member in after]
    if dice.random() < 0.6:
        is_new = len(stayers) == 1 or dice.random() < 0.5
        second = first_new if is_new else dice.choice(stayers)
        freezes = is_new and len(stayers) > 2 and dice.random() < 0.3
        ranks.append(after.index(second))
        after[ranks[-1]] = first_new + len(ranks) - 1
    delays = dice.uniform(0, 0.04), dice.uniform(0, dice.choice((0.01, 0.05, 0.2)))
    newcomers = tuple(enumerate(ranks, first_new))
    return Fault(
        kind, delays[0], frozenset(targets), tuple(after), second, delays[1], newcomers, freezes
    )


def make(seed, timeout_s=None):
    dice = random.Random(seed)
    size = dice.randint(2, _MOST_RANKS)
    place = dice.choice(("shm", "tcp", "hosts", "hosts", "hosts"))
    transport, layout = place, None
    if place == "hosts":
        transport = dice.choice(("auto", "auto", "tcp"))
        layout = dice.sample([0, 1, *(dice.randrange(HOSTS) for _ in range(size - 2))], size)
    members, processes, faults = tuple(range(size)), size, []
    while members and len(faults) < _MOST_FAULTS:
        spans_hosts = layout and len({layout[member] for member in members}) > 1
        weights = [1, 1, 2, 3, 3, 3] if spans_hosts else [1, 1, 0, 0, 2, 2]
        weights[:5] = weights[:5] if len(members) > 1 else [0] * 5
        weights[5] *= len(members) < _MOST_RANKS
        kind = dice.choices(KINDS, weights)[0]
        if kind in ("replace", "join"):
            faults.append(_growth(dice, kind, members, processes))
        else:
            faults.append(_fault(dice, kind, members, layout))
        members, processes = faults[-1].survivors, processes + len(faults[-1].newcomers)
        layout = layout and (*layout, *(dice.randrange(HOSTS) for _ in faults[-1].newcomers))
    timeout_s = timeout_s or dice.choice((1.0, 1.5, 2.0))
    return Plan(seed, size, transport, layout, timeout_s, tuple(faults), processes)
