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
# A stream has this many messages under way, or as many as make up these bytes.
_WINDOW, _WINDOW_BYTES = 32, 16 << 20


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


def _uneven_splits(count: int, sender: int, ranks: int) -> list[int]:
    """By receiver. Every rank sends `count` elements, and receives as many."""
    blocks = [2 * count * (step + 1) // (ranks * (ranks + 1)) for step in range(ranks)]
    blocks[-1] += count - sum(blocks)
    return [blocks[(receiver - sender) % ranks] for receiver in range(ranks)]


class Case:
    """`size` is that of the whole array, of which some collectives give each rank a block.

    Attributes:
        messages: How many transfers of that size one call makes in a row; 1 for a collective.
        peer: The other end of a transfer, or None on a rank that takes no part in one.
        input_splits, output_splits: The lengths of an uneven exchange's blocks.
    """

    def __init__(
        self, collective: Collective, size: int, dtype: str, op: str, rank: int, ranks: int
    ) -> None:
        self.collective, self.size, self.dtype, self.rank = collective, size, dtype, rank
        self.op = op if collective.reduces else None
        self.ranks = ranks
        kind, element = collective.kind, dtype_of(dtype)
        count = size // element.itemsize
        block = count // ranks
        self.messages = 2 if kind == "ping_pong" else 1
        if kind == "stream":
            self.messages = max(1, min(_WINDOW, _WINDOW_BYTES // size))
            count *= self.messages
        self.peer = {ROOT: ranks - 1, ranks - 1: ROOT}.get(rank) if collective.is_transfer else None
        self.input_splits: list[int] = []
        self.output_splits: list[int] = []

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
        elif collective.is_transfer:
            sender = None if kind == "stream" and rank == ROOT else self.peer
            self.expected = None if sender is None else span(patterns[sender], count)
        elif kind == "all_to_all_uneven":
            sent = [_uneven_splits(count, sender, ranks) for sender in range(ranks)]
            self.input_splits, self.output_splits = sent[rank], [each[rank] for each in sent]
            starts = [sum(each[:rank]) for each in sent]
            self.expected = np.concatenate(list(map(span, patterns, self.output_splits, starts)))
        elif kind in ("all_gather", "gather", "all_to_all"):
            start = rank * block if kind == "all_to_all" else 0
            self.expected = np.concatenate([span(each, block, start) for each in patterns])
        elif kind in ("reduce_scatter", "scatter"):
            self.expected = span(whole, block, rank * block)
        else:
            self.expected = span(whole, count)

        self.input = self.original.copy()
        self.output = self.input
        if collective.is_split or collective.is_transfer or kind == "all_to_all_uneven":
            self.output = np.empty(0 if self.expected is None else len(self.expected), element)

    def as_object(self) -> dict[str, Any]:
        return {"rank": self.rank, "name": "values", "values": self.input}

    def take_objects(self, received: list[Any]) -> None:
        """Makes the output of what the ranks' `as_object` gave, and empties the list's places."""
        try:
            values = np.concatenate([each["values"] for each in received])
            labels = [(each["rank"], each["name"]) for each in received]
        except (KeyError, TypeError, ValueError):
            values, labels = self.output, []
        senders = range(self.ranks) if self.collective.is_split else [ROOT]
        is_alike = (values.dtype, values.shape) == (self.output.dtype, self.output.shape)
        if is_alike and labels == [(sender, "values") for sender in senders]:
            self.output[:] = values
        else:
            self.spoil_output()
        received[:] = [None] * len(received)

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
