"""From a caller's array to the contiguous memory that the core works on."""

import zlib
from typing import Any

import numpy as np

from pyc10d._native._core import ffi, lib

Array = np.ndarray[Any, np.dtype[Any]]

_BYTES: int = lib.PYC_DTYPE_BYTES
_CODES = {ffi.string(lib.pyc_dtype_name(code)).decode(): code for code in range(_BYTES)}
_LABEL_BYTES = 8
_BUILT_IN_TYPE_NUMBERS = 24


def dtypes_by_type_number() -> tuple[int, ...]:
    """The core's code for each of NumPy's own types, or -1."""
    dtypes = map(np.dtype, np.typecodes["All"])
    codes = {int(dtype.num): _CODES.get(dtype.name, -1) for dtype in dtypes}
    return tuple(codes.get(number, -1) for number in range(_BUILT_IN_TYPE_NUMBERS))


def _label(dtype: np.dtype[Any]) -> bytes:
    """Tells apart the dtypes that are moved as bytes, legibly where that fits."""
    name = dtype.str[1:] if dtype.kind != "V" else str(dtype)
    if len(name) > _LABEL_BYTES:
        name = f"{dtype.kind}#{zlib.crc32(name.encode()) >> 8:06x}"
    return name.encode()


def _as_array(tensor: object) -> Array:
    if not isinstance(tensor, np.ndarray):
        raise TypeError(
            f"expected a NumPy array, not {type(tensor).__name__}. Results are written in place, "
            "so make an array with np.array(value) first."
        )
    if tensor.dtype.hasobject:
        raise TypeError(f"arrays of dtype {tensor.dtype} hold pointers; use a numeric dtype")
    return np.asarray(tensor)


class Operand:
    """An array's elements in index order and native byte order: its own memory, or else a copy."""

    def __init__(self, tensor: object, is_written: bool) -> None:
        array = _as_array(tensor)
        if is_written and not array.flags.writeable:
            raise ValueError("the array is read-only, but the call writes to it; pass a copy")
        self.dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        self._plain = array.astype(self.dtype, order="C", copy=False)
        self._original = array if is_written and self._plain is not array else None
        self.code = _CODES.get(self.dtype.name, _BYTES)
        self.count = self._plain.nbytes if self.is_opaque else self._plain.size
        self.label = _label(self.dtype) if self.is_opaque else b""
        self.pointer = ffi.cast("void *", self._plain.ctypes.data)

    @property
    def is_opaque(self) -> bool:
        return self.code == _BYTES

    def write_back(self) -> None:
        if self._original is not None:
            self._original[...] = self._plain
