"""From a caller's array, of any library, to a description that the core can read."""

import functools
import sys
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pyc10d import _torch
from pyc10d._native import _core, dlpack
from pyc10d._native._core import ffi, lib

Array = np.ndarray[Any, np.dtype[Any]]

_BYTES: int = lib.PYC_DTYPE_BYTES
_CODES = {ffi.string(lib.pyc_dtype_name(code)).decode(): code for code in range(_BYTES)}
_LABEL_BYTES = 8
_BUILT_IN_TYPE_NUMBERS = 24
_DLPACK_CPU = 1


def dtypes_by_type_number() -> tuple[int, ...]:
    """The core's code for each of NumPy's own types, or -1."""
    dtypes = map(np.dtype, np.typecodes["All"])
    codes = {int(dtype.num): _CODES.get(dtype.name, -1) for dtype in dtypes}
    return tuple(codes.get(number, -1) for number in range(_BUILT_IN_TYPE_NUMBERS))


def label_for(text: str) -> bytes:
    """The text itself where that fits a signature."""
    label = text.encode()
    return label if len(label) <= _LABEL_BYTES else b"#%07x" % (zlib.crc32(label) >> 4)


class Element(NamedTuple):
    """A dtype, whichever library names it."""

    name: str
    code: int
    label: bytes  # tells apart those that are moved as bytes

    @property
    def is_opaque(self) -> bool:
        return self.code == _BYTES


@functools.lru_cache(maxsize=256)
def _element(dtype: np.dtype[Any] | str) -> Element:
    name = str(dtype)
    if name == "bfloat16" and isinstance(dtype, np.dtype) and dtype.itemsize == 2:
        _core.learn_bfloat16(dtype.num)
    if name in _CODES:
        return Element(name, _CODES[name], b"")
    is_brief = isinstance(dtype, np.dtype) and dtype.kind in "SUMm"
    return Element(name, _BYTES, label_for(np.dtype(dtype).str[1:] if is_brief else name))


@functools.cache
def _teach_torch_to_the_entries() -> None:
    """All but complex tensors, which may be lazily conjugated."""
    torch = sys.modules["torch"]
    dtypes = {getattr(torch, n, None): code for n, code in _CODES.items() if "complex" not in n}
    members = "dtype", "is_cpu", "is_nested", "is_contiguous", "is_neg", "data_ptr", "numel"
    _core.learn_torch(torch.Tensor, dtypes, *members, "storage_offset", "untyped_storage", "nbytes")


def _refusal(tensor: object) -> TypeError:
    if isinstance(tensor, list | tuple) and tensor and getattr(tensor[0], "ndim", 0) > 0:
        remedy = "Pass one array; all_reduce_coalesced and pyc10d.parallel take several"
    elif isinstance(tensor, list | tuple | int | float | complex | np.generic):
        remedy = "Results are written in place, so make an array with np.array(value) first"
    else:
        remedy = (
            "For other objects use the *_object calls, such as all_gather_object or send_object"
        )
    return TypeError(f"expected an array or a CPU tensor, not {type(tensor).__name__}. {remedy}.")


def _jax_array(array: Any) -> Array:
    """Read-only. Neither JAX's buffers nor its DLPack give all of its dtypes."""
    if isinstance(array, sys.modules["jax"].core.Tracer):
        raise TypeError(
            "JAX is tracing this array, so it has no values yet. Make the call outside jit, or "
            "use average or broadcast of pyc10d.parallel, which work inside."
        )
    return np.asarray(array)


def _foreign_array(tensor: Any) -> Array:
    if isinstance(tensor, np.generic):
        raise _refusal(tensor)
    if isinstance(tensor, getattr(sys.modules.get("jax"), "Array", ())):
        return _jax_array(tensor)
    device = tensor.__dlpack_device__()[0] if hasattr(tensor, "__dlpack_device__") else _DLPACK_CPU
    if device != _DLPACK_CPU or hasattr(tensor, "__cuda_array_interface__"):
        raise TypeError("the array is not in CPU memory; copy it there first, as with .cpu()")
    try:
        return np.asarray(memoryview(tensor))
    except (TypeError, BufferError):
        if not hasattr(tensor, "__dlpack__"):
            raise _refusal(tensor) from None
    return dlpack.view_of(tensor)


def _array_of(tensor: Any, is_written: bool) -> Array:
    """Of anything but torch's tensors."""
    # NumPy 2 imports numpy.ma on first use, and nobody can hold a masked array before that.
    if isinstance(tensor, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError(
            "a masked array would lose its mask; pass array.filled(value), or its data and its "
            "mask in separate calls, or use the *_object calls, such as broadcast_object_list"
        )
    if isinstance(tensor, np.ndarray):
        return np.asarray(tensor)
    if hasattr(type(tensor), "_pyc10d_array"):  # a pyc10d.tensor.Tensor, which counts its changes
        array: Array = tensor._pyc10d_array(is_written)
        return array
    return _foreign_array(tensor)


def _check_dense(tensor: Any) -> None:
    if not tensor.is_cpu:
        raise TypeError(f"the tensor is on {tensor.device}, not in CPU memory; pass tensor.cpu()")
    if not _torch.is_dense(tensor):
        raise TypeError(
            f"this {type(tensor).__name__} is not a plain dense tensor; convert it first, as with "
            ".to_dense(), .dequantize() or .to_local()"
        )


def _flip_signs(array: Array, conjugates: bool, negates: bool) -> None:
    if conjugates:
        np.conjugate(array, out=array)
    if negates:
        np.negative(array, out=array)


def _swapped_bytes(dtype: np.dtype[Any], start: int) -> Iterator[tuple[int, int]]:
    """The bytes of an element that trade places to be in this machine's order."""
    if dtype.fields:
        for field, offset, *_ in dtype.fields.values():
            yield from _swapped_bytes(field, start + offset)
    elif dtype.subdtype:
        for offset in range(0, dtype.itemsize, dtype.base.itemsize):
            yield from _swapped_bytes(dtype.base, start + offset)
    elif not dtype.isnative:
        width = {"U": 4, "c": dtype.itemsize // 2}.get(dtype.kind, dtype.itemsize)
        for byte in range(dtype.itemsize):
            yield start + byte, start + byte - byte % width + (width - 1 - byte % width)


@functools.lru_cache(maxsize=256)
def _element_struct(
    element: Element, stored: np.dtype[Any], conjugates: bool, negates: bool
) -> tuple[Any, ...]:
    """A pyc_element, and what it points to."""
    byte_map = ffi.NULL
    if (swaps := dict(_swapped_bytes(stored, 0))) or conjugates or negates:
        sources = [swaps.get(byte, byte) for byte in range(stored.itemsize)]
        if stored.kind == "c":
            sources[stored.itemsize // 2 - 1] += lib.PYC_FLIP_SIGN * negates
        sources[-1] += lib.PYC_FLIP_SIGN * (negates != (conjugates and stored.kind == "c"))
        byte_map = ffi.new("uint32_t[]", sources)
    name = ffi.new("char[]", element.name.encode())
    return ffi.new("pyc_element *", (name, element.label, byte_map)), name, byte_map


class Operand:
    """An array of any library, seen as one of NumPy's.

    The core reads `view` whatever its strides and byte order. For Python's own work on the
    elements, `load` puts them in `plain`, in index order and native byte order, and `store` writes
    them back.
    """

    __slots__ = (
        "_flips",
        "_is_written",
        "_source",
        "element",
        "is_torch",
        "needs_copy",
        "plain",
        "view",
    )

    def __init__(self, tensor: Any, is_written: bool) -> None:
        self._source, self._is_written, self._flips = tensor, is_written, (False, False)
        self.is_torch = not isinstance(tensor, np.ndarray) and _torch.is_tensor(tensor)
        if self.is_torch:
            _teach_torch_to_the_entries()
            _check_dense(tensor)
            view = _torch.memory_of(tensor)
            self.element = _element(_torch.dtype_name(tensor))
            self._flips = (tensor.is_conj(), tensor.is_neg())
        else:
            view = _array_of(tensor, is_written)
            self.element = _element(
                view.dtype.newbyteorder("=") if not view.dtype.isnative else view.dtype
            )
        self.view: Array = view
        self.plain: Array = view
        self.needs_copy = not (view.flags.c_contiguous and view.dtype.isnative) or any(self._flips)
        if view.dtype.hasobject:
            raise TypeError(
                f"arrays of dtype {view.dtype} hold pointers; use a numeric dtype, or the "
                "*_object calls, such as all_gather_object"
            )
        if any(self._flips) and view.dtype.kind not in "fc":
            raise TypeError("call resolve_conj() and resolve_neg() on the tensor first")

    @property
    def counts_changes(self) -> bool:
        return self._is_written and hasattr(type(self._source), "_pyc10d_array")

    def note_change(self) -> None:
        """At the end of a call that wrote, since a graph may have saved the tensor meanwhile."""
        if self.counts_changes:
            self._source._pyc10d_array(True)

    def describe(self, array: Any) -> object:
        """Fills in a pyc_array. Returns what must live as long as that is used."""
        view, axes = self.view, None
        element = _element_struct(self.element, view.dtype, *self._flips)
        # Not __array_interface__, in which NumPy crashes if an allocation fails.
        array.data = ffi.cast("char *", view.ctypes.data)
        array.count, array.item_bytes, array.rows = view.size, view.itemsize, [*view.shape, 1][0]
        array.dtype, array.element = self.element.code, element[0]
        array.is_read_only = not view.flags.writeable
        if not view.flags.c_contiguous:
            axes = ffi.new("int64_t[]", view.shape + view.strides)
            array.axes, array.shape, array.strides = view.ndim, axes, axes + view.ndim
        return view, element, axes

    def load(self) -> None:
        if self.needs_copy:
            native = (
                self.view.dtype if self.view.dtype.isnative else self.view.dtype.newbyteorder("=")
            )
            self.plain = self.view.astype(native, order="C")
            _flip_signs(self.plain, *self._flips)

    def store(self) -> None:
        if self.needs_copy and self._is_written:
            _flip_signs(self.plain, *self._flips)
            self.view[...] = self.plain
        self.plain = self.view
        self.note_change()
