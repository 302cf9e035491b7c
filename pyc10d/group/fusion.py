"""Reduces many arrays in few calls, by packing the small ones together."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pyc10d._native import Call, Group, Operand, Side, check_op, label_for, may_overlap
from pyc10d.reduce_op import ReduceOp

_BUCKET_BYTES = 1 << 20
# Two copies of more than this cost more than a call of its own.
_LARGEST_PACKED_BYTES = 64 << 10


def _buckets(operands: Sequence[Operand]) -> Iterator[list[Operand]]:
    filling: dict[str, tuple[list[Operand], int]] = {}
    for operand in operands:
        if operand.view.nbytes > _LARGEST_PACKED_BYTES:
            yield [operand]
            continue
        bucket, used = filling.pop(operand.element.name, ([], 0))
        bucket.append(operand)
        if (used := used + operand.view.nbytes) >= _BUCKET_BYTES:
            yield bucket
        else:
            filling[operand.element.name] = bucket, used
    yield from (bucket for bucket, _ in filling.values())


def _reduce(core: Group, operands: Sequence[Operand], op: ReduceOp) -> None:
    layout = label_for(str([(operand.element.name, operand.count) for operand in operands]))

    def run(operand: Operand) -> None:
        call = Call("all_reduce", operand.count, Side([operand]), op=op)
        call.struct.type_label = layout  # or lists with equal totals would pass for equal
        core.run(call)

    for bucket in _buckets(operands):
        if len(bucket) == 1:
            run(bucket[0])
            continue
        for operand in bucket:
            operand.load()
        packed = Operand(np.concatenate([operand.plain for operand in bucket], axis=None), True)
        packed.element = bucket[0].element
        run(packed)
        start = 0
        for operand in bucket:
            end = start + operand.count
            operand.plain.reshape(-1)[:] = packed.view[start:end]
            operand.store()
            start = end


def _reduce_copies(core: Group, operands: Sequence[Operand], op: ReduceOp) -> None:
    """Each array is read before any is written, as if they were separate."""
    copies = []
    for operand in operands:
        operand.needs_copy = True
        operand.load()
        copies.append(Operand(operand.plain, True))
        copies[-1].element = operand.element
    _reduce(core, copies, op)
    for operand in operands:
        operand.store()


def all_reduce(core: Group, operands: Sequence[Operand], op: ReduceOp) -> Callable[[], None]:
    for operand in operands:
        check_op(op, operand.element)
    return functools.partial(
        _reduce_copies if may_overlap(operands) else _reduce, core, operands, op
    )
