"""Reductions with a Python function, made of the core's other calls.

A data-parallel op is reduced slice by slice, each rank taking one. Any other is reduced whole, on
one rank. Either way each element is computed once, in rank order, so all ranks get the same bits.
"""

import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pyc10d import _torch
from pyc10d._native import CALLS, FOR_CUSTOM_OP, Array, Operand
from pyc10d.errors import DistError
from pyc10d.group import arguments, descriptions
from pyc10d.group.communicator import Caller, Communicator
from pyc10d.group.work import Work
from pyc10d.reduce_op import ReduceOp

_TAG = -2
_CHUNK_BYTES = 2 << 20
_FAILURE_BYTES = 4096
_REMEDY = "Every rank of a group must make the same calls, in the same order."


def reduce(
    communicator: Communicator,
    name: str,
    output: Any,
    source: Any,
    root: int,
    op: ReduceOp,
    async_op: bool,
) -> Work | None:
    """Any reducing row of the call table, whose arguments have been checked."""
    spec = CALLS[name]
    sources: Sequence[Any] = [source] * bool(spec.input)
    if spec.input_is_list:
        sources = arguments.blocks(spec.input, source, communicator.size)
    inputs = [Operand(tensor, False) for tensor in sources]
    is_written = spec.writes(root == communicator.rank)
    outputs = [Operand(each, is_written) for each in (output if spec.output_is_list else [output])]
    for own in outputs:
        if own.element.is_opaque and not own.view.dtype.names:
            raise TypeError(
                f"{op!r} is not defined for {own.element.name}. Convert to a numeric or a "
                "structured dtype."
            )

    def routine(call: Caller) -> None:
        for own in outputs:
            reduction = _Reduction(communicator, call, op, own)
            try:
                if name in ("scan", "exscan"):
                    reduction.scan(name, inputs[0])
                elif inputs:
                    reduction.reduce_scatter(inputs, is_stacked=not spec.input_is_list)
                else:
                    reduction.reduce(root if spec.peer else None)
            except BaseException:
                own.note_change()  # it may have been written in part
                raise

    if async_op:
        return communicator.start(spec.collective, routine, output, FOR_CUSTOM_OP)
    return communicator.run(spec.collective, routine, FOR_CUSTOM_OP)


class _Reduction:
    def __init__(
        self, communicator: Communicator, call: Caller, op: ReduceOp, own: Operand
    ) -> None:
        self._communicator, self._call, self._op, self._own = communicator, call, op, own
        self._rank, self._size = communicator.rank, communicator.size
        self._failure: Exception | None = None

    def reduce(self, root: int | None) -> None:
        """To the root, or with none to all ranks."""
        name = "all_reduce(" if root is None else f"reduce(root={self._communicator.names[root]}, "
        self._begin(name, [self._own])
        move = self._reduce_slices if self._op.is_data_parallel else self._reduce_whole
        move(self._own.plain, root)
        self._end()

    def reduce_scatter(self, inputs: Sequence[Operand], is_stacked: bool) -> None:
        self._begin("reduce_scatter(", inputs)
        self._scatter([operand.plain for operand in inputs], is_stacked)
        self._end()

    def scan(self, name: str, source: Operand) -> None:
        """Along the chain of ranks, so that `fn` is applied from left to right."""
        self._begin(f"{name}(", [source])
        rank, own, output = self._rank, source.plain, self._own.plain
        pairs = [(own, output)]
        if self._op.is_data_parallel:  # a pipeline
            own = own.copy() if np.may_share_memory(own, output) else own
            chunks = self._chunks(own.size, own.itemsize, 1)
            pairs = [(own.reshape(-1)[chunk], output.reshape(-1)[chunk]) for chunk in chunks]
        for given, target in pairs:
            total, operand = np.empty_like(given), given.copy()  # `fn` may overwrite both
            if rank == 0:
                total = operand
            else:
                self._call("recv", total, None, rank - 1, tag=_TAG)
                if name == "exscan":
                    target[...] = total.reshape(target.shape)
                if name == "scan" or rank + 1 < self._size:
                    self._combine(total, operand)
            if rank + 1 < self._size:
                self._call("send", None, total, rank + 1, tag=_TAG)
            if name == "scan":
                target[...] = total.reshape(target.shape)
        self._end()

    def _begin(self, name: str, inputs: Sequence[Operand]) -> None:
        """The agreement also waits for the calls ahead, which may write to the arrays."""
        shapes = [x.view.size if self._op.is_data_parallel else x.view.shape for x in inputs]
        extent = "count" if self._op.is_data_parallel else "shape"
        elements = f"dtype={self._own.element.name}, {extent}={', '.join(map(str, shapes))}"
        descriptions.agree(
            self._communicator,
            self._call,
            f"{name}op={self._op!r}, {elements})",
            descriptions.as_different_calls(self._communicator, _REMEDY),
        )
        for operand in {self._own, *inputs}:
            operand.load()

    def _end(self) -> None:
        first = np.array([self._size if self._failure is None else self._rank])
        self._call("all_reduce", first, op=ReduceOp.MIN)
        if (guilty := int(first[0])) == self._size:
            self._own.store()
            return
        report = "".join(traceback.format_exception_only(self._failure)) if self._failure else ""
        heard = bytearray(report.encode(errors="replace")[:_FAILURE_BYTES].ljust(_FAILURE_BYTES))
        self._call("broadcast", heard, peer=guilty)
        name = self._communicator.names[guilty]
        raise DistError(
            f"{self._op!r} failed on rank {name}: {heard.decode(errors='replace').rstrip()}", [name]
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

    def _reduce_blocks(self, blocks: Sequence[Array]) -> Array:
        """Sends block r to rank r, and returns the reduction of those that came here."""
        own = blocks[self._rank]
        received = [np.empty_like(own) for _ in blocks]
        self._call("all_to_all", received, list(blocks))
        for incoming in received[1:]:
            self._combine(received[0], incoming)
        return received[0]

    def _chunks(self, count: int, itemsize: int, shares: int) -> Iterator[slice]:
        step = max(_CHUNK_BYTES // itemsize // shares, self._size)
        return (slice(start, start + step) for start in range(0, count, step))

    def _reduce_slices(self, array: Array, root: int | None) -> None:
        for chunk in self._chunks(array.size, array.itemsize, 1):
            slices = np.array_split(array.reshape(-1)[chunk], self._size)
            reduced = self._reduce_blocks(slices)
            if root is None:
                self._call("all_gather", slices, reduced)
            else:
                targets = slices if root == self._rank else None
                self._call("gather", targets, reduced, root)

    def _reduce_at(self, array: Array, root: int) -> Array | None:
        rank, size = self._rank, self._size
        if rank != root:
            self._call("send", None, array, root, tag=_TAG)
            return None
        total, incoming = np.empty_like(array), np.empty_like(array)
        for source in range(size):
            target = incoming if source else total
            if source == rank:
                target[...] = array
            else:
                self._call("recv", target, None, source, tag=_TAG)
            if source:
                self._combine(total, incoming)
        return total

    def _reduce_whole(self, array: Array, root: int | None) -> None:
        if (total := self._reduce_at(array, root or 0)) is not None:
            array[...] = total
        if root is None:
            self._call("broadcast", array)

    def _scatter(self, arrays: list[Array], is_stacked: bool) -> None:
        own, size = self._own.plain, self._size
        if self._op.is_data_parallel:
            flat = (
                list(arrays[0].reshape(size, own.size))
                if is_stacked
                else [x.reshape(-1) for x in arrays]
            )
            overlaps = any(np.may_share_memory(own, block) for block in flat)
            target = np.empty(own.size, own.dtype) if overlaps else own.reshape(-1)
            for chunk in self._chunks(max(x.size for x in flat), own.itemsize, size):
                target[chunk] = self._reduce_blocks([block[chunk] for block in flat])
            if overlaps:
                own[...] = target.reshape(own.shape)
        elif is_stacked:
            total = self._reduce_at(arrays[0], 0)
            blocks = None if total is None else list(total.reshape(size, own.size))
            self._call("scatter", own, blocks)
        else:
            own[...] = self._reduce_blocks(arrays).reshape(own.shape)
