"""Time and peak memory of a backward pass over a chain of eight ops, block by block and whole.

python bench/fusion.py
"""

import statistics
import sys
import time
import tracemalloc

import numpy as np

from pyc10d.tensor import Tensor, engine
from pyc10d.tensor.graph import Array

COUNT, TURNS = 16_000_000, 7


def main() -> None:
    x = Tensor(np.random.default_rng(0).standard_normal(COUNT, np.float32), requires_grad=True)
    root = x.mul(0.5).tanh().add(1).sigmoid().mul(3).exp().neg().tanh().sum().grad_fn
    assert root is not None

    def backward(fuses: bool) -> Array:
        (gradient,) = engine.leaf_gradients([(root, np.ones((), np.float32))], True, fuses).values()
        return gradient

    if not np.array_equal(backward(True), backward(False)):
        sys.exit("the two passes gave different gradients")
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for fuses in [False, True] * TURNS:
        start = time.perf_counter()
        backward(fuses)
        seconds[fuses].append(time.perf_counter() - start)
    for fuses, title in ((False, "whole"), (True, "in blocks")):
        tracemalloc.start()
        backward(fuses)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"{title:10}{1e3 * statistics.median(seconds[fuses]):6.0f} ms{peak / 2**20:6.0f} MiB")


if __name__ == "__main__":
    main()
