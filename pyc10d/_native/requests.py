"""A collective or a transfer whose arguments have been checked, ready for the core."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

try:
    from numpy.lib.array_utils import byte_bounds
except ImportError:  # NumPy 1
    from numpy import byte_bounds  # type: ignore[attr-defined,no-redef]

from pyc10d._native._core import ffi, lib
from pyc10d._native.arrays import Element, Operand
from pyc10d.reduce_op import ReduceOp


def _names(name_of: Callable[[int], object], count: int) -> dict[str, int]:
    return {ffi.string(name_of(code)).decode(): code for code in range(count)}


COLLECTIVES = _names(lib.pyc_collective_name, lib.PYC_COLLECTIVE_COUNT)
_ALGORITHMS = {
    collective: {
        name: algorithm
        for name, algorithm in _names(lib.pyc_algorithm_name, lib.PYC_ALGORITHM_COUNT).items()
        if lib.pyc_collective_has_algorithm(code, algorithm)
    }
    for collective, code in COLLECTIVES.items()
}
_CALL_POINTER = ffi.typeof("pyc_call *")
FOR_OBJECTS: int = lib.PYC_INTENT_OBJECTS
FOR_CUSTOM_OP: int = lib.PYC_INTENT_CUSTOM_OP
FOR_NEW_GROUP: int = lib.PYC_INTENT_NEW_GROUP
ANY_RANK: int = lib.PYC_ANY_RANK


class Side(NamedTuple):
    """What a call reads or writes: one array, perhaps cut into pieces, or an array a piece."""

    operands: Sequence[Operand] = ()
    counts: Sequence[int] | None = None  # of the pieces, unless they all have the call's count
    own_offset: int = 0  # in elements: where a lone array holds this rank's piece

    def own_address(self, rank: int) -> int:
        if len(self.operands) > 1:
            return self.operands[rank].address
        operand = self.operands[0]
        return operand.address + self.own_offset * _unit_bytes(operand)


NOTHING = Side()


def _unit_bytes(operand: Operand) -> int:
    return 1 if operand.element.is_opaque else operand.view.itemsize


def check_algorithm(collective: str, algorithm: object) -> int:
    choices = _ALGORITHMS[collective]
    if not isinstance(algorithm, str) or algorithm not in choices:
        raise ValueError(
            f"{collective} has no algorithm {algorithm!r}; choose one of {', '.join(choices)}"
        )
    return choices[algorithm]


def check_op(op: ReduceOp, element: Element) -> None:
    if op is ReduceOp.PREMUL_SUM:
        raise TypeError("ReduceOp.PREMUL_SUM needs a factor: pass ReduceOp.PREMUL_SUM(factor)")
    if op.function is None and not lib.pyc_op_supports(op.value, element.code):
        names = [
            m.name for m in op.__members__.values() if lib.pyc_op_supports(m.value, element.code)
        ]
        remedy = f"That dtype has {', '.join(names)}" if names else "Convert to a numeric dtype"
        raise TypeError(f"{op!r} is not defined for {element.name}. {remedy}.")


def common_element(operands: Sequence[Operand]) -> Element:
    element = operands[0].element
    for operand in operands:
        if operand.element != element:
            raise TypeError(
                f"all arrays of a call must have one dtype, but there are {element.name} and "
                f"{operand.element.name}"
            )
    return element


def _span(operand: Operand) -> tuple[int, int]:
    return (start := operand.address), start + operand.view.nbytes


def _intersect(sorted_spans: Sequence[tuple[int, int]]) -> bool:
    return any(earlier[1] > later[0] for earlier, later in itertools.pairwise(sorted_spans))


def may_overlap(operands: Sequence[Operand]) -> bool:
    return _intersect(
        sorted(
            _span(operand) if not operand.needs_copy else byte_bounds(operand.view)
            for operand in operands
            if operand.view.size
        )
    )


def _separate(written: Sequence[Operand], read: Sequence[Operand], spared: Operand | None) -> None:
    """Marks for copying whatever the core would overwrite while it still needs it."""
    in_place = [operand for operand in written if not operand.needs_copy and operand.view.size]
    spans = sorted(map(_span, in_place))
    if _intersect(spans):
        for operand in written:
            operand.needs_copy = True
        return
    for operand in read:
        if operand is not spared and not operand.needs_copy and operand.view.size:
            start, end = _span(operand)
            before = bisect.bisect_left(spans, (end,))
            operand.needs_copy = before > 0 and spans[before - 1][1] > start


def _place(side: Side) -> tuple[Any, Any]:
    """The side's pointer, and its table of parts."""
    if side.counts is None:
        return ffi.cast("void *", side.operands[0].address if side.operands else 0), ffi.NULL
    if len(side.operands) > 1:
        starts = [operand.address for operand in side.operands]
    else:
        unit, start = _unit_bytes(side.operands[0]), side.operands[0].address
        starts = list(itertools.accumulate((n * unit for n in side.counts[:-1]), initial=start))
    parts = [(ffi.cast("void *", at), n) for at, n in zip(starts, side.counts, strict=True)]
    return ffi.NULL, ffi.new("pyc_part[]", parts)


class Call:
    """One collective. `load` comes just before the core gets `struct`, and `store` just after."""

    def __init__(
        self,
        collective: str,
        count: int,
        data: Side = NOTHING,
        source: Side = NOTHING,
        *,
        rank: int = 0,
        root: int = 0,
        op: ReduceOp | None = None,
        algorithm: object = "auto",
    ) -> None:
        self._data, self._source = data, source
        self._operands = [*source.operands, *data.operands]
        self.struct = struct = ffi.new("pyc_call *")
        struct.collective, struct.count, struct.root = COLLECTIVES[collective], count, root
        struct.algorithm = check_algorithm(collective, algorithm)
        if self._operands:
            element = common_element(self._operands)
            struct.dtype, struct.type_label = element.code, element.label
            if op is not None:
                check_op(op, element)
                struct.op, struct.factor = op.value, op.factor or 0.0
        if len(self._operands) > 1:
            _separate(data.operands, source.operands, self._harmless_alias(collective, rank))

    def _harmless_alias(self, collective: str, rank: int) -> Operand | None:
        """A lone piece may be the very memory of this rank's piece on the other side."""
        source, data = self._source, self._data
        if collective == "all_to_all" or not (source.operands and data.operands):
            return None
        own = source.operands[rank if len(source.operands) > 1 else 0]
        is_in_place = not data.operands[rank if len(data.operands) > 1 else 0].needs_copy
        return own if is_in_place and source.own_address(rank) == data.own_address(rank) else None

    @property
    def needs_copy(self) -> bool:
        return any(operand.needs_copy for operand in self._operands)

    def load(self) -> None:
        for operand in self._operands:
            operand.load()
        self._places = (_place(self._data), _place(self._source))  # owns the tables
        struct = self.struct
        (struct.data, struct.data_parts), (struct.input, struct.input_parts) = self._places

    def store(self) -> None:
        for operand in self._operands:
            operand.store()


class PlainCall(Call):
    """One that a hot entry has described, on an array that needs no copy."""

    needs_copy = False

    def __init__(self, description: bytes, tensor: Any) -> None:
        self.struct, self._operands = ffi.from_buffer(_CALL_POINTER, description), []
        # Assigning to a tensor's `data` would let go of its storage.
        self._memory = tensor if isinstance(tensor, np.ndarray) else tensor.untyped_storage()

    def load(self) -> None:
        pass


class Mail:
    """One send or receive."""

    def __init__(self, tensor: object, is_send: bool, peer: int, tag: int) -> None:
        self.operand = operand = Operand(tensor, is_written=not is_send)
        operand.load()
        self.struct = struct = ffi.new("pyc_p2p_op *")
        struct.is_send, struct.peer, struct.tag = is_send, peer, tag
        struct.dtype, struct.type_label = operand.element.code, operand.element.label
        struct.data, struct.count = ffi.cast("void *", operand.address), operand.count

    def store(self) -> None:
        self.operand.store()
