"""Puts a job's traces into words. Ranks are numbered as at start-up."""

import collections
import textwrap
from collections.abc import Iterator, Mapping

from pyc10d.cli import wording
from pyc10d.cli.trace import analysis
from pyc10d.cli.trace.files import Group, RankTrace


def _name(ranks: list[int], group: Group) -> str:
    renamed = [group.names.get(rank, rank) for rank in ranks]
    note = "" if renamed == ranks else f" ({wording.ranks(renamed)} after the shrink)"
    return wording.ranks(ranks) + note


def _disagreement(traces: Mapping[int, RankTrace]) -> Iterator[str]:
    found = analysis.first_disagreement(traces)
    if found is None:
        yield "First disagreement: none among the recorded calls"
        return
    group = f"group {found.group.id} ({wording.ranks(found.group.names)})"
    if found.began_earlier:
        yield f"First disagreement: before call {found.sequence} of {group}"
        yield "  The calls that differed are no longer recorded. The first that can be compared:"
    else:
        yield f"First disagreement: call {found.sequence} of {group}"
    for ranks, text in found.sides:
        yield f"  {_name(ranks, found.group)}: {text}"


def _slowest(traces: Mapping[int, RankTrace]) -> Iterator[str]:
    delay = analysis.slowest_rank(traces)
    if delay is None:
        yield "Slowest rank: none; no recorded call waited for a rank with a file"
        return
    trace = traces[delay.rank]
    yield (
        f"Slowest rank: rank {delay.rank} (pid {trace.pid} on {trace.host}); the others waited "
        f"{wording.duration(delay.waited_ns)} for it in {wording.count(delay.calls, 'call')}"
    )
    if len({trace.host for trace in traces.values()}) > 1:
        yield "  This compares the clocks of several hosts, and is only as good as they agree."


def _errors(traces: Mapping[int, RankTrace]) -> Iterator[str]:
    raised = [(error, rank) for rank, trace in traces.items() for error in trace.errors]
    alike = collections.defaultdict(list)
    for error, rank in sorted(raised, key=lambda pair: pair[0].time_ns):
        alike[error.type, error.message].append(rank)
    yield "Errors, the earliest first:" if alike else "Errors: none"
    for (kind, message), ranks in alike.items():
        yield f"  {kind} on {wording.ranks(ranks)}:"
        yield textwrap.indent(message, "    ")


def lines(job: str, traces: Mapping[int, RankTrace]) -> Iterator[str]:
    size = max(trace.world_size for trace in traces.values())
    yield f"Job {job}: {wording.count(size, 'rank')}"
    if missing := set(range(size)) - traces.keys():
        yield f"No file from {wording.ranks(missing)}"
        yield "  A rank writes none if it is killed, frozen or still running, and one on another"
        yield "  host writes to that host's folder."
    yield from _disagreement(traces)
    yield from _slowest(traces)
    yield from _errors(traces)
