"""The flat buffers, and every collective on arrays that this package makes."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pyc10d._native import Array, copy_leaves
from pyc10d._native.arrays import Element
from pyc10d.group.communicator import Communicator
from pyc10d.group.work import Work
from pyc10d.parallel.layout import Slot
from pyc10d.parallel.leaves import element_of
from pyc10d.reduce_op import ReduceOp

# Less travels with its signature, and gains nothing from being shared.
_SMALLEST_SHARED_BYTES = 4096


def planned(
    group: Communicator,
    array: Array,
    element: Element,
    label: bytes,
    root: int | None,
    op: ReduceOp = ReduceOp.AVG,
) -> Callable[..., Work | None]:
    """A call that reduces the array, or with a root broadcasts it. It takes `async_op`.

    Without the label, different trees with equal totals would pass for equal.
    """
    what = (
        ("all_reduce", array, None, 0, op)
        if root is None
        else ("broadcast", array, None, root, ReduceOp.SUM)
    )
    options: dict[str, Any] = {"label": label}
    if not element.is_opaque and element != element_of(array.dtype):
        options["dtype"] = element.code
    return functools.partial(Communicator.call, group, *what, **options)


def comparison(group: Communicator, label: bytes) -> Callable[[], object]:
    """A call that raises on every rank unless all have this label."""
    token = np.zeros(1, np.float32)
    return planned(group, token, element_of(token.dtype), label, None, ReduceOp.SUM)


def give_up(group: Communicator) -> None:
    """After an exchange has raised. Or ranks that went on with it would pair it with our next."""
    group.refuse("all_reduce")


class Bucket:
    """Arrays of one dtype, end to end, to be averaged or else broadcast from `root`.

    All ranks make their buckets at the same point among the group's calls.

    Attributes:
        views: Each slot's part of the buffer, filled before `start` and read after `finish`.
        call: The collective alone, which is all that a bucket without compression needs.
    """

    def __init__(
        self,
        group: Communicator,
        slots: Sequence[Slot],
        label: bytes,
        wire: np.dtype[Any] | None = None,
        root: int | None = None,
    ) -> None:
        first, ends = slots[0], list(itertools.accumulate(slot.size for slot in slots))
        self._is_compressed = wire is not None and first.is_compressible
        self._ranks = group.size
        if wire is not None and self._is_compressed:
            self._sent = self._allocate(group, ends[-1], wire)
            self._flat = np.zeros(ends[-1], first.storage)
            self.call = planned(group, self._sent, element_of(wire), label, None, ReduceOp.SUM)
        else:
            self._sent = self._flat = self._allocate(group, ends[-1], first.storage)
            self.call = planned(group, self._sent, first.element, label, root)
        self.views = [
            self._flat[end - slot.size : end].reshape(slot.shape)
            for slot, end in zip(slots, ends, strict=True)
        ]
        self._work: Work | None = None

    @staticmethod
    def _allocate(group: Communicator, count: int, dtype: np.dtype[Any]) -> Array:
        is_small = count * dtype.itemsize < _SMALLEST_SHARED_BYTES
        return (
            np.empty(count, dtype)
            if is_small or not group.has_segment
            else group.shared_empty(count, dtype, is_inherited=False)
        )

    def load(self, arrays: list[Array], indices: list[int]) -> None:
        if not copy_leaves(arrays, indices, self._flat, self._flat.itemsize, True):
            for view, index in zip(self.views, indices, strict=True):
                view[...] = arrays[index]

    def store(self, arrays: list[Array], indices: list[int]) -> None:
        if not copy_leaves(arrays, indices, self._flat, self._flat.itemsize, False):
            for view, index in zip(self.views, indices, strict=True):
                arrays[index][...] = view

    def start(self, async_op: bool) -> None:
        if self._is_compressed:
            # Dividing first keeps the sum within the range of 16 bits wherever the mean is.
            self._flat /= self._ranks
            np.copyto(self._sent, self._flat, casting="unsafe")
        self._work = self.call(async_op=True) if async_op else self.call()

    def finish(self) -> None:
        if self._work is not None:
            self._work.wait()
        if self._is_compressed:
            np.copyto(self._flat, self._sent, casting="unsafe")
