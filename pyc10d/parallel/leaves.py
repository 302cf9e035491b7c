"""From each kind of leaf to an array that can be written, and back."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from pyc10d._native import Array, Operand
from pyc10d._native.arrays import Element
from pyc10d.parallel import with_jax
from pyc10d.tensor import Tensor

_FOREIGN_NUMBERS = ("bfloat", "float8", "float4")


@functools.lru_cache(maxsize=256)
def element_of(dtype: np.dtype[Any]) -> Element:
    return Operand(np.empty(0, dtype), False).element


@functools.lru_cache(maxsize=256)
def storage_of(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Numbers that NumPy lacks are held as unsigned integers, whichever library brought them."""
    if dtype.name.startswith(_FOREIGN_NUMBERS):
        return np.dtype(f"u{dtype.itemsize}")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _number_types(is_averaged: bool) -> dict[type, tuple[np.dtype[Any], Callable[[Array], Any]]]:
    found: dict[type, tuple[np.dtype[Any], Callable[[Array], Any]]] = {}
    kinds: list[Any] = [np.dtype(code).type for code in "?bBhHiIlLefdFD"]
    kinds += bool, int, float, complex
    for kind in kinds:
        dtype = np.dtype(float if is_averaged and np.dtype(kind).kind in "biu" else kind)
        is_numpys = issubclass(kind, np.generic)
        found[kind] = dtype, operator.itemgetter(()) if is_numpys else np.ndarray.item
    return found


# The usual numbers need no Leaf. By whether they are averaged, and then by exact type: the dtype of
# the array that holds one, and the way back from it.
NUMBER_TYPES = (_number_types(False), _number_types(True))


def _number(value: Any, is_averaged: bool) -> Array:
    is_whole = (
        value.dtype.kind in "biu" if isinstance(value, np.generic) else isinstance(value, int)
    )
    if is_averaged and is_whole:
        return np.array(float(value))
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ValueError("the integer does not fit 64 bits; use broadcast_object_list")
    return np.array(value)


class Leaf:
    """`array` is the caller's memory where that can be written, and else a copy."""

    __slots__ = ("_convert", "_operand", "_value", "array", "element")

    def __init__(self, value: Any, is_averaged: bool) -> None:
        self._value = source = value
        self._convert: Callable[[Array], Any] | None = None
        if isinstance(value, Tensor):
            if not value.numpy().flags.writeable:
                self._convert = lambda array: Tensor(array, value.requires_grad)
        elif isinstance(value, str | bytes):
            raise TypeError(f"{type(value).__name__} is not an array; use the *_object calls")
        elif isinstance(value, np.generic):
            source, self._convert = _number(value, is_averaged), lambda array: array[()]
        elif isinstance(value, int | float | complex):
            source, self._convert = _number(value, is_averaged), np.ndarray.item
        elif with_jax.is_array(value):
            numbers, self._convert = with_jax.as_numbers(value)
            source = np.asarray(numbers)
        operand = Operand(source, False)
        if self._convert is None and not operand.view.flags.writeable:
            self._convert = np.asarray
        if self._convert is not None:
            operand = Operand(operand.view.copy(), True)
        elif operand.needs_copy or isinstance(value, Tensor):  # which counts the change
            operand = Operand(source, True)
        if operand.needs_copy and any(
            step == 0 and length > 1
            for step, length in zip(operand.view.strides, operand.view.shape, strict=True)
        ):
            raise ValueError("the array repeats its elements, but is written to; pass a copy")
        operand.load()
        self._operand, self.element = operand, operand.element
        self.array: Array = operand.plain.view(storage_of(operand.plain.dtype))

    @property
    def is_in_place(self) -> bool:
        return self._convert is None

    def finish(self) -> Any:
        """The leaf of the result, once `array` has been written."""
        self._operand.store()
        if self._convert is not None:
            return self._convert(self._operand.view)
        return self._value
