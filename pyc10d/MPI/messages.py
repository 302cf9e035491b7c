"""From a message specification to flat arrays on the caller's memory.

A specification is a buffer, or a list of a buffer and then any of a count, a displacement and a
datatype. The count and the displacement may be given as a pair.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from pyc10d._native import Array, Operand
from pyc10d.MPI.constants import ERR_ARG, ERR_COUNT
from pyc10d.MPI.datatypes import Datatype, datatype_for
from pyc10d.MPI.exceptions import MPIError
from pyc10d.MPI.predefined import BYTE


class InPlaceType:
    def __reduce__(self) -> str:
        return "IN_PLACE"

    def __repr__(self) -> str:
        return "MPI.IN_PLACE"


IN_PLACE = InPlaceType()


def is_in_place(spec: object) -> bool:
    is_listed = isinstance(spec, list | tuple) and len(spec) > 0 and spec[0] is IN_PLACE
    return spec is IN_PLACE or spec is None or is_listed


def _array_of(source: Any, is_written: bool) -> Array:
    if isinstance(source, np.ndarray):
        return np.asarray(source)
    if source is IN_PLACE:
        raise MPIError(
            ERR_ARG, "IN_PLACE cannot stand here. In a call with a root, only the root may pass it."
        )
    if hasattr(source, "__dlpack__") or hasattr(source, "__cuda_array_interface__"):
        operand = Operand(source, is_written)
        if operand.needs_copy and operand.view.flags.c_contiguous:
            raise BufferError("call resolve_conj() and resolve_neg() on the tensor first")
        is_disguised = operand.element.name != operand.view.dtype.name  # as bfloat16 is
        return operand.view.view(f"V{operand.view.itemsize}") if is_disguised else operand.view
    try:
        return np.asarray(memoryview(source))
    except TypeError:
        raise TypeError(
            f"a message needs an array or another buffer, not {type(source).__name__}. Use the "
            "lower-case calls for other objects."
        ) from None


def _bytes_of(array: Array, is_written: bool) -> Array:
    if not array.flags.forc:
        raise BufferError("the buffer is not contiguous; pass a copy, or np.ascontiguousarray(it)")
    if is_written and not array.flags.writeable:
        raise BufferError("the buffer is read-only, but the call writes to it")
    return array.reshape(-1, order="A").view(np.uint8)


class buffer(np.ndarray[Any, np.dtype[np.uint8]]):
    """The bytes of a window, or of an operand of a user's op.

    It derives from NumPy's array since, before Python 3.12, no other class can be a buffer.
    """

    def __new__(cls, obj: Any = b"") -> Self:
        return cls.frombuffer(obj)

    @classmethod
    def frombuffer(cls, obj: Any, readonly: bool = False) -> Self:
        made = _bytes_of(_array_of(obj, False), False).view(cls)
        if readonly:
            made.flags.writeable = False
        return made

    @classmethod
    def allocate(cls, nbytes: int, clear: bool = False) -> Self:
        return cls(np.zeros(nbytes, np.uint8))

    def __bool__(self) -> bool:
        return len(self) > 0

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return int(found) if isinstance(found, np.uint8) else found

    def __setitem__(self, index: Any, value: Any) -> None:
        is_bytes = isinstance(index, slice) and not isinstance(value, int | list)
        super().__setitem__(index, buffer(value) if is_bytes else value)

    def cast(self, format: Any, *shape: Any) -> memoryview:
        cast: memoryview = self.data.cast(format, *shape)
        return cast

    def toreadonly(self) -> Self:
        return self.frombuffer(self, True)

    format = "B"
    address = property(lambda self: self.ctypes.data)
    readonly = property(lambda self: not self.flags.writeable)


def Alloc_mem(size: int, info: object = None) -> buffer:
    return buffer.allocate(size)


def Free_mem(mem: buffer) -> None:
    """Nothing is left to do, since the memory goes with its last reference."""


class _Parts(NamedTuple):
    memory: Array  # of bytes
    count: Any
    displacement: Any
    datatype: Datatype

    def entries(self, start: int = 0) -> int:
        """How many lie behind that one."""
        if not self.datatype:
            raise ValueError("the count cannot be worked out for DATATYPE_NULL")
        entries, rest = divmod(self.memory.size, self.datatype.extent)
        if rest:
            raise ValueError(
                f"a buffer of {self.memory.size} bytes is no whole number of {self.datatype!r}"
            )
        return max(entries - start, 0)

    def cut(self, start: int, count: int, unit: int | None = None) -> Array:
        """`unit` is the bytes that `start` counts in, if not elements."""
        dtype = self.datatype._layout.dtype
        first = start * (unit or dtype.itemsize)
        end = first + count * dtype.itemsize
        if count < 0:
            raise MPIError(ERR_COUNT, f"a count is {count}")
        if count and not 0 <= first <= end <= self.memory.size:
            raise ValueError(
                f"{count} of {self.datatype!r} at displacement {start} do not lie within the "
                f"buffer, which has {self.memory.size // dtype.itemsize}. A count is per rank."
            )
        return self.memory[first:end].view(dtype)


def _take_apart(spec: Any, is_written: bool, pair: Any) -> _Parts:
    """`pair` is the types that hold a count and a displacement."""
    source, count, displacement, code = spec, None, None, None
    if isinstance(spec, list | tuple):
        if not 2 <= len(spec) <= 4:
            raise ValueError(
                f"a message as a list has 2 to 4 items, as in [array, MPI.DOUBLE], not {len(spec)}"
            )
        source, *rest = spec
        if len(rest) > 1 or isinstance(rest[0], Datatype | str):
            code = rest.pop()
        if len(rest) == 1 and isinstance(rest[0], pair):
            rest = rest[0]
            if len(rest) != 2:
                raise ValueError(
                    f"expected (count, displacement), not {len(rest)} items; give counts as a list"
                )
        count, displacement = [*rest, None, None][:2]
        source = np.empty(0, np.uint8) if source is None else source
    array = _array_of(source, is_written)
    if code is None:
        if not array.dtype.isnative:
            raise BufferError(f"{array.dtype} is not in this machine's byte order; convert it")
        code = array.dtype.str[1:] if array.dtype.kind in "SUVMm" else array.dtype.char
    datatype = datatype_for(code)
    return _Parts(_bytes_of(array, is_written), count, displacement, datatype)


def _natural(name: str, value: Any) -> int:
    if (number := operator.index(value)) < 0:
        raise ValueError(f"a message's {name} cannot be {number}")
    return number


def read(spec: Any, is_written: bool, blocks: int = 1) -> tuple[Array, Datatype]:
    """All the elements. A count is that of one of the blocks."""
    parts = _take_apart(spec, is_written, list | tuple)
    start = 0 if parts.displacement is None else _natural("displacement", parts.displacement)
    if start and start * parts.datatype.extent > parts.memory.size:
        raise ValueError(f"the displacement {start} lies past the end of the buffer")
    if parts.count is not None:
        count = _natural("count", parts.count) * blocks
    elif (count := parts.entries(start)) % blocks:
        raise ValueError(f"{count} elements do not divide into {blocks} equal blocks")
    return parts.cut(start, count), parts.datatype


def integers(name: str, values: Any, length: int) -> list[int]:
    numbers = list(map(operator.index, values))
    if len(numbers) != length:
        raise ValueError(f"{name} must have {length} items, not {len(numbers)}")
    return numbers


def _is_single(value: Any) -> bool:
    return hasattr(value, "__index__") and np.ndim(value) == 0


def read_blocks(spec: Any, is_written: bool, blocks: int) -> list[Array]:
    """For the `v` calls. One integer stands for equal counts, or for the stride."""
    parts = _take_apart(spec, is_written, tuple)
    counts, starts = parts.count, parts.displacement
    if counts is None:
        share, longer = divmod(parts.entries(), blocks or 1)
        counts = [share + (index < longer) for index in range(blocks)]
    counts = integers("the counts", [counts] * blocks if _is_single(counts) else counts, blocks)
    if starts is None:
        starts = [0, *itertools.accumulate(counts)][:blocks]
    elif _is_single(starts):
        starts = [index * operator.index(starts) for index in range(blocks)]
    return list(map(parts.cut, integers("the displacements", starts, blocks), counts))


def read_typed_blocks(spec: Sequence[Any], is_written: bool, blocks: int) -> list[Array]:
    """For the `w` calls: a datatype per block, and displacements in bytes."""
    source, *middle, datatypes = spec
    counts, starts = middle[0] if len(middle) == 1 else middle or (None, None)
    if counts is None and starts is None:
        counts, starts = [1] * blocks, [0] * blocks
    memory = read([source, BYTE], is_written)[0]
    counts = integers("the counts", counts, blocks)
    starts = integers("the displacements", starts, blocks)
    return [
        _Parts(memory, None, None, datatype_for(datatype)).cut(start, count, 1)
        for datatype, start, count in zip(datatypes, starts, counts, strict=True)
    ]


def as_bytes(blocks: Sequence[Array]) -> list[Array]:
    return [block.view(np.uint8) for block in blocks]


def types_match(first: np.dtype[Any], second: np.dtype[Any]) -> bool:
    """Bytes and characters stand for anything, and pairs are not looked into."""
    return first == second or any(d.char in "bBV" for d in (first, second))
