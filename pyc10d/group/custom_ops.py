"""Reductions with a Python function, made of the core's other calls.

A data-parallel op is folded slice by slice, each rank taking one. Any other is folded whole, on one
rank. Either way each element is computed once, in rank order, so all ranks get the same bits.
"""

import hashlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pyc10d import _torch
from pyc10d._native import FOR_CUSTOM_OP, Array, Group, Mail, Operand, Side, common_element
from pyc10d.errors import DistError, MismatchError
from pyc10d.group import calls
from pyc10d.group.calls import Seat
from pyc10d.reduce_op import ReduceOp

_TAG = -2
_CHUNK_BYTES = 2 << 20
_DESCRIPTION_BYTES, _FAILURE_BYTES = 256, 4096


def _padded(text: str, length: int) -> Array:
    return np.frombuffer(bytearray(text.encode(errors="replace")[:length].ljust(length)), np.uint8)


def _text(padded: Array) -> str:
    return padded.tobytes().decode(errors="replace").rstrip()


class CustomReduction:
    """One call. Its arguments have been checked, and `run` is its routine."""

    def __init__(
        self, core: Group, seat: Seat, ranks: Sequence[int], op: ReduceOp, own: Operand
    ) -> None:
        if own.element.is_opaque:
            raise TypeError(
                f"{op!r} is not defined for {own.element.name}. Convert to a numeric dtype."
            )
        self._core, self._seat, self._ranks, self._op, self._own = core, seat, ranks, op, own
        self._failure: Exception | None = None

    def reduce(self, root: int | None) -> Callable[[], None]:
        """To the root, or with none to all ranks."""
        name = "all_reduce(" if root is None else f"reduce(root={self._ranks[root]}, "
        move = self._reduce_slices if self._op.is_data_parallel else self._reduce_whole
        return lambda: self._run(name, [self._own], lambda: move(self._own.plain, root))

    def reduce_scatter(self, pieces: Side) -> Callable[[], None]:
        common_element([self._own, *pieces.operands])
        return lambda: self._run("reduce_scatter(", pieces.operands, lambda: self._scatter(pieces))

    def _run(self, name: str, inputs: Sequence[Operand], move: Callable[[], None]) -> None:
        shapes = [x.view.size if self._op.is_data_parallel else x.view.shape for x in inputs]
        extent = "count" if self._op.is_data_parallel else "shape"
        elements = f"dtype={self._own.element.name}, {extent}={', '.join(map(str, shapes))}"
        self._agree(f"{name}op={self._op!r}, {elements})")
        for operand in {self._own, *inputs}:
            operand.load()
        move()
        self._share_failure()
        self._own.store()

    def _agree(self, description: str) -> None:
        if len(description.encode()) > _DESCRIPTION_BYTES:
            description = f"{hashlib.sha256(description.encode()).hexdigest()[:16]} {description}"
        heard = np.empty((self._seat.size, _DESCRIPTION_BYTES), np.uint8)
        call = calls.all_gather_single(self._seat, heard, _padded(description, _DESCRIPTION_BYTES))
        call.struct.intent = FOR_CUSTOM_OP
        self._core.run(call)
        if odd := np.flatnonzero((heard != heard[0]).any(axis=1)).tolist():
            shown = "".join(f"  rank {self._ranks[r]}: {_text(heard[r])}\n" for r in (0, odd[0]))
            raise MismatchError(
                f"the ranks made different calls:\n{shown}"
                "Every rank of a group must make the same calls, in the same order.",
                sorted(self._ranks[rank] for rank in (0, odd[0])),
            )

    def _share_failure(self) -> None:
        rank, size = self._seat
        first = np.array([size if self._failure is None else rank])
        self._core.run(calls.in_place("all_reduce", first, True, op=ReduceOp.MIN))
        if (guilty := int(first[0])) == size:
            return
        report = "".join(traceback.format_exception_only(self._failure)) if self._failure else ""
        heard = _padded(report, _FAILURE_BYTES)
        self._core.run(calls.broadcast(self._seat, heard, guilty))
        raise DistError(
            f"{self._op!r} failed on rank {self._ranks[guilty]}: {_text(heard)}",
            [self._ranks[guilty]],
        ) from self._failure

    def _combine(self, left: Array, right: Array) -> None:
        """Into `left`. After a failure the transfers go on, so that no rank is left waiting."""
        if self._failure is not None or self._op.function is None or left.size == 0:
            return
        try:
            result = self._op.function(self._as_given(left), self._as_given(right))
            if result is None or tuple(np.shape(result)) != left.shape:
                found = "None" if result is None else f"the shape {tuple(np.shape(result))}"
                raise ValueError(f"it must return an array of shape {left.shape}, not {found}")
            if self._own.is_torch:
                self._as_given(left).copy_(
                    result.detach()
                    if _torch.is_tensor(result)
                    else _torch.tensor_of(np.array(result), np.asarray(result).dtype.name)
                )
            else:
                np.copyto(left, result, casting="same_kind")
        except Exception as error:
            self._failure = error

    def _as_given(self, array: Array) -> Any:
        return _torch.tensor_of(array, self._own.element.name) if self._own.is_torch else array

    def _fold_pieces(self, pieces: Sequence[Array]) -> Array:
        """Sends piece r to rank r, and returns the fold of those that came here."""
        own = pieces[self._seat.rank]
        arrivals = [np.empty_like(own) for _ in pieces]
        self._core.run(calls.all_to_all(self._seat, arrivals, list(pieces)))
        for arrival in arrivals[1:]:
            self._combine(arrivals[0], arrival)
        return arrivals[0]

    def _chunks(self, count: int, itemsize: int, shares: int) -> Iterator[slice]:
        step = max(_CHUNK_BYTES // itemsize // shares, self._seat.size)
        return (slice(start, start + step) for start in range(0, count, step))

    def _reduce_slices(self, array: Array, root: int | None) -> None:
        for chunk in self._chunks(array.size, array.itemsize, 1):
            slices = np.array_split(array.reshape(-1)[chunk], self._seat.size)
            folded = self._fold_pieces(slices)
            if root is None:
                self._core.run(calls.all_gather(self._seat, slices, folded))
            else:
                targets = slices if root == self._seat.rank else None
                self._core.run(calls.gather(self._seat, folded, targets, root))

    def _fold_whole(self, array: Array, root: int) -> Array | None:
        rank, size = self._seat
        if rank != root:
            self._core.transfer(Mail(array, True, root, _TAG))
            return None
        total, arrival = np.empty_like(array), np.empty_like(array)
        for source in range(size):
            target = arrival if source else total
            if source == rank:
                target[...] = array
            else:
                self._core.transfer(Mail(target, False, source, _TAG))
            if source:
                self._combine(total, arrival)
        return total

    def _reduce_whole(self, array: Array, root: int | None) -> None:
        if (total := self._fold_whole(array, root or 0)) is not None:
            array[...] = total
        if root is None:
            self._core.run(calls.broadcast(self._seat, array, 0))

    def _scatter(self, side: Side) -> None:
        own, size = self._own.plain, self._seat.size
        arrays = [operand.plain for operand in side.operands]
        if self._op.is_data_parallel:
            is_stacked = side.counts is None
            flat = (
                list(arrays[0].reshape(size, own.size))
                if is_stacked
                else [x.reshape(-1) for x in arrays]
            )
            overlaps = any(np.may_share_memory(own, piece) for piece in flat)
            target = np.empty(own.size, own.dtype) if overlaps else own.reshape(-1)
            for chunk in self._chunks(max(x.size for x in flat), own.itemsize, size):
                target[chunk] = self._fold_pieces([piece[chunk] for piece in flat])
            if overlaps:
                own[...] = target.reshape(own.shape)
        elif side.counts is None:
            total = self._fold_whole(arrays[0], 0)
            pieces = None if total is None else list(total.reshape(size, own.size))
            self._core.run(calls.scatter(self._seat, own, pieces, 0))
        else:
            own[...] = self._fold_pieces(arrays).reshape(own.shape)
