"""One collective's arrays, and the result that it must give."""

import functools
import importlib
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyc10d.cli.bench.catalog import ROOT, Collective

Array = NDArray[Any]

_FOLDS: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
# Inputs repeat, which makes them quick to build. A prime, so that a misplaced block still shows.
_PERIOD = 4093
# Inputs and results are whole numbers below this, so exact in every dtype and in any order.
_NEVER = 127


def dtype_of(name: str) -> np.dtype[Any]:
    return np.dtype(importlib.import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name)


def fitted_size(collective: Collective, size: int, dtype: str, ranks: int) -> int:
    """Rounded down to whole elements and equal blocks, but never to none."""
    if collective.kind == "barrier":
        return 0
    step = dtype_of(dtype).itemsize * (ranks if collective.is_split else 1)
    return max(size // step, 1) * step


def _pattern(rank: int, ranks: int, op: str | None) -> Array:
    random = np.random.default_rng(rank)
    if op not in ("sum", "avg", "product"):
        return random.integers(0, _NEVER, _PERIOD)
    # Only so many ranks have a say in each element, which keeps the result small.
    neutral, highest, voices = (1, 3, 4) if op == "product" else (0, 15, 8)
    has_say = (np.arange(_PERIOD) + rank) % math.ceil(ranks / voices) == 0
    return np.where(has_say, random.integers(neutral + 1, highest + 1, _PERIOD), neutral)


class Case:
    """`size` is that of the whole array, of which some collectives give each rank a block."""

    def __init__(
        self, collective: Collective, size: int, dtype: str, op: str, rank: int, ranks: int
    ) -> None:
        self.collective, self.size, self.dtype, self.rank = collective, size, dtype, rank
        self.op = op if collective.reduces else None
        self.ranks = ranks
        kind, element = collective.kind, dtype_of(dtype)
        count = size // element.itemsize
        block = count // ranks

        def span(pattern: Array, length: int, start: int = 0) -> Array:
            period = np.roll(pattern, -start).astype(element)
            return np.tile(period, length // _PERIOD + 1)[:length]

        patterns = [_pattern(each, ranks, self.op) for each in range(ranks)]
        whole = functools.reduce(_FOLDS[op], patterns) if self.op else patterns[ROOT]
        if self.op == "avg":
            whole = whole / ranks
        lengths = {"all_gather": block, "gather": block, "scatter": count if rank == ROOT else 0}
        self.original = span(patterns[rank], lengths.get(kind, count))

        self.expected: Array | None
        if kind in ("reduce", "gather") and rank != ROOT:
            self.expected = None
        elif kind in ("all_gather", "gather", "all_to_all"):
            start = rank * block if kind == "all_to_all" else 0
            self.expected = np.concatenate([span(each, block, start) for each in patterns])
        elif kind in ("reduce_scatter", "scatter"):
            self.expected = span(whole, block, rank * block)
        else:
            self.expected = span(whole, count)

        self.input = self.original.copy()
        self.output = self.input
        if collective.is_split:
            self.output = np.empty(0 if self.expected is None else len(self.expected), element)

    def spoil_output(self) -> None:
        """Or one library could pass on the result of the one before."""
        self.output.fill(_NEVER)

    def is_right(self, output: Array) -> bool:
        if self.expected is None:
            return True
        if self.op != "avg":
            return np.array_equal(output.view(np.uint8), self.expected.view(np.uint8))
        # An algorithm may divide before it adds, and round at every step.
        epsilon = 2**-7 if self.dtype == "bfloat16" else float(np.finfo(output.dtype).eps)
        tolerance = self.expected * (epsilon * min(self.ranks, 8))
        return bool((abs(output - self.expected) <= tolerance).all())
