"""Decides which arrays travel together, from nothing but what all ranks must agree on."""

import base64
import hashlib
import importlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pyc10d._native import assign_buckets
from pyc10d._native.arrays import Element

_COMPRESSIBLE = ("float32", "float64")


class Slot(NamedTuple):
    """One array, without its values."""

    element: Element
    storage: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.storage.itemsize

    @property
    def is_compressible(self) -> bool:
        """A lone number, such as a loss or a count, would lose its digits and save nothing."""
        return self.element.name in _COMPRESSIBLE and self.shape != ()

    def __str__(self) -> str:
        return f"{self.element.name}{list(self.shape)}"


def wire_dtype(compression: object) -> np.dtype[Any] | None:
    if compression is None:
        return None
    if not isinstance(compression, str) or compression not in ("float16", "bfloat16"):
        raise ValueError(f'compression must be None, "float16" or "bfloat16", not {compression!r}')
    if compression == "bfloat16":
        try:
            importlib.import_module("ml_dtypes")  # teaches NumPy the name
        except ImportError:
            raise ImportError(
                'compression="bfloat16" needs ml_dtypes: pip install ml_dtypes, or use "float16"'
            ) from None
    return np.dtype(compression)


def digest(text: str) -> bytes:
    """As much of a hash as a call's signature holds and its error can print."""
    return b"#" + base64.b64encode(hashlib.blake2b(text.encode()).digest())[:7]


def runs(
    slots: Sequence[Slot], order: Sequence[int], limit_bytes: float, is_compressed: bool
) -> list[list[int]]:
    """Sorts the indices into runs of one dtype, each of which ends on reaching the limit."""
    ordered = [slots[index] for index in order]
    kinds = [(slot.element.name, is_compressed and slot.is_compressible) for slot in ordered]
    buckets = assign_buckets(kinds, [slot.nbytes for slot in ordered], limit_bytes)
    return [[order[position] for position in bucket] for bucket in buckets]
