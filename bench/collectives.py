"""Time all_reduce and broadcast beside MPI through mpi4py and Gloo through torch.

    mpirun -n 2 python bench/collectives.py
    mpirun -n 2 python bench/collectives.py --transport tcp --compare mpi
    pyc10d run -n 4 bench/collectives.py --compare none --algorithm ring recursive_doubling

Before each call every rank rewrites its array, as a training step would, and passes a barrier.
The sides take turns, so that a change in the machine's state reaches them all. A figure is the
median over the turns of the slowest rank's median call. Each turn's last result is checked.
"""

import argparse
import contextlib
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sides import RIVALS, ROOT, Side, UnavailableError, force_mpi_onto_tcp, pyc10d_side
from sizes import format_size, parse_size

import pyc10d

COLLECTIVES = ["all_reduce", "broadcast"]
DTYPES = ["float16", "float32", "float64", "int8", "uint8", "int32", "int64"]
SIZES = ["8", "128", "1K", "8K", "64K", "256K", "1M", "4M", "16M", "64M"]
FEWEST_CALLS, MOST_CALLS = 3, 2000


class Case:
    """One collective on one array, with the result that it must give."""

    def __init__(self, collective: str, size: int, dtype: str) -> None:
        self.collective = collective
        count = size // np.dtype(dtype).itemsize

        def input_of(rank: int) -> NDArray[Any]:
            # Small whole numbers add up exactly in any order.
            return np.random.default_rng(rank).integers(0, 16, count, np.uint8).astype(dtype)

        self.input = input_of(pyc10d.get_rank())
        self.array = self.input.copy()
        self.expected = input_of(ROOT)
        if collective == "all_reduce":
            for rank in set(range(pyc10d.get_world_size())) - {ROOT}:
                self.expected += input_of(rank)

    def take_turn(self, side: Side, calls: int) -> tuple[float, float]:
        """Seconds for one call, and for one with its preparation; the same on every rank."""
        call = side.bind(self.collective, self.array)
        clock = time.perf_counter
        seconds = []
        turn_start = clock()
        for _ in range(calls):
            np.copyto(self.array, self.input)
            side.barrier()
            start = clock()
            call()
            seconds.append(clock() - start)
        pace = (clock() - turn_start) / calls
        if not np.array_equal(self.array, self.expected):
            sys.exit(f"{side.name} gave a wrong {self.collective} of {self.array.nbytes} bytes")
        slowest = np.array([statistics.median(seconds), pace])
        pyc10d.all_reduce(slowest, op=pyc10d.ReduceOp.MAX)
        return float(slowest[0]), float(slowest[1])


def measure(case: Case, sides: Sequence[Side], turns: int, turn_seconds: float) -> list[float]:
    """Seconds a call, for each side."""
    calls = []
    for side in sides:
        # A first call may connect or allocate, which would spoil the estimate.
        case.take_turn(side, 1)
        _, pace = case.take_turn(side, FEWEST_CALLS)
        calls.append(min(max(int(turn_seconds / pace), FEWEST_CALLS), MOST_CALLS))
    samples: list[list[float]] = [[] for _ in sides]
    for turn in range(turns):
        for index in np.roll(range(len(sides)), turn):
            samples[index].append(case.take_turn(sides[index], calls[index])[0])
    return [statistics.median(seconds) for seconds in samples]


def say(text: str) -> None:
    if pyc10d.get_rank() == 0:
        print(text, flush=True)


def print_table(collective: str, sides: Sequence[Side], arguments: argparse.Namespace) -> None:
    first, *others = (side.name for side in sides)
    headings = ["size", first, *others, *(f"{name}/{first}" for name in others)]

    def say_row(cells: Sequence[str]) -> None:
        widths = (max(len(heading), 9) for heading in headings)
        say("  ".join(cell.rjust(width) for cell, width in zip(cells, widths, strict=True)))

    say(f"\n{collective}, {arguments.dtype}, {pyc10d.get_world_size()} ranks, microseconds a call")
    say_row(headings)
    ratios = []
    for size in arguments.sizes:
        case = Case(collective, size, arguments.dtype)
        seconds = measure(case, sides, arguments.turns, arguments.turn_seconds)
        ratios.append([other / seconds[0] for other in seconds[1:]])
        figures = [*(1e6 * each for each in seconds), *ratios[-1]]
        say_row([format_size(size), *(f"{figure:.2f}" for figure in figures)])
    if others:
        means = (statistics.geometric_mean(column) for column in zip(*ratios, strict=True))
        say_row(["geo. mean", *[""] * len(sides), *(f"{mean:.2f}" for mean in means)])


def own_sides(collective: str, algorithms: Sequence[str]) -> list[Side]:
    sides = []
    for algorithm in algorithms:
        side = pyc10d_side(algorithm)
        try:
            side.bind(collective, np.zeros(1, np.float32))()
        except ValueError as error:
            say(f"leaving {algorithm} out of {collective}: {error}")
        else:
            sides.append(side)
    return sides


def rival_sides(arguments: argparse.Namespace, cleanup: contextlib.ExitStack) -> list[Side]:
    sides = []
    for name, start in RIVALS.items():
        if arguments.compare is None or name in arguments.compare:
            try:
                sides.append(start(arguments.dtype, cleanup))
            except UnavailableError as error:
                if arguments.compare is not None:
                    sys.exit(f"cannot compare with {name}: {error}")
                say(f"leaving {name} out: {error}")
    return sides


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--collective", nargs="+", choices=COLLECTIVES, default=COLLECTIVES)
    add(
        "--sizes",
        nargs="+",
        type=parse_size,
        default=[parse_size(size) for size in SIZES],
        help=f"in bytes (default: {' '.join(SIZES)})",
    )
    add("--dtype", choices=DTYPES, default="float32")
    add("--transport", choices=["auto", "shm", "tcp"], help="tcp also holds MPI to TCP")
    add("--algorithm", nargs="+", default=["auto"], help="ratios are to the first of these")
    add("--compare", nargs="+", choices=[*RIVALS, "none"], help="default: all that can run")
    add("--turns", type=int, default=7, help="for each side and size (default: %(default)s)")
    add("--turn-seconds", type=float, default=0.03, help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.turns < 1 or not 0 <= arguments.turn_seconds <= 3600:
        parser.error("--turns must be at least 1, and --turn-seconds from 0 to 3600")
    item_size = np.dtype(arguments.dtype).itemsize
    if any(size % item_size for size in arguments.sizes):
        parser.error(f"--sizes must be multiples of {item_size}, the size of one {arguments.dtype}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.transport == "tcp":
        force_mpi_onto_tcp()
    pyc10d.init_process_group(transport=arguments.transport)
    if pyc10d.get_world_size() < 2:
        sys.exit("this needs two ranks or more: start it with mpirun -n 2 or pyc10d run -n 2")
    ours = {name: own_sides(name, arguments.algorithm) for name in arguments.collective}
    if not any(ours.values()):
        sys.exit("nothing to time: give --algorithm one of the names listed above")
    with contextlib.ExitStack() as cleanup:
        rivals = rival_sides(arguments, cleanup)
        for side in rivals:
            say(f"{side.name}: {side.description}")
        for collective, sides in ours.items():
            if sides:
                print_table(collective, sides + rivals, arguments)
    pyc10d.destroy_process_group()


if __name__ == "__main__":
    main()
