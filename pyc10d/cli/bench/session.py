"""What every rank does: joins, agrees on what can be timed, and times it."""

import argparse
import contextlib
import datetime
import socket
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import pyc10d
from pyc10d.cli.bench import checks, machine, record, timing
from pyc10d.cli.bench.cases import Case, fitted_size
from pyc10d.cli.bench.catalog import COLLECTIVES, Collective
from pyc10d.cli.bench.errors import RefusalError, UnsupportedError
from pyc10d.cli.bench.reporter import Listener
from pyc10d.cli.bench.sides import Side, gloo, mpi, own
from pyc10d.cli.bench.sizes import format_size
from pyc10d.rendezvous.join import choose_transport
from pyc10d.rendezvous.launcher import Launch


@dataclass(frozen=True)
class _Step:
    collective: Collective
    dtype: str
    size: int
    sides: list[Side]


def _from_all(value: object) -> list[Any]:
    values: list[Any] = [None] * pyc10d.get_world_size()
    pyc10d.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def _refusing_together() -> Iterator[None]:
    """What one rank refuses, all do, so that rank 0 can report it."""
    reason = None
    try:
        yield
    except RefusalError as error:
        reason = str(error)
    reasons = _from_all(reason)
    for rank, reason in enumerate(reasons):
        if reason:
            raise RefusalError(f"on rank {rank}, {reason}" if rank else reason)


def _why_not(side: Side, case: Case) -> str | None:
    """Tries the call, since what a library lacks changes with its version."""
    try:
        side.enter()
        side.bind(case).call()
    except pyc10d.DistError:
        raise
    except (UnsupportedError, side.refusal) as error:
        return str(error).partition("\n")[0]
    return None


def _plan(
    arguments: argparse.Namespace, sides: list[Side], launch: Launch
) -> tuple[list[_Step], list[str]]:
    """The steps, and notes on what they leave out."""
    steps, notes, used = [], [], set()
    first_reasons: dict[str | None, str] = {}
    for collective in (COLLECTIVES[name] for name in arguments.collective):
        for dtype in ["uint8"] if collective.kind == "barrier" else arguments.dtype:
            smallest = fitted_size(collective, 1, dtype, launch.size)
            trial = Case(collective, smallest, dtype, arguments.op, launch.rank, launch.size)
            able = []
            for side in sides:
                if reason := _why_not(side, trial):
                    notes.append(f"{collective.name} without {side.label}: {reason}")
                    first_reasons.setdefault(side.algorithm, reason)
                else:
                    able.append(side)
                    used.add(side.algorithm)
            if any(side.library == "pyc10d" for side in able):
                sizes = {fitted_size(collective, s, dtype, launch.size) for s in arguments.sizes}
                steps += [_Step(collective, dtype, size, able) for size in sorted(sizes)]
    for algorithm in arguments.algorithm:
        if algorithm not in used:
            raise RefusalError(
                f"--algorithm {algorithm} fits no chosen collective: {first_reasons[algorithm]}"
            )
    return steps, list(dict.fromkeys(notes))


def _heading(
    arguments: argparse.Namespace, host: dict[str, Any], sides: list[Side], notes: list[str]
) -> record.Run:
    return record.Run(
        date=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        machine=host,
        versions=machine.versions(),
        libraries={side.label: side.description for side in sides},
        method={
            "summary": timing.METHOD,
            "turns": arguments.turns,
            "turn_seconds": arguments.turn_seconds,
            "calls_per_turn": [timing.FEWEST_CALLS, timing.MOST_CALLS],
            "variants": {
                name: remark
                for name in arguments.collective
                if (remark := COLLECTIVES[name].remark)
            },
        },
        notes=notes,
        results=[],
        warnings=[],
    )


def take_part(arguments: argparse.Namespace, launch: Launch, listener: Listener) -> None:
    """Only rank 0's listener hears anything."""

    def tell(**event: Any) -> None:
        if launch.rank == 0:
            listener(event)

    def warn_if_busy(when: str) -> bool:
        if reason := machine.why_too_busy():
            text = (
                f"the machine is too busy to time: {when} the run, {reason}. Stop other "
                "programs, or use no more ranks than CPUs."
            )
            tell(kind="warning", text=text)
        return reason is not None

    transports = arguments.transport or [choose_transport(None)]
    tcp_only = transports == ["tcp"]
    if "mpi" in arguments.compare:
        mpi.configure(launch, tcp_only)
    with contextlib.ExitStack() as cleanup:
        try:
            pyc10d.init_process_group(timeout=arguments.timeout, transport=transports[0])
            cleanup.callback(pyc10d.destroy_process_group)
            sides = own.start(transports, arguments.algorithm, arguments.timeout, cleanup)
        except ValueError as error:
            # Perhaps this rank's alone, so each must say its own.
            raise pyc10d.DistBackendError(str(error)) from None
        names = _from_all(socket.gethostname())
        with _refusing_together():
            if launch.rank == 0 and not arguments.relay:
                checks.check_outputs(arguments)
            checks.check_host(arguments, names.count(names[launch.rank]))
        host = machine.describe(launch.launcher)
        if "mpi" in arguments.compare:
            with _refusing_together():
                sides.append(mpi.start(launch.size, tcp_only, cleanup))
        if "gloo" in arguments.compare:
            with _refusing_together():
                sides.append(gloo.start(host["hosts"] == 1, arguments.timeout, cleanup))
        steps, notes = _plan(arguments, sides, launch)

        tell(kind="begin", run=asdict(_heading(arguments, host, sides, notes)))
        was_busy = warn_if_busy("before")
        for done, step in enumerate(steps):
            details = f" {step.dtype} {format_size(step.size)}" if step.size else ""
            tell(kind="progress", done=done, total=len(steps), text=step.collective.name + details)
            case = Case(
                step.collective, step.size, step.dtype, arguments.op, launch.rank, launch.size
            )
            results = timing.measure(case, step.sides, arguments.turns, arguments.turn_seconds)
            del case  # or two cases' arrays would exist at once
            tell(kind="results", results=[asdict(result) for result in results])
        if not was_busy:
            warn_if_busy("after")
    tell(kind="end")
