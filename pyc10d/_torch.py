"""Recognises torch's objects. Nobody can hold one before importing torch, so this never does."""

import functools
import sys
from typing import Any

import numpy as np

_NUMPY_NAMES = {"bool", "complex64", "complex128", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def reduce_op_parts(op: Any) -> tuple[str, object] | None:
    """The name and the factor of one of torch's reduce ops, or None for anything else."""
    torch_op: Any = getattr(sys.modules.get("torch.distributed"), "ReduceOp", None)
    if torch_op is None or type(op) not in (torch_op, torch_op.RedOpType):
        return None
    if type(op) is torch_op.RedOpType:
        return op.name, None
    return op.op.name, op.factor if op.op.name == "PREMUL_SUM" else None


def is_tensor(candidate: object) -> bool:
    return isinstance(candidate, getattr(sys.modules.get("torch"), "Tensor", ()))


def enable_grad() -> None:
    """For this thread, and for good."""
    if set_mode := getattr(sys.modules.get("torch._C"), "_set_grad_enabled", None):
        set_mode(True)


def dtype_name(tensor: Any) -> str:
    return _name_of(tensor.dtype)


@functools.cache
def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def is_lazy(tensor: Any) -> bool:
    """Whether its memory holds the conjugates or the negatives of its elements."""
    return bool(tensor.is_conj() or tensor.is_neg())


def is_dense(tensor: Any) -> bool:
    """Whether its elements lie in CPU memory, at strides."""
    torch = sys.modules["torch"]
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_special = is_wrapper or tensor.is_quantized or tensor.is_nested
    return bool(tensor.is_cpu and tensor.layout is torch.strided and not is_special)


class _Memory:
    """Tensor.numpy() would forbid resizing the storage ever after, which FSDP relies on."""

    def __init__(self, tensor: Any, dtype: np.dtype[Any]) -> None:
        # The storage, since assigning to the tensor's `data` would let go of it.
        self._storage = tensor.untyped_storage()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "typestr": dtype.str,
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * dtype.itemsize for stride in tensor.stride()),
        }


def has_storage_for(tensor: Any, elements: int) -> bool:
    """FSDP empties the storage under tensors that keep their shapes."""
    needed = (tensor.storage_offset() + elements) * tensor.itemsize
    return bool(tensor.data_ptr() and tensor.untyped_storage().nbytes() >= needed)


def memory_of(tensor: Any) -> np.ndarray[Any, Any]:
    """A view of a dense tensor. A dtype that NumPy lacks is seen as unsigned integers."""
    name = dtype_name(tensor)
    dtype = np.dtype(name if name in _NUMPY_NAMES else f"u{tensor.element_size()}")
    if tensor.numel() == 0:
        return np.empty(tuple(tensor.shape), dtype)
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    if not has_storage_for(tensor, 1 + sum((length - 1) * stride for length, stride in steps)):
        raise ValueError("the tensor's storage has been freed; resize it before the call")
    return np.asarray(_Memory(tensor, dtype))


def tensor_of(memory: np.ndarray[Any, Any], name: str) -> Any:
    """The reverse of memory_of."""
    torch = sys.modules["torch"]
    return torch.from_numpy(memory).view(getattr(torch, name))
