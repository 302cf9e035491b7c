"""The flat buffers, and every collective on arrays that this package makes."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pyc10d._native import Array, Call, Operand, Side, hot
from pyc10d._native.arrays import Element
from pyc10d.errors import DistError
from pyc10d.group.process_group import ProcessGroup
from pyc10d.group.work import Work
from pyc10d.parallel.layout import Slot
from pyc10d.parallel.leaves import element_of
from pyc10d.reduce_op import ReduceOp

# Less travels with its signature, and gains nothing from being shared.
_SMALLEST_SHARED_BYTES = 4096


def _call(array: Array, element: Element, label: bytes, root: int | None, op: ReduceOp) -> Call:
    operand = Operand(array, True)
    operand.element = element
    if root is None:
        call = Call("all_reduce", operand.count, Side([operand]), op=op)
    else:
        call = Call("broadcast", operand.count, Side([operand]), root=root)
    call.struct.type_label = label  # or different trees with equal totals would pass for equal
    return call


def _planned(
    group: ProcessGroup,
    array: Array,
    element: Element,
    label: bytes,
    root: int | None,
    op: ReduceOp,
) -> Callable[..., Work | None]:
    """As `plan_all_reduce`, but with a label in the signature and no hold on the group."""
    call, weak_group = _call(array, element, label, root, op), weakref.proxy(group)

    def issue(async_op: bool = False) -> Work | None:
        work: Work | None = weak_group._sequencer.issue(call, [], async_op)
        return work

    if root is None and element == element_of(array.dtype):
        return hot.plan_all_reduce(weak_group, array, op, label, issue)
    return issue


def comparison(group: ProcessGroup, label: bytes) -> Callable[[], object]:
    """A call that raises on every rank unless all have this label."""
    token = np.zeros(1, np.float32)
    return _planned(group, token, element_of(token.dtype), label, None, ReduceOp.SUM)


def give_up(group: ProcessGroup) -> None:
    """After an exchange has raised. Or ranks that went on with it would pair it with our next."""
    with contextlib.suppress(DistError):
        group._sequencer.refuse("all_reduce")


def exchange_in_place(
    group: ProcessGroup, array: Array, element: Element, root: int | None
) -> None:
    """Averages the array, or with a root broadcasts it. The ranks have compared labels before."""
    if element != element_of(array.dtype):
        group._sequencer.issue(_call(array, element, element.label, root, ReduceOp.AVG), [], False)
    elif root is None:
        group.all_reduce(array, ReduceOp.AVG)
    else:
        group.broadcast(array, root)


class Bucket:
    """Arrays of one dtype, end to end, to be averaged or else broadcast from `root`.

    All ranks make their buckets at the same point among the group's calls. A bucket does not hold
    the group, so that a cache of buckets may live exactly as long as the group does.

    Attributes:
        views: Each slot's part of the buffer, filled before `start` and read after `finish`.
    """

    def __init__(
        self,
        group: ProcessGroup,
        slots: Sequence[Slot],
        label: bytes,
        wire: np.dtype[Any] | None = None,
        root: int | None = None,
    ) -> None:
        first, ends = slots[0], list(itertools.accumulate(slot.size for slot in slots))
        self._is_compressed = wire is not None and first.is_compressible
        self._ranks = group.size()
        if wire is not None and self._is_compressed:
            self._sent = self._allocate(group, ends[-1], wire)
            self._flat = np.zeros(ends[-1], first.storage)
            self._run = _planned(group, self._sent, element_of(wire), label, None, ReduceOp.SUM)
        else:
            self._sent = self._flat = self._allocate(group, ends[-1], first.storage)
            self._run = _planned(group, self._sent, first.element, label, root, ReduceOp.AVG)
        self.views = [
            self._flat[end - slot.size : end].reshape(slot.shape)
            for slot, end in zip(slots, ends, strict=True)
        ]
        self._work: Work | None = None

    @staticmethod
    def _allocate(group: ProcessGroup, count: int, dtype: np.dtype[Any]) -> Array:
        is_small = count * dtype.itemsize < _SMALLEST_SHARED_BYTES
        return (
            np.empty(count, dtype)
            if is_small
            else group._shared_empty(count, dtype, is_inherited=False)
        )

    def load(self, arrays: list[Array], indices: list[int]) -> None:
        if not hot.copy_leaves(arrays, indices, self._flat, self._flat.itemsize, True):
            for view, index in zip(self.views, indices, strict=True):
                view[...] = arrays[index]

    def store(self, arrays: list[Array], indices: list[int]) -> None:
        if not hot.copy_leaves(arrays, indices, self._flat, self._flat.itemsize, False):
            for view, index in zip(self.views, indices, strict=True):
                arrays[index][...] = view

    def start(self, async_op: bool) -> None:
        if self._is_compressed:
            # Dividing first keeps the sum within the range of 16 bits wherever the mean is.
            self._flat /= self._ranks
            np.copyto(self._sent, self._flat, casting="unsafe")
        self._work = self._run(async_op=True) if async_op else self._run()

    def finish(self) -> None:
        if self._work is not None:
            self._work.wait()
        if self._is_compressed:
            np.copyto(self._flat, self._sent, casting="unsafe")
