"""Views the memory of a DLPack producer as a NumPy array.

`np.from_dlpack` cannot give a destination. NumPy 1.26 makes every result read-only, and later
releases still do so for producers older than DLPack 1.0.
"""

import ctypes
from typing import Any

import numpy as np

_VERSION = (1, 0)
_UNVERSIONED, _VERSIONED = b"dltensor", b"dltensor_versioned"
_READ_ONLY, _IS_COPIED = 1, 2
_TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    """Also the first member of an unversioned DLManagedTensor."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),  # in elements; null for C order
        ("byte_offset", ctypes.c_uint64),
    )


class DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("dl_tensor", DLTensor),
    )


class _Export:
    """The base of the view. The capsule is never marked as used, so it frees the export itself."""

    def __init__(self, capsule: object, interface: dict[str, Any]) -> None:
        self._capsule, self.__array_interface__ = capsule, interface


def _open(capsule: object) -> tuple[DLTensor, bool]:
    """The description, and whether it is read-only."""
    if _capsule_name(capsule) != _VERSIONED:
        # This form has no flags, so a producer must refuse to export read-only memory in it.
        return DLTensor.from_address(_capsule_pointer(capsule, _UNVERSIONED)), False
    managed = DLManagedTensorVersioned.from_address(_capsule_pointer(capsule, _VERSIONED))
    if managed.major != _VERSION[0]:
        raise TypeError(f"the array uses DLPack {managed.major}; convert it to a NumPy array")
    # The caller would never see a result that was written to a copy.
    return managed.dl_tensor, bool(managed.flags & (_READ_ONLY | _IS_COPIED))


def _dtype_of(tensor: DLTensor) -> np.dtype[Any]:
    name = f"{_TYPE_NAMES.get(tensor.type_code, f'type {tensor.type_code} of ')}{tensor.bits}"
    name = "bool" if name == "bool8" else name
    # NumPy's float128 is not IEEE's. It knows bfloat16 once ml_dtypes has been imported.
    if tensor.lanes != 1 or name not in np.sctypeDict or name in ("float128", "complex256"):
        raise TypeError(
            f"NumPy has no dtype for this DLPack array's elements ({tensor.lanes} x {name}); "
            "convert it to a dtype that NumPy has"
        )
    return np.dtype(name)


def view_of(producer: Any) -> np.ndarray[Any, Any]:
    """The producer's memory must be the CPU's."""
    try:
        capsule = producer.__dlpack__(max_version=_VERSION)
    except TypeError:  # how the standard tells a producer older than 1.0
        capsule = producer.__dlpack__()
    tensor, is_read_only = _open(capsule)
    dtype, shape = _dtype_of(tensor), tuple(tensor.shape[: tensor.ndim])
    if 0 in shape:
        return np.empty(shape, dtype)
    strides = tensor.strides[: tensor.ndim] if tensor.strides else ()
    interface = {
        "version": 3,
        "data": (tensor.data + tensor.byte_offset, is_read_only),
        "typestr": dtype.str,
        "shape": shape,
        "strides": tuple(stride * dtype.itemsize for stride in strides) or None,
    }
    return np.asarray(_Export(capsule, interface)).view(dtype)
