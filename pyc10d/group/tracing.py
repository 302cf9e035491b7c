"""With PYC10D_TRACE=DIR, writes each rank's latest calls at a failure and when it leaves the job.

docs/diagnosis.md gives the format.
"""

import json
import logging
import os
import socket
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pyc10d._native import Group, Record, failure_listeners
from pyc10d._net import settings
from pyc10d._version import TRACE_FORMAT, TRACE_VERSION
from pyc10d.errors import DistError
from pyc10d.rendezvous.join import Job

_MOST_GROUPS, _MOST_ERRORS = 64, 16


@dataclass
class _Trace:
    job: Job
    folder: Path
    pid: int = field(default_factory=os.getpid)
    groups: list[Group] = field(default_factory=list)
    errors: dict[str, dict[str, Any]] = field(default_factory=dict)


_folder: Path | None = None
_traces: dict[int, _Trace] = {}
_lock = threading.RLock()


def read_settings() -> None:
    global _folder
    name = settings.text("PYC10D_TRACE")
    _folder = None if name is None else Path(name).expanduser().absolute()
    if _folder is None:
        return
    try:
        _folder.mkdir(parents=True, exist_ok=True)
        if not os.access(_folder, os.W_OK):
            raise PermissionError("permission denied")
    except OSError as problem:
        raise ValueError(
            f"PYC10D_TRACE must name a folder that can be written: {problem}"
        ) from None


def is_on() -> bool:
    return _folder is not None


def follow(job: Job, group: Group) -> None:
    if _folder is not None:
        groups = _traces.setdefault(job.context.id, _Trace(job, _folder)).groups
        groups.append(group)
        if len(groups) > _MOST_GROUPS:
            del groups[1]  # the first is the default group, which outlives its subgroups


def finish(job: Job) -> None:
    if trace := _traces.pop(job.context.id, None):
        _write(trace)


def _note_failure(error: DistError) -> None:
    for trace in list(_traces.values()):
        if str(error) not in trace.errors and len(trace.errors) < _MOST_ERRORS:
            trace.errors[str(error)] = {
                "type": type(error).__name__,
                "message": str(error),
                "ranks": error.ranks,
                "time_ns": time.time_ns(),
            }
            _write(trace)


failure_listeners.append(_note_failure)


def _entry(record: Record, epoch_ns: int) -> dict[str, Any]:
    entry = {
        "text": record.text,
        "start_ns": record.start_ns + epoch_ns,
        "end_ns": record.end_ns + epoch_ns if record.end_ns else None,
        "failed": record.has_failed,
    }
    if record.is_transfer:
        return entry
    return entry | {
        "sequence": record.sequence,
        "digest": f"{record.digest:016x}",
        "history": f"{record.history:016x}",
    }


def _describe(group: Group, epoch_ns: int) -> dict[str, Any]:
    records = group.records()
    return {
        "id": f"{group.options.id:016x}",
        "members": list(group.options.members),
        "ranks": list(group.options.names),
        "calls": [_entry(record, epoch_ns) for record in records if not record.is_transfer],
        "transfers": [_entry(record, epoch_ns) for record in records if record.is_transfer],
    }


def _write(trace: _Trace) -> None:
    if trace.pid != os.getpid():
        return
    job, epoch_ns = trace.job, time.time_ns() - time.monotonic_ns()
    path = trace.folder / f"{job.peers[0].id:016x}-rank{job.rank}.json"
    with _lock:
        content = {
            "format": TRACE_FORMAT,
            "version": TRACE_VERSION,
            "job": f"{job.peers[0].id:016x}",
            "rank": job.rank,
            "world_size": len(job.peers),
            "host": socket.gethostname(),
            "pid": trace.pid,
            "written_ns": time.time_ns(),
            "errors": list(trace.errors.values()),
            "groups": [_describe(group, epoch_ns) for group in list(trace.groups)],
        }
        try:
            draft = path.with_suffix(".partial")
            draft.write_text(json.dumps(content))
            draft.replace(path)
        except OSError as problem:
            logging.getLogger("pyc10d").warning("cannot write the trace %s: %s", path, problem)
