"""Show that a rank needs at most 16 MiB beyond the caller's arrays, and fail if it needs more.

    python bench/memory.py

Starts one job for each transport. A figure is the highest resident size that any rank reached
during the call, shared mappings included, less what it had before init_process_group. All calls of
a job share one group, so whatever an earlier call kept counts against the later ones.
"""

import argparse
import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import pyc10d
from pyc10d.cli.bench.sizes import format_size, parse_size

MIB = 1 << 20
LIMIT_MIB = 16
SIZES = ["1M", "8M", "64M", "512M"]
TRANSPORTS = ["shm", "tcp"]
ALGORITHMS = {
    "all_reduce": ["auto", "ring", "recursive_doubling", "direct", "ordered"],
    "broadcast": ["auto", "ring", "tree"],
} | {
    name: ["auto"]
    for name in ("reduce", "gather", "scatter", "all_gather", "reduce_scatter", "all_to_all")
}
# Arrays repeat this row, so that filling and checking them makes no large temporary.
ROW = np.arange(1024, dtype=np.float32)


def status_bytes(field: str) -> int:
    match = re.search(rf"^{field}:\s*(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE)
    if not match:
        sys.exit(f"this kernel does not report {field} in /proc/self/status")
    return int(match[1]) * 1024


def forget_peak() -> None:
    # Where this is denied the peak carries over, which only makes the check stricter.
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def call(
    collective: str, algorithm: str, rows: NDArray[np.float32]
) -> list[tuple[NDArray[np.float32], NDArray[np.float32]]]:
    """Gives each output, and what all its rows must be. Each rank's start as ROW + rank."""
    rank, size = pyc10d.get_rank(), pyc10d.get_world_size()
    total = ROW * size + sum(range(size))
    inputs, outputs = (
        np.split(half[: len(half) // size * size], size)
        for half in np.split(rows[: len(rows) // 2 * 2], 2)
    )
    of_each_rank = [(output, ROW + source) for source, output in enumerate(outputs)]
    match collective:
        case "all_reduce":
            pyc10d.all_reduce(rows, algorithm=algorithm)
            return [(rows, total)]
        case "broadcast":
            pyc10d.broadcast(rows, 0, algorithm=algorithm)
            return [(rows, ROW)]
        case "reduce":
            pyc10d.reduce(rows, 0)
            return [(rows, ROW + rank if rank else total)]
        case "gather":
            pyc10d.gather(inputs[0], None if rank else outputs, 0)
            return [] if rank else of_each_rank
        case "scatter":
            pyc10d.scatter(outputs[0], None if rank else inputs, 0)
            return [(outputs[0], ROW)]
        case "all_gather":
            pyc10d.all_gather(outputs, inputs[0])
        case "reduce_scatter":
            pyc10d.reduce_scatter(outputs[0], inputs)
            return [(outputs[0], total)]
        case _:
            pyc10d.all_to_all(outputs, inputs)
    return of_each_rank


def peak_bytes(collective: str, algorithm: str, rows: NDArray[np.float32]) -> int:
    """The resident size that this rank reaches in one call, whose result is checked."""
    rows[:] = ROW + pyc10d.get_rank()
    forget_peak()
    results = call(collective, algorithm, rows)
    peak = status_bytes("VmHWM")
    for output, row in results:
        if output.size and ((output.min(axis=0) != row) | (output.max(axis=0) != row)).any():
            sys.exit(f"{collective} with {algorithm} gave a wrong result for {rows.nbytes} bytes")
    return peak


def run_rank(sizes: list[int]) -> None:
    rows = np.ones((max(sizes) // ROW.nbytes, len(ROW)), np.float32)
    init_process_group = pyc10d.init_process_group  # loads the modules, which are no scratch memory
    baseline = status_bytes("VmRSS")
    init_process_group()

    def say_row(heading: str, cells: list[str]) -> None:
        if pyc10d.get_rank() == 0:
            print(f"{heading:30}", *(f"{cell:>8}" for cell in cells))

    say_row("MiB beyond the arrays", [format_size(size) for size in sizes])
    worst = 0.0
    for collective, algorithms in ALGORITHMS.items():
        for algorithm in algorithms:
            peaks = [
                peak_bytes(collective, algorithm, rows[: size // ROW.nbytes]) for size in sizes
            ]
            extra = (np.array(peaks) - baseline) / MIB
            pyc10d.all_reduce(extra, op=pyc10d.ReduceOp.MAX)
            say_row(f"{collective} {algorithm}", [f"{each:.1f}" for each in extra])
            worst = max(worst, extra.max())
    failed = worst > LIMIT_MIB and pyc10d.get_rank() == 0
    pyc10d.destroy_process_group()
    if failed:
        sys.exit(f"a rank took {worst:.1f} MiB, over the limit of {LIMIT_MIB} MiB")


def run_job(transport: str, ranks: int, sizes: list[int]) -> bool:
    print(f"{transport}, {ranks} ranks", flush=True)
    launcher = [sys.executable, "-m", "pyc10d", "run", "-n", str(ranks)]
    command = [*launcher, __file__, "--as-rank", "--sizes", *map(str, sizes)]
    return subprocess.call(command, env=os.environ | {"PYC10D_TRANSPORT": transport}) == 0


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=4, help="default: %(default)s")
    parser.add_argument("--transport", nargs="+", choices=TRANSPORTS, default=TRANSPORTS)
    parser.add_argument(
        "--sizes",
        nargs="+",
        type=parse_size,
        default=[parse_size(size) for size in SIZES],
        help=f"in bytes (default: {' '.join(SIZES)})",
    )
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if any(size % ROW.nbytes for size in arguments.sizes):
        parser.error(f"--sizes must be multiples of {format_size(ROW.nbytes)}")
    if arguments.as_rank:
        run_rank(arguments.sizes)
        return
    failed = [
        name for name in arguments.transport if not run_job(name, arguments.ranks, arguments.sizes)
    ]
    if failed:
        sys.exit(f"failed over {' and '.join(failed)}")
    print(f"every rank stayed within {LIMIT_MIB} MiB")


if __name__ == "__main__":
    main()
