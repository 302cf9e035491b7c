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
from collections.abc import Callable, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from pyc10d import _torch

# Sees each object first, as Pickler.reducer_override does.
Override = Callable[[object], Any]
Packer = Callable[[object, Override | None], list[Any]]

# Copying less than this costs less than a transfer of its own.
_SMALLEST_APART_BYTES = 32 << 10
# A pickler starts each pickle with as much memory as its largest took.
_LARGEST_REUSED_BYTES = 4 << 10
# See _by_value_pickler.
_LARGEST_SPARE_COPY_BYTES = 1 << 20

# NumPy takes longer to pickle a dtype than all the rest of a small array. Keyed by identity, since
# a dtype with metadata equals the one without.
_PLAIN_DTYPES = [np.dtype(code) for code in "?bBhHiIlLefdFD"]
_DTYPE_CODES = {id(dtype): dtype.char for dtype in _PLAIN_DTYPES}

# No reducer or override is ever asked about these.
_SCALARS = frozenset({type(None), bool, int, float, str})

# A tensor's bytes, shape and dtype.
SmallTensor = tuple[bytes, tuple[int, ...], str]
# Reading and writing through this is several times quicker than calling memmove through ctypes.
_memory_at = (ctypes.c_char * _SMALLEST_APART_BYTES).from_address


def _reduce_array(array: np.ndarray[Any, Any]) -> Any:
    """Pickle would keep a strided array inside, and hand a read-only flag on to the copy."""
    flags = array.flags
    if flags.c_contiguous and (code := _DTYPE_CODES.get(id(array.dtype))):
        if array.nbytes < _SMALLEST_APART_BYTES:
            return np.ndarray, (array.shape, code, bytearray(array.tobytes()))
        if flags.writeable:
            return np.ndarray, (array.shape, code, pickle.PickleBuffer(array.data))
    if not flags.forc:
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


def rebuild_small_tensor(
    content: bytes, shape: tuple[int, ...], dtype: str, requires_grad: bool = False
) -> Any:
    tensor = _allocator(shape, dtype)()
    _memory_at(tensor.data_ptr()).raw = content[: tensor.nbytes]
    return tensor.requires_grad_() if requires_grad else tensor


# Stored pickles of remote exceptions have this name.
_rebuild_small_tensor = rebuild_small_tensor


@functools.lru_cache(maxsize=1024)
def _allocator(shape: tuple[int, ...], dtype: str) -> Callable[[], Any]:
    """The one that torch's compiler uses skips the dispatcher, and takes half as long."""
    torch = _whole_torch()
    try:
        allocate = torch._C._dynamo.guards._empty_strided_cpu
    except AttributeError:
        return functools.partial(torch.empty, shape, dtype=getattr(torch, dtype), device="cpu")
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return functools.partial(allocate, shape, strides, getattr(torch, dtype))


@functools.cache
def _plain_dtypes() -> dict[Any, str]:
    """With their names. A quantized tensor is more than its bytes."""
    torch = _whole_torch()
    dtypes = (each for each in vars(torch).values() if type(each) is torch.dtype)
    names = {each: str(each).removeprefix("torch.") for each in dtypes}
    return {dtype: name for dtype, name in names.items() if not name.startswith("q")}


def small_tensor(tensor: Any) -> SmallTensor | None:
    """Of a plain Tensor or Parameter; None for a large or unusual one.

    Going through an array, or the helpers of `_torch`, would take several times as long.
    """
    name = _plain_dtypes().get(tensor.dtype)
    if not (name and tensor.is_cpu and tensor.layout is _whole_torch().strided) or tensor.is_nested:
        return None
    if not 0 < (size := tensor.nbytes) < _SMALLEST_APART_BYTES:
        return None
    if tensor.is_neg() or (name[0] == "c" and tensor.is_conj()):
        return None
    if tensor.is_contiguous():
        stored = size
    elif not any(tensor.stride()):  # as the gradient of a sum is
        stored = tensor.itemsize
    else:
        return None
    # FSDP empties the storage under tensors that keep their shapes.
    start = (offset := tensor.storage_offset()) and offset * tensor.itemsize
    if not (address := tensor.data_ptr()) or tensor.untyped_storage().nbytes() < start + stored:
        return None
    content: Any = _memory_at(address)[:stored]
    return content * (size // stored), tuple(tensor.shape), name


def _reduce_tensor(tensor: Any) -> Any:
    """torch's own way copies, and takes a view's whole storage."""
    if not tensor.__dict__:
        if small := small_tensor(tensor):
            return rebuild_small_tensor, (*small, tensor.requires_grad)
        if _torch.is_dense(tensor) and not _torch.is_lazy(tensor):
            memory = _torch.memory_of(tensor)
            return _rebuild_tensor, (memory, _torch.dtype_name(tensor), tensor.requires_grad)
    return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _named_in(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


@functools.lru_cache(maxsize=32)
def _load_script(archive: bytes) -> Any:
    """A module that computes what the function did."""
    return _whole_torch().jit.load(io.BytesIO(archive))


def _run_script(archive: bytes, defaults: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    omitted = {name: value for index, name, value in defaults if index >= len(args)}
    return _load_script(archive)(*args, **omitted | kwargs)


def _reduce_script_function(function: Any) -> Any:
    """TorchScript refuses to be pickled. It names a function as in "__torch__.module.name"."""
    *path, name = (part for part in function.qualified_name.split(".") if "__torch_" not in part)
    module = ".".join(path) or "__main__"
    if getattr(sys.modules.get(module), name, None) is function:
        return _named_in, (module, name)
    defaults = [  # which the archive lacks
        (index, each.name, each.default_value)
        for index, each in enumerate(function.schema.arguments)
        if each.has_default_value()
    ]
    return functools.partial, (_run_script, function.save_to_buffer(), defaults)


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

    pickler_type = _pickler_type(_by_value_pickler(), _tensor_type(), False)
    pickler = pickler_type(SimpleNamespace(write=count), 5, buffer_callback=count)
    pickler.is_trial = True
    pickler.dump(value)


def _tensor_type() -> type | None:
    return getattr(sys.modules.get("torch"), "Tensor", None)


@functools.lru_cache(maxsize=8)
def _pickler_type(base: Any, tensor_type: type | None, is_overridden: bool) -> Any:
    inherited: Any = base.dispatch_table if base is not pickle.Pickler else copyreg.dispatch_table
    # A ChainMap that runs no Python.
    reducers = type("Reducers", (dict,), {"__missing__": inherited.__getitem__})()
    reducers[np.ndarray] = _reduce_array
    if tensor_type is not None:
        reducers[tensor_type] = _reduce_tensor
        reducers[sys.modules["torch._C"].ScriptFunction] = _reduce_script_function
    members: dict[str, Any] = {"dispatch_table": reducers}
    fallback: Any = getattr(base, "reducer_override", None)

    def reducer_override(pickler: Any, value: object) -> Any:
        reduced = pickler.override(value)
        return fallback(pickler, value) if reduced is NotImplemented else reduced

    if is_overridden and fallback:
        members["reducer_override"] = reducer_override
    return type("Pickler", (base,), members)


def _make_packer(base: Any, is_overridden: bool) -> Packer:
    """It can be used again, by one thread at a time, unless it has raised."""
    chunks: list[Any] = []
    apart: list[Any] = []

    def stays_inside(buffer: Any) -> bool:
        memory = buffer.raw()
        if memory.nbytes < _SMALLEST_APART_BYTES:
            return True
        apart.append(memory)
        return False

    def write(chunk: Any) -> None:
        """A large bytearray comes as itself, and a later __reduce__ could change it."""
        chunks.append(chunk if type(chunk) is bytes else bytes(chunk))

    pickler_type = _pickler_type(base, _tensor_type(), is_overridden)
    pickler = pickler_type(SimpleNamespace(write=write), 5, buffer_callback=stays_inside)
    # Where there is none to fall back on, the override is the pickler's own.
    attributes = vars(pickler)
    slot = "reducer_override" if is_overridden and base is pickle.Pickler else "override"

    def pack(value: object, override: Override | None) -> list[Any]:
        attributes[slot] = override
        pickler.dump(value)
        parts = [b"".join(chunks), *apart]
        # clear_memo() would keep the table as large as it has ever been, and go through all of it.
        attributes[slot], pickler.memo = None, {}
        chunks.clear()
        apart.clear()
        return parts

    return pack


# Making a pickler takes longer than pickling a small object. By whether they take an override, and
# whether they know torch's tensors.
_idle_packers: tuple[tuple[list[Packer], ...], ...] = ([], []), ([], [])


def pack_buffers(value: object, override: Override | None = None) -> list[Any]:
    """The pickle, and then the arrays' memory."""
    if type(value) in _SCALARS:
        return [pickle.dumps(value, 5)]
    knows_tensors = "torch" in sys.modules and hasattr(sys.modules["torch"], "Tensor")
    idle = _idle_packers[override is not None][knows_tensors]
    try:
        packer = idle.pop()
    except IndexError:
        packer = _make_packer(pickle.Pickler, override is not None)
    try:
        parts = packer(value, override)
    except (pickle.PicklingError, AttributeError):
        return _make_packer(_by_value_pickler(), override is not None)(value, override)
    if len(parts[0]) < _LARGEST_REUSED_BYTES:
        idle.append(packer)
    return parts


def unpack(parts: Sequence[Any]) -> Any:
    """Takes buffers of any type. Large arrays keep all but the first as their memory."""
    return pickle.loads(parts[0], buffers=parts[1:]) if len(parts) > 1 else pickle.loads(parts[0])
