"""Checks of the arguments that are not arrays."""

import operator
from collections.abc import Sequence
from typing import Any

_LARGEST_TAG = 2**63 - 1


def integer(value: Any, expectation: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{expectation}, not {value!r}")
    return operator.index(value)


def rank(name: str, value: object, size: int) -> int:
    expectation = f"{name} must be a rank from 0 to {size - 1}"
    if not 0 <= (number := integer(value, expectation)) < size:
        raise ValueError(f"{expectation}, not {number}")
    return number


def tag(value: object) -> int:
    expectation = "tag must be an integer from 0 to 2**63 - 1"
    if not 0 <= (number := integer(value, expectation)) <= _LARGEST_TAG:
        raise ValueError(f"{expectation}, not {number}")
    return number


def sequence(name: str, value: object, size: int | None = None) -> Sequence[Any]:
    """With a size, it must have an entry a rank."""
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a list, not {type(value).__name__}")
    if size is not None and len(value) != size:
        raise ValueError(f"{name} must have one entry a rank, {size} in all, but has {len(value)}")
    return value


def destination(name: str, value: object, size: int | None = None) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError(f"{name} must be a list to be filled, not {type(value).__name__}")
    if size is not None and len(value) < size:
        sequence(name, value, size)
    return value


def only_at_root(name: str, value: Any) -> None:
    if value is not None and not (isinstance(value, list | tuple) and len(value) == 0):
        raise ValueError(f"{name} is for the root alone; pass None on the other ranks")
