"""Sliding windows over the last two axes of an array, for the ops on images."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pyc10d.tensor.graph import Array

Pair = tuple[int, int]


def spans(kernel: Pair, dilation: Pair) -> list[int]:
    """How many rows and columns a window reaches across."""
    return [(length - 1) * gap + 1 for length, gap in zip(kernel, dilation, strict=True)]


def unfold(x: Array, kernel: Pair, stride: Pair, dilation: Pair = (1, 1)) -> Array:
    """A view whose last axes are a window's row and column, and a row and a column within it."""
    every = sliding_window_view(x, tuple(spans(kernel, dilation)), (-2, -1))
    (rows, columns), (inner_rows, inner_columns) = stride, dilation
    return every[..., ::rows, ::columns, ::inner_rows, ::inner_columns]


def fold(windows: Array, shape: tuple[int, ...], stride: Pair, dilation: Pair = (1, 1)) -> Array:
    """Adds each element of the windows to the place from which `unfold` would take it."""
    total, (rows, columns) = np.zeros(shape, windows.dtype), windows.shape[-4:-2]
    for i, j in np.ndindex(windows.shape[-2:]):
        places = total[..., i * dilation[0] :: stride[0], j * dilation[1] :: stride[1]]
        places[..., :rows, :columns] += windows[..., i, j]
    return total


# A convolution is one matrix product for each image and group of channels.


def _grouped(x: Array, axis: int, groups: int, rows: int = 1) -> Array:
    """Splits `axis` into the groups, and makes a matrix of each, with that many axes as rows."""
    shape = (x.shape[axis] // groups, *x.shape[axis + 1 :])
    return x.reshape(*x.shape[:axis], groups, math.prod(shape[:rows]), math.prod(shape[rows:]))


def _patches(windows: Array, groups: int) -> Array:
    return _grouped(windows.transpose(0, 1, 4, 5, 2, 3), 1, groups, rows=3)


def convolve(x: Array, y: Array, stride: Pair, dilation: Pair, groups: int) -> Any:
    windows = unfold(x, y.shape[2:], stride, dilation)
    product = _grouped(y, 0, groups) @ _patches(windows, groups)
    return product.reshape(len(x), len(y), *windows.shape[2:4])


def of_images(g: Array, s: Any) -> Array:
    patches = _grouped(s.y, 0, s.groups).swapaxes(-1, -2) @ _grouped(g, 1, s.groups)
    windows = patches.reshape(*s.x.shape[:2], *s.y.shape[2:], *g.shape[2:])
    return fold(windows.transpose(0, 1, 4, 5, 2, 3), s.x.shape, s.stride, s.dilation)


def of_filters(g: Array, s: Any) -> Any:
    patches = _patches(unfold(s.x, s.y.shape[2:], s.stride, s.dilation), s.groups)
    return (_grouped(g, 1, s.groups) @ patches.swapaxes(-1, -2)).sum(0).reshape(s.y.shape)


def average(x: Array, kernel: Pair, stride: Pair, divisor: Array) -> Any:
    total = unfold(x, kernel, stride).sum((-2, -1), np.promote_types(x.dtype, np.float32))
    return (total / divisor).astype(x.dtype)


def of_average(g: Array, s: Any) -> Array:
    shares = (g / s.divisor).astype(g.dtype)[..., None, None]
    return fold(np.broadcast_to(shares, g.shape + s.kernel), s.shapes[0], s.stride)
