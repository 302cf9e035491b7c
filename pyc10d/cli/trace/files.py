"""Reads a folder of traces, and checks each file so that the analysis can trust it."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pyc10d._version import TRACE_FORMAT, TRACE_VERSION

TIMELINE_SUFFIX = ".timeline.json"
_MOST_RANKS = 1 << 20
_T = TypeVar("_T")


class TraceError(Exception):
    """There is nothing to report on."""


class _ForeignError(Exception):
    pass


class _NewerError(Exception):
    pass


@dataclass(frozen=True)
class Event:
    text: str
    start_ns: int
    end_ns: int  # when the file was written, if it had not ended
    has_ended: bool
    has_failed: bool


@dataclass(frozen=True)
class Call:
    event: Event
    digest: str
    history: str


@dataclass(frozen=True)
class Group:
    id: str
    names: dict[int, int]  # from each member's rank at start-up to the one that errors use
    calls: dict[int, Call]  # by sequence
    transfers: list[Event]


@dataclass(frozen=True)
class Error:
    type: str
    message: str
    time_ns: int


@dataclass(frozen=True)
class RankTrace:
    job: str
    rank: int
    world_size: int
    host: str
    pid: int
    written_ns: int
    errors: list[Error]
    groups: list[Group]


@dataclass
class Folder:
    jobs: dict[str, dict[int, RankTrace]] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    too_new: list[str] = field(default_factory=list)


def _get(entry: Any, name: str, kind: type[_T]) -> _T:
    value = entry.get(name) if isinstance(entry, dict) else None
    if not isinstance(value, kind) or (isinstance(value, int) and not 0 <= value < 1 << 63):
        raise ValueError(f"{name!r} is missing or invalid")
    return value


def _event(entry: Any, written_ns: int) -> Event:
    text, start_ns = _get(entry, "text", str), _get(entry, "start_ns", int)
    has_ended = entry.get("end_ns") is not None
    end_ns = _get(entry, "end_ns", int) if has_ended else written_ns
    return Event(text, start_ns, max(start_ns, end_ns), has_ended, _get(entry, "failed", bool))


def _group(entry: Any, rank: int, written_ns: int) -> Group:
    members, names = _get(entry, "members", list), _get(entry, "ranks", list)
    are_numbers = all(isinstance(number, int) for number in members + names)
    if not are_numbers or len(members) != len(names) or rank not in members:
        raise ValueError("a group's members are invalid")
    calls = {
        _get(call, "sequence", int): Call(
            _event(call, written_ns), _get(call, "digest", str), _get(call, "history", str)
        )
        for call in _get(entry, "calls", list)
    }
    transfers = [_event(transfer, written_ns) for transfer in _get(entry, "transfers", list)]
    return Group(_get(entry, "id", str), dict(zip(members, names, strict=True)), calls, transfers)


def _read_file(path: Path) -> RankTrace:
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict) or content.get("format") != TRACE_FORMAT:
        raise _ForeignError
    if (version := _get(content, "version", int)) > TRACE_VERSION:
        raise _NewerError(
            f"{path.name} has version {version} of the trace format, and this pyc10d reads up to "
            f"version {TRACE_VERSION}; upgrade pyc10d to read it"
        )
    job, written_ns = _get(content, "job", str), _get(content, "written_ns", int)
    rank, size = _get(content, "rank", int), _get(content, "world_size", int)
    if not re.fullmatch("[0-9a-f]+", job) or not rank < size <= _MOST_RANKS:
        raise ValueError("its job, rank or world size is invalid")
    errors = [
        Error(_get(error, "type", str), _get(error, "message", str), _get(error, "time_ns", int))
        for error in _get(content, "errors", list)
    ]
    groups = [_group(group, rank, written_ns) for group in _get(content, "groups", list)]
    host, pid = _get(content, "host", str), _get(content, "pid", int)
    return RankTrace(job, rank, size, host, pid, written_ns, errors, groups)


def _add(folder: Folder, path: Path) -> None:
    try:
        if path.suffix == ".partial":
            folder.skipped.append(f"{path.name}: its rank had not finished writing it")
            return
        if path.suffix != ".json" or not path.is_file():
            raise _ForeignError
        trace = _read_file(path)
    except _ForeignError:
        folder.skipped.append(f"{path.name}: it is not a pyc10d trace")
    except _NewerError as problem:
        folder.too_new.append(str(problem))
    except OSError as problem:
        folder.skipped.append(f"{path.name}: it cannot be read ({problem.strerror})")
    except (ValueError, RecursionError) as problem:
        folder.skipped.append(f"{path.name}: it is damaged or cut short ({problem})")
    else:
        ranks = folder.jobs.setdefault(trace.job, {})
        if trace.rank not in ranks or ranks[trace.rank].written_ns < trace.written_ns:
            ranks[trace.rank] = trace


def read_folder(path: Path) -> Folder:
    try:
        paths = sorted(path.iterdir())
    except OSError as problem:
        raise TraceError(
            f"cannot read the folder {path}: {problem.strerror}. "
            "Name the folder that PYC10D_TRACE was set to."
        ) from None
    folder = Folder()
    for each in paths:
        if not each.name.endswith(TIMELINE_SUFFIX):
            _add(folder, each)
    return folder
