"""Merges a job's traces into Chrome's trace-event JSON, which Perfetto opens."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from pyc10d.cli import wording
from pyc10d.cli.trace.files import Event, RankTrace

_Slice = tuple[Event, dict[str, Any]]
# Keeps neighbours apart even after their times have been rounded.
_GAP_NS = 2


def _side_by_side(slices: list[_Slice]) -> list[list[_Slice]]:
    """The slices of one track must nest, so those that overlap get tracks of their own."""
    rows: list[list[_Slice]] = []
    for each in sorted(slices, key=lambda each: each[0].start_ns):
        for row in rows:
            if row[-1][0].end_ns + _GAP_NS <= each[0].start_ns:
                row.append(each)
                break
        else:
            rows.append([each])
    return rows


def _tracks(trace: RankTrace) -> Iterator[tuple[str, str, list[_Slice]]]:
    """Each track's name, category and slices."""
    for group in trace.groups:
        name = f"group {group.id[:6]} ({wording.ranks(group.names)})"
        for row in _side_by_side(
            [(call.event, {"sequence": n}) for n, call in group.calls.items()]
        ):
            yield name, "collective", row
        for row in _side_by_side([(transfer, {}) for transfer in group.transfers]):
            yield f"{name} transfers", "transfer", row


def _events(trace: RankTrace, origin_ns: int, ids: Iterator[int]) -> Iterator[dict[str, Any]]:
    # Real process ids may repeat across hosts.
    process = {"pid": trace.rank + 1, "tid": trace.rank + 1}
    title = f"rank {trace.rank} (pid {trace.pid} on {trace.host})"
    yield process | {"ph": "M", "name": "process_name", "args": {"name": title}}
    for error in trace.errors:
        yield process | {
            "ph": "i",
            "s": "p",
            "cat": "error",
            "name": error.type,
            "ts": (error.time_ns - origin_ns) / 1000,
            "args": {"message": error.message},
        }
    for name, category, row in _tracks(trace):
        track = process | {"tid": next(ids)}
        yield track | {"ph": "M", "name": "thread_name", "args": {"name": name}}
        for event, details in row:
            state = "failed" if event.has_failed else "done" if event.has_ended else "unfinished"
            yield track | {
                "ph": "X",
                "cat": category,
                "name": event.text.partition("(")[0],
                "ts": (event.start_ns - origin_ns) / 1000,
                "dur": (event.end_ns - event.start_ns) / 1000,
                "args": {"call": event.text, "state": state} | details,
            }


def _times(trace: RankTrace) -> Iterator[int]:
    yield trace.written_ns
    yield from (error.time_ns for error in trace.errors)
    for group in trace.groups:
        yield from (call.event.start_ns for call in group.calls.values())
        yield from (transfer.start_ns for transfer in group.transfers)


def merge(traces: Mapping[int, RankTrace]) -> dict[str, Any]:
    # Microseconds since 1970 would leave a double no room for the nanoseconds.
    origin_ns = min(min(_times(trace)) for trace in traces.values())
    ids = itertools.count(max(traces) + 2)
    events = [event for rank in sorted(traces) for event in _events(traces[rank], origin_ns, ids)]
    return {"traceEvents": events, "displayTimeUnit": "ns"}
