"""Checks of the arguments that are not arrays."""

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from pyc10d._torch import is_tensor

_LARGEST_TAG = 2**63 - 1


def integer(value: Any, expectation: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{expectation}, not {value!r}")
    return operator.index(value)


def flag(name: str, value: object) -> bool:
    """The string "False" would count as true."""
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def rank(name: str, value: object, size: int) -> int:
    if type(value) is int and 0 <= value < size:
        return value
    expectation = f"{name} must be a rank from 0 to {size - 1}"
    if not 0 <= (number := integer(value, expectation)) < size:
        raise ValueError(f"{expectation}, not {number}")
    return number


def tag(value: object) -> int:
    expectation = "tag must be an integer from 0 to 2**63 - 1"
    if not 0 <= (number := integer(value, expectation)) <= _LARGEST_TAG:
        raise ValueError(f"{expectation}, not {number}")
    return number


def tag_or_any(value: object) -> int | None:
    return None if value is None else tag(value)


def rank_or_any(name: str, value: object, size: int) -> int | None:
    return None if value is None else rank(name, value, size)


def array_layout(shape: Any, dtype: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    expectation = "shape must be a length of 0 or more, or a tuple of them"
    axes = shape if isinstance(shape, list | tuple) or np.ndim(shape) else [shape]
    lengths = tuple(integer(axis, expectation) for axis in axes)
    if min(lengths, default=0) < 0:
        raise ValueError(f"{expectation}, not {shape!r}")
    try:
        element = np.dtype(dtype)
    except TypeError:
        raise TypeError(
            f"dtype must be one of NumPy's, not {dtype!r}. For a torch tensor, pass the array to "
            "torch.from_numpy."
        ) from None
    if element.hasobject or not element.itemsize:
        raise TypeError(f"dtype must have a size and hold no objects, unlike {element}")
    if math.prod(lengths) * element.itemsize > sys.maxsize:
        raise ValueError(f"no array can have the shape {shape!r}; it is too large")
    return lengths, element


def sequence(name: str, value: object, size: int | None = None) -> Sequence[Any]:
    """With a size, it must have an entry per rank."""
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a list, not {type(value).__name__}")
    if size is not None and len(value) != size:
        raise ValueError(
            f"{name} must have one entry per rank, {size} in all, but has {len(value)}"
        )
    return value


def blocks(name: str, value: Any, size: int) -> Sequence[Any]:
    """A list of arrays, or an array or tensor that stands for its rows."""
    if not (getattr(value, "ndim", 0) and (isinstance(value, np.ndarray) or is_tensor(value))):
        return sequence(name, value)
    if len(value) != size:
        raise ValueError(f"{name} must have one row per rank, {size} in all, but has {len(value)}")
    return [value[rank, ...] for rank in range(size)]


def destination(name: str, value: object, size: int | None = None) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError(f"{name} must be a list to be filled, not {type(value).__name__}")
    if size is not None and len(value) < size:
        sequence(name, value, size)
    return value


def only_at_root(name: str, value: Any) -> None:
    if value is not None and not (isinstance(value, list | tuple) and len(value) == 0):
        raise ValueError(f"{name} is for the root alone; pass None on the other ranks")
