"""``pyc10d trace``: explains the files that PYC10D_TRACE=DIR writes."""

import argparse
import json
import sys
from pathlib import Path

from pyc10d.cli.trace import report, timeline
from pyc10d.cli.trace.files import TIMELINE_SUFFIX, Folder, TraceError, read_folder

_MOST_LISTED = 10


def register(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "trace",
        help="explain the traces of a job",
        description="Name a job's first disagreement and slowest rank, and write its timeline.",
        epilog="example: PYC10D_TRACE=traces pyc10d run -n 4 train.py; pyc10d trace traces",
        allow_abbrev=False,
    )
    parser.add_argument("folder", type=Path, metavar="DIR", help="what PYC10D_TRACE was set to")
    parser.add_argument("--job", metavar="ID", help="a job's id or its start (default: the latest)")
    parser.add_argument(
        "--timeline",
        type=Path,
        metavar="FILE",
        help=f"where to write the timeline (default: DIR/ID{TIMELINE_SUFFIX})",
    )
    parser.set_defaults(execute=_execute)


def _say(message: str) -> None:
    print(f"pyc10d trace: {message}", file=sys.stderr)


def _execute(arguments: argparse.Namespace) -> int:
    try:
        _explain(arguments.folder, arguments.job, arguments.timeline)
    except TraceError as error:
        _say(str(error))
        return 1
    return 0


def _listed(jobs: list[str]) -> str:
    return ", ".join(jobs[:_MOST_LISTED]) + (", ..." if len(jobs) > _MOST_LISTED else "")


def _choose_job(folder: Folder, path: Path, wanted: str | None) -> str:
    written = {job: max(t.written_ns for t in ranks.values()) for job, ranks in folder.jobs.items()}
    jobs = sorted(written, key=written.__getitem__, reverse=True)
    matches = [job for job in jobs if wanted and job.startswith(wanted.lower())]
    # The file that cannot be read may well be of the latest job.
    if folder.too_new and not matches:
        raise TraceError(folder.too_new[0])
    if not jobs:
        raise TraceError(
            f"there are no traces in {path}. Run the job with PYC10D_TRACE={path}; each rank "
            "writes its file when a call fails, and at exit."
        )
    if wanted is None:
        if len(jobs) > 1:
            _say(
                f"{path} holds {len(jobs)} jobs; showing the latest. "
                f"For another, pass --job with one of {_listed(jobs[1:])}"
            )
        return jobs[0]
    if len(matches) != 1:
        raise TraceError(
            f"--job {wanted} matches {len(matches)} jobs; choose one of {_listed(matches or jobs)}"
        )
    return matches[0]


def _explain(path: Path, wanted: str | None, output: Path | None) -> None:
    folder = read_folder(path)
    for note in folder.skipped[:_MOST_LISTED]:
        _say(f"skipped {note}")
    if len(folder.skipped) > _MOST_LISTED:
        _say(f"skipped {len(folder.skipped) - _MOST_LISTED} more")
    job = _choose_job(folder, path, wanted)
    print(*report.lines(job, folder.jobs[job]), sep="\n", flush=True)
    output = output or path / f"{job}{TIMELINE_SUFFIX}"
    try:
        output.write_text(json.dumps(timeline.merge(folder.jobs[job])))
    except OSError as problem:
        raise TraceError(
            f"cannot write the timeline {output}: {problem.strerror}. "
            "Choose another place with --timeline FILE."
        ) from None
    print(f"Timeline: {output} (open it at https://ui.perfetto.dev)")
