"""The core's call table, and its arguments through cffi."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pyc10d._native._core import ffi, lib
from pyc10d._native.arrays import Operand
from pyc10d.reduce_op import ReduceOp

FOR_OBJECTS: int = lib.PYC_INTENT_OBJECTS
FOR_CUSTOM_OP: int = lib.PYC_INTENT_CUSTOM_OP
FOR_NEW_GROUP: int = lib.PYC_INTENT_NEW_GROUP
NO_COLLECTIVE: int = lib.PYC_COLLECTIVE_COUNT
# Flags of a transfer; see pyc_p2p_op.
SHORTER: int = lib.PYC_RECEIVE_SHORTER
UNTYPED: int = lib.PYC_RECEIVE_UNTYPED
ALLOCATE: int = lib.PYC_RECEIVE_ALLOCATE
PROBE: int = lib.PYC_RECEIVE_PROBE
IF_READY: int = lib.PYC_RECEIVE_IF_READY
SYNCHRONOUS: int = lib.PYC_SEND_SYNCHRONOUS
BUFFER_SELF: int = lib.PYC_SEND_BUFFER_SELF
_ANY_TAG = -(2**63)
_LISTS = (lib.PYC_LAYOUT_LIST, lib.PYC_LAYOUT_COALESCED)


def _text(pointer: Any) -> str:
    return str(ffi.string(pointer).decode()) if pointer else ""


def _names(name_of: Callable[[int], object], count: int) -> dict[str, int]:
    return {_text(name_of(code)): code for code in range(count)}


COLLECTIVES = _names(lib.pyc_collective_name, lib.PYC_COLLECTIVE_COUNT)
ALGORITHMS = {
    collective: {
        name: algorithm
        for name, algorithm in _names(lib.pyc_algorithm_name, lib.PYC_ALGORITHM_COUNT).items()
        if lib.pyc_collective_has_algorithm(code, algorithm)
    }
    for collective, code in COLLECTIVES.items()
}


class CallSpec(NamedTuple):
    """A row of the table. Names that a call has no use for are empty; see pyc_call_spec."""

    number: int
    pointer: Any
    collective: str
    output: str
    input: str
    peer: str
    output_is_list: bool
    input_is_list: bool
    peer_defaults_to_zero: bool
    is_background: bool
    source: str
    flags: int

    @property
    def is_receive(self) -> bool:
        """Whether it only receives, or probes."""
        return not (self.collective or self.input)

    def writes(self, is_root: bool) -> bool:
        return bool(lib.pyc_call_spec_writes(self.pointer, is_root))


def _read_table() -> dict[str, CallSpec]:
    table: dict[str, CallSpec] = {}
    while row := lib.pyc_call_spec_at(len(table)):
        table[_text(row.name)] = CallSpec(
            len(table),
            row,
            ""
            if row.collective == NO_COLLECTIVE
            else _text(lib.pyc_collective_name(row.collective)),
            _text(row.output.parameter),
            _text(row.input.parameter),
            _text(row.peer),
            row.output.layout in _LISTS,
            row.input.layout in _LISTS,
            row.peer_defaults_to_zero,
            row.is_background,
            _text(row.source),
            row.flags,
        )
    return table


CALLS = _read_table()


def assign_buckets(
    kinds: Sequence[object], sizes: Sequence[int], limit_bytes: float
) -> list[list[int]]:
    """Sorts indices into buckets of one kind each, which end on reaching the limit."""
    numbers: dict[object, int] = {}
    buckets, largest = ffi.new("int64_t[]", len(sizes)), 2**63 - 1
    count = lib.pyc_assign_buckets(
        len(sizes),
        [numbers.setdefault(kind, len(numbers)) for kind in kinds],
        list(sizes),
        -int(-min(limit_bytes, largest) // 1),
        largest,
        buckets,
        ffi.new("int64_t[]", 2 * len(sizes)),
    )
    members: list[list[int]] = [[] for _ in range(count)]
    for index, bucket in enumerate(buckets):
        members[bucket].append(index)
    return members


class Arguments:
    """A pyc_arguments, and all that it points to. The core checks the shapes."""

    def __init__(self, spec: CallSpec, peer: int | None, op: ReduceOp, algorithm: object) -> None:
        self.struct = struct = ffi.new("pyc_arguments *")
        self.operands: list[Operand] = []
        self._memory: list[object] = []
        if op is ReduceOp.PREMUL_SUM:
            raise TypeError("ReduceOp.PREMUL_SUM needs a factor: pass ReduceOp.PREMUL_SUM(factor)")
        choices = ALGORITHMS.get(spec.collective, {"auto": 0})
        if not isinstance(algorithm, str) or algorithm not in choices:
            raise ValueError(
                f"{spec.collective} has no algorithm {algorithm!r}; choose one of "
                f"{', '.join(choices)}"
            )
        struct.spec, struct.algorithm = spec.pointer, choices[algorithm]
        struct.peer = lib.PYC_ANY_RANK if peer is None else peer
        struct.is_background = spec.is_background
        struct.op = op.value if op.function is None else lib.PYC_OP_COUNT
        struct.factor = op.factor or 0.0

    def add_input(self, tensors: Sequence[object], splits: Sequence[int] | None) -> None:
        self._add(self.struct.input, tensors, splits, False)

    def add_output(
        self, tensors: Sequence[object], splits: Sequence[int] | None, is_written: bool
    ) -> None:
        self._add(self.struct.output, tensors, splits, is_written)

    def _add(
        self, side: Any, tensors: Sequence[object], splits: Sequence[int] | None, is_written: bool
    ) -> None:
        operands = [Operand(tensor, is_written) for tensor in tensors]
        arrays, sizes = ffi.new("pyc_array[]", len(operands)), ffi.new("int64_t[]", splits or [])
        self._memory += arrays, sizes, *map(Operand.describe, operands, arrays)
        self.operands += operands
        side.arrays, side.count = arrays, len(operands)
        side.splits, side.split_count = sizes, len(sizes)

    def set_options(
        self,
        async_op: bool,
        timeout_ns: int,
        intent: int,
        label: bytes,
        dtype: int | None,
    ) -> None:
        struct = self.struct
        struct.is_background |= async_op
        struct.timeout_ns, struct.intent, struct.label = timeout_ns, intent, label
        if dtype is not None:
            struct.output.arrays[0].dtype = dtype

    def set_matching(
        self, tag: int | None, source: int | None, receive_tag: int | None, flags: int
    ) -> None:
        """None stands for any."""
        struct = self.struct
        struct.tag, struct.receive_tag = (_ANY_TAG if t is None else t for t in (tag, receive_tag))
        struct.source, struct.flags = lib.PYC_ANY_RANK if source is None else source, flags

    def note_changes(self) -> None:
        for operand in self.operands:
            operand.note_change()
