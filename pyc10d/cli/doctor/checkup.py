"""Joins the job, and has rank 0 report on it."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import pyc10d
from pyc10d.cli import wording
from pyc10d.cli.doctor import advice, facts
from pyc10d.cli.doctor.facts import Facts
from pyc10d.group import world
from pyc10d.group.process_group import communicator_of
from pyc10d.rendezvous import launcher

_SIZES = {"8 B": 8, "1 MiB": 1 << 20}
_REPEATS = 11


def _table(everyone: list[Facts]) -> Iterator[str]:
    rows = [("rank", "host", "address", "CPUs", "ISA")]
    rows += [(str(f.rank), f.host_name, f.address, wording.spans(f.cpus), f.isa) for f in everyone]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()


def _transport(everyone: list[Facts]) -> str:
    hosts = facts.by_host(everyone)
    if len(everyone) == 1:
        return "none, with one rank"
    if everyone[0].transport == "tcp" or len(hosts) == len(everyone):
        return "TCP between all ranks"
    if len(hosts) == 1:
        return "shared memory between all ranks"
    near = [wording.ranks([each.rank for each in host]) for host in hosts if len(host) > 1]
    return f"shared memory among {' and among '.join(near)}; TCP between hosts"


def _single_copy(everyone: list[Facts]) -> Iterator[str]:
    hosts = facts.by_host(everyone)
    if everyone[0].transport == "tcp" or len(hosts) == len(everyone):
        return
    if len(hosts) > 1:
        yield "single copy: not probed across hosts; the first large transfer tries it"
    elif without := [each.rank for each in everyone if not each.has_single_copy]:
        yield (
            f"single copy: off for {wording.ranks(without)}, by PYC10D_SINGLE_COPY, ptrace_scope, "
            "seccomp or PID namespaces; large blocks take two copies"
        )
    else:
        yield "single copy: on"


def _time_all_reduce(byte_count: int) -> float:
    """The median, in nanoseconds, on the rank where it is longest."""
    rank, size = pyc10d.get_rank(), pyc10d.get_world_size()
    times = []
    for repeat in range(_REPEATS):
        pattern = np.arange(byte_count // 8, dtype=np.float64) + repeat + 1
        values = pattern * (rank + 1)
        pyc10d.barrier()
        start = time.perf_counter_ns()
        pyc10d.all_reduce(values)
        times.append(time.perf_counter_ns() - start)
        if not np.array_equal(values, pattern * (size * (size + 1) // 2)):
            raise pyc10d.DistError(
                f"all_reduce of {byte_count} bytes gave rank {rank} a wrong sum. Do not use this "
                "installation; report the fault, with this output.",
                [rank],
            )
    median = np.array([statistics.median(times)], np.float64)
    pyc10d.all_reduce(median, pyc10d.ReduceOp.MAX)
    return float(median[0])


def examine(timeout_s: float) -> None:
    launch = launcher.resolve(None, None)

    def say(*lines: str) -> None:
        if launch.rank == 0:
            print(*lines, sep="\n", flush=True)

    # Before joining, so that a job that cannot start still shows this much.
    say(
        f"pyc10d {pyc10d.__version__}",
        f"launcher: {launch.launcher}, {wording.count(launch.size, 'rank')}",
    )
    pyc10d.init_process_group(timeout=timeout_s)
    everyone: list[Any] = [None] * launch.size
    group = world.resolve(None)
    own = facts.collect(world.world_of(group).job, communicator_of(group).has_single_copy)
    pyc10d.all_gather_object(everyone, own)
    say(*_table(everyone), f"transport: {_transport(everyone)}", *_single_copy(everyone))
    for name, byte_count in _SIZES.items():
        say(f"all_reduce of {name}: correct, {wording.duration(_time_all_reduce(byte_count))}")
    say(*[f"warning: {text}" for text in advice.warnings(everyone)] or ["no warnings"])
    if launch.size == 1:
        say("To check several ranks, add -n 2, or start this under your launcher.")
    pyc10d.destroy_process_group()
