"""Compares the ranks' calls: where they first disagree, and who kept the others waiting."""

import collections
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pyc10d.cli.trace.files import Call, Group, RankTrace

Views = dict[int, Group]  # one group, as each rank with a file recorded it


@dataclass(frozen=True)
class Disagreement:
    group: Group
    sequence: int
    sides: list[tuple[list[int], str]]  # ranks, and what they did
    time_ns: int
    began_earlier: bool = False  # among calls that are no longer recorded


class Delay(NamedTuple):
    rank: int
    waited_ns: int
    calls: int


def _groups(traces: Mapping[int, RankTrace]) -> list[Views]:
    by_id: dict[str, Views] = collections.defaultdict(dict)
    for rank, trace in sorted(traces.items()):
        for group in trace.groups:
            by_id[group.id][rank] = group
    return list(by_id.values())


def _rounds(views: Views) -> Iterator[tuple[int, dict[int, Call]]]:
    """Each call in order, as made by the ranks that have a record of it."""
    for number in sorted({number for view in views.values() for number in view.calls}):
        yield number, {r: view.calls[number] for r, view in views.items() if number in view.calls}


def _first_in_group(views: Views) -> Disagreement | None:
    # A rank whose last call failed had good reason to make no more.
    lasts = {rank: max(view.calls) for rank, view in views.items() if view.calls}
    lasts = {r: last for r, last in lasts.items() if not views[r].calls[last].event.has_failed}
    for sequence, calls in _rounds(views):
        alike = collections.defaultdict(list)
        for rank, call in calls.items():
            alike[call.digest, call.history].append(rank)
        absent = [rank for rank, last in lasts.items() if last < sequence]
        if len(alike) == 1 and not absent:
            continue
        sides = [(ranks, calls[ranks[0]].event.text) for ranks in alike.values()]
        for last in sorted({lasts[rank] for rank in absent}):
            ranks = [rank for rank in absent if lasts[rank] == last]
            text = views[ranks[0]].calls[last].event.text
            sides.append((ranks, f"never reached it, and stopped after call {last}, {text}"))
        time_ns = min(call.event.start_ns for call in calls.values())
        began_earlier = len({call.history for call in calls.values()}) > 1
        return Disagreement(views[min(views)], sequence, sides, time_ns, began_earlier)
    return None


def first_disagreement(traces: Mapping[int, RankTrace]) -> Disagreement | None:
    found = filter(None, map(_first_in_group, _groups(traces)))
    return min(found, key=lambda each: each.time_ns, default=None)


def slowest_rank(traces: Mapping[int, RankTrace]) -> Delay | None:
    """Charges each call's longest wait to the rank that began it last."""
    waited: collections.Counter[int] = collections.Counter()
    counts: collections.Counter[int] = collections.Counter()
    for views in _groups(traces):
        for sequence, calls in _rounds(views):
            if sequence == 0:  # creating a group measures start-up, not the program
                continue
            arrival_ns, last = max((call.event.start_ns, rank) for rank, call in calls.items())
            # A broadcast's root, say, may have left before the last rank came.
            wait_ns = max(
                min(c.event.end_ns, arrival_ns) - c.event.start_ns for c in calls.values()
            )
            if wait_ns > 0:
                waited[last] += wait_ns
                counts[last] += 1
    if not waited:
        return None
    rank, waited_ns = waited.most_common(1)[0]
    return Delay(rank, waited_ns, counts[rank])
