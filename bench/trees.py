"""Time `average` on 200 small arrays, beside one array of their total size.

    pyc10d run -n 2 bench/trees.py

Before each call every rank rewrites its arrays, as a training step would, and passes a barrier.
The variants take turns. A figure is the slowest rank's median call, in microseconds, and the ratio
is that of the tree to `average` on the one array.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pyc10d
from pyc10d.cli.bench.sizes import format_size
from pyc10d.parallel import average

ARRAYS, TURNS, CALLS = 200, 8, 12
ELEMENTS = [16, 256, 1024, 4096, 16384]

Arrays = Sequence[NDArray[Any]]


def take_turn(call: Callable[[], object], arrays: Arrays) -> list[float]:
    seconds = []
    for _ in range(CALLS):
        for array in arrays:
            array.fill(pyc10d.get_rank())
        pyc10d.barrier()
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    if not all(np.allclose(array, (pyc10d.get_world_size() - 1) / 2) for array in arrays):
        sys.exit("a mean is wrong")
    return seconds


def measure(elements: int) -> NDArray[np.float64]:
    whole = np.empty(ARRAYS * elements, np.float32)
    tree = {f"layer{index}": np.empty(elements, np.float32) for index in range(ARRAYS)}
    parts, mean = list(tree.values()), pyc10d.ReduceOp.AVG
    variants: list[tuple[Callable[[], object], Arrays]] = [
        (functools.partial(pyc10d.all_reduce, whole, mean), [whole]),
        (functools.partial(average, whole), [whole]),
        (lambda: [pyc10d.all_reduce(part, mean) for part in parts], parts),
        (functools.partial(average, tree), parts),
    ]
    seconds: list[list[float]] = [[] for _ in variants]
    for _ in range(TURNS):
        for samples, variant in zip(seconds, variants, strict=True):
            samples += take_turn(*variant)
    medians = np.array([1e6 * statistics.median(samples) for samples in seconds])
    pyc10d.all_reduce(medians, pyc10d.ReduceOp.MAX)
    return medians


def show(*cells: str) -> None:
    if pyc10d.get_rank() == 0:
        print("".join(f"{cell:>17}" for cell in cells[:-1]) + f"{cells[-1]:>7}", flush=True)


def main() -> None:
    pyc10d.init_process_group()
    show(
        "each array", "all_reduce(one)", "average(one)", "all_reduce each", "average(tree)", "ratio"
    )
    for elements in ELEMENTS:
        times = measure(elements)
        show(format_size(4 * elements), *(f"{t:.0f}" for t in times), f"{times[3] / times[1]:.2f}")
    pyc10d.destroy_process_group()


if __name__ == "__main__":
    main()
