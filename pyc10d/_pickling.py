"""Objects as a pickle and, beside it, the memory of their large arrays, uncopied.

Whatever has an importable name goes by that name. A lambda or a closure goes by value.
"""

import copyreg
import ctypes
import functools
import importlib
import io
import math
import pickle
import sys
from collections import ChainMap
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from pyc10d import _torch

Bytes = np.ndarray[Any, np.dtype[np.uint8]]
# Sees each object first, as Pickler.reducer_override does.
Override = Callable[[object], Any]

# Copying less than this costs less than a transfer of its own.
_SMALLEST_APART_BYTES = 32 << 10
# See _by_value_pickler.
_LARGEST_SPARE_COPY_BYTES = 1 << 20


def _reduce_array(array: np.ndarray[Any, Any]) -> Any:
    """Pickle would keep a strided array inside, and hand a read-only flag on to the copy."""
    if not array.flags.forc:
        order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        if (in_memory_order := array.transpose(order)).flags.c_contiguous:  # as channels_last is
            return np.transpose, (
                in_memory_order,
                [order.index(axis) for axis in range(len(order))],
            )
        array = array.copy()
    if not array.flags.writeable and array.size and not array.dtype.hasobject:
        face = array.__array_interface__
        face = face | {
            "data": (face["data"][0], False),
            "typestr": f"|V{array.itemsize}",
            "descr": [("", f"|V{array.itemsize}")],
        }
        array = np.asarray(SimpleNamespace(__array_interface__=face, owner=array)).view(array.dtype)
    return array.__reduce_ex__(5)


@functools.cache
def _whole_torch() -> Any:
    """Unlike a look at sys.modules, this waits for a thread that is importing it."""
    return importlib.import_module("torch")


def _rebuild_tensor(memory: np.ndarray[Any, Any], dtype: str, requires_grad: bool) -> Any:
    _whole_torch()
    tensor = _torch.tensor_of(memory, dtype)
    # A copy has storage of torch's own, which can be resized.
    return (tensor.clone() if memory.nbytes < _SMALLEST_APART_BYTES else tensor).requires_grad_(
        requires_grad
    )


def _rebuild_small_tensor(
    content: bytes, shape: tuple[int, ...], dtype: str, requires_grad: bool
) -> Any:
    torch = _whole_torch()
    tensor = torch.empty(
        shape, dtype=getattr(torch, dtype), device="cpu", requires_grad=requires_grad
    )
    ctypes.memmove(tensor.data_ptr(), content, min(len(content), tensor.nbytes))
    return tensor


def _content_of(tensor: Any) -> bytes | None:
    """Going through an array would take several times as long."""
    if tensor.is_contiguous():
        stored, repeats = tensor.numel(), 1
    elif not any(tensor.stride()):  # as the gradient of a sum is
        stored, repeats = 1, tensor.numel()
    else:
        return None
    if not _torch.has_storage_for(tensor, stored):
        return None
    return ctypes.string_at(tensor.data_ptr(), stored * tensor.itemsize) * repeats


def _reduce_tensor(tensor: Any) -> Any:
    """torch's own way copies, and takes a view's whole storage."""
    if not _torch.is_dense(tensor) or _torch.is_lazy(tensor) or tensor.__dict__:
        return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    if 0 < tensor.nbytes < _SMALLEST_APART_BYTES and (content := _content_of(tensor)):
        shape, dtype = tuple(tensor.shape), _torch.dtype_name(tensor)
        return _rebuild_small_tensor, (content, shape, dtype, tensor.requires_grad)
    memory = _torch.memory_of(tensor)
    return _rebuild_tensor, (memory, _torch.dtype_name(tensor), tensor.requires_grad)


def _in_main(name: str) -> Any:
    found: Any = sys.modules.get("__main__")
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def _is_named_in_main(value: Any) -> bool:
    return (
        (type(value) is FunctionType or issubclass(type(value), type))
        and value.__module__ == "__main__"
        and _in_main(value.__qualname__) is value
    )


def _find_or_make(name: str, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    found = _in_main(name)
    return make(*arguments) if found is None else found


def _fill_unless_found(value: object, spare: tuple[str, Callable[[Any, Any], None], Any]) -> None:
    name, fill, state = spare
    if _in_main(name) is not value:
        fill(value, state)


@functools.cache
def _by_value_pickler() -> Any:
    """cloudpickle's, except that it would send all of __main__'s functions and classes by value.

    Here they go by name. A lambda may use one that only the caller has, so a spare copy goes along
    for a receiver that lacks the name, unless the copy cannot be pickled. One that comes before the
    first lambda cannot be inside it, and gets no copy that is large.
    """
    import cloudpickle

    class ByValue(cloudpickle.Pickler):  # type: ignore[misc]
        is_trial = has_met_nameless = False

        def reducer_override(self, value: Any) -> Any:
            if not _is_named_in_main(value):
                reduced = super().reducer_override(value)
                self.has_met_nameless |= reduced is not NotImplemented
                return reduced
            if self.is_trial:
                return NotImplemented
            limit = math.inf if self.has_met_nameless else _LARGEST_SPARE_COPY_BYTES
            try:
                make, arguments, state, _, _, fill = super().reducer_override(value)
                _try_to_pickle((arguments, state), limit)
            except Exception:
                return NotImplemented
            name = value.__qualname__
            found = _find_or_make, (name, make, arguments)
            return *found, (name, fill, state), None, None, _fill_unless_found

    return ByValue


def _try_to_pickle(value: object, limit_bytes: float) -> None:
    """Keeps nothing, and raises if the value cannot be pickled within the limit."""

    def count(data: Any) -> None:
        nonlocal limit_bytes
        if (limit_bytes := limit_bytes - memoryview(data).nbytes) < 0:
            raise OverflowError

    tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    pickler_type = _pickler_type(_by_value_pickler(), tensor_type, False)
    pickler = pickler_type(SimpleNamespace(write=count), 5, buffer_callback=count)
    pickler.is_trial = True
    pickler.dump(value)


@functools.lru_cache(maxsize=8)
def _pickler_type(base: Any, tensor_type: type | None, is_overridden: bool) -> Any:
    reducers: dict[type, Any] = {np.ndarray: _reduce_array}
    if tensor_type is not None:
        reducers[tensor_type] = _reduce_tensor
    inherited: Any = base.dispatch_table if base is not pickle.Pickler else copyreg.dispatch_table
    members: dict[str, Any] = {"dispatch_table": ChainMap(reducers, inherited)}
    fallback = getattr(base, "reducer_override", None)

    def reducer_override(pickler: Any, value: object) -> Any:
        reduced = pickler.override(value)
        return fallback(pickler, value) if fallback and reduced is NotImplemented else reduced

    if is_overridden:
        members["reducer_override"] = reducer_override
    return type("Pickler", (base,), members)


def _pack_with(base: Any, value: object, override: Override | None) -> list[Any]:
    stream, parts = io.BytesIO(), [b""]

    def stays_inside(buffer: Any) -> bool:
        memory = buffer.raw()
        if memory.nbytes >= _SMALLEST_APART_BYTES:
            parts.append(memory)
        return bool(memory.nbytes < _SMALLEST_APART_BYTES)

    tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    pickler_type = _pickler_type(base, tensor_type, override is not None)
    pickler = pickler_type(stream, 5, buffer_callback=stays_inside)
    pickler.override = override
    pickler.dump(value)
    parts[0] = stream.getvalue()
    return parts


def pack_buffers(value: object, override: Override | None = None) -> list[Any]:
    """The pickle, and then the arrays' memory."""
    try:
        return _pack_with(pickle.Pickler, value, override)
    except (pickle.PicklingError, AttributeError):
        return _pack_with(_by_value_pickler(), value, override)


def pack(value: object) -> list[Bytes]:
    return [np.frombuffer(part, np.uint8) for part in pack_buffers(value)]


def unpack(parts: list[Bytes]) -> Any:
    return pickle.loads(parts[0].data, buffers=parts[1:])
