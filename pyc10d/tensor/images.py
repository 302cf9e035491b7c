"""Padding, convolution and pooling, with the arguments of torch.nn.functional."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from pyc10d.tensor import windows
from pyc10d.tensor.functional import as_floats, as_tensor, stack
from pyc10d.tensor.table import OPS
from pyc10d.tensor.tensor import Tensor, apply
from pyc10d.tensor.windows import Pair

# NumPy's name for each mode, and by how much the padding must be shorter than the axis.
_MODES: dict[str, tuple[Any, float]] = {
    "reflect": ("reflect", 1),
    "replicate": ("edge", -np.inf),
    "circular": ("wrap", 0),
}


def _padded(input: Tensor, widths: Sequence[Pair], value: float = 0) -> Tensor:
    """`widths` are for the last axes, in their order."""
    if not np.any(widths):
        return input
    every = [(0, 0)] * (input.ndim - len(widths)) + list(widths)
    return apply(OPS["pad"], [input], {"widths": every, "value": value})


def pad(input: Any, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    """Adds `pad[0]` elements before the last axis and `pad[1]` after it, and so on backwards.

    A negative number removes elements. `mode` is "constant", "reflect", "replicate" or "circular".
    """
    input = as_tensor(input)
    if np.ndim(pad) != 1 or len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise ValueError(f"pad must hold two numbers for each of up to {input.ndim} axes: {pad}")
    if mode != "constant" and mode not in _MODES:
        raise ValueError(f"mode must be one of {['constant', *_MODES]}, not {mode!r}")
    if mode != "constant" and value:
        raise ValueError(f"mode={mode!r} takes no value; leave it out")
    numbers = list(map(operator.index, pad))
    widths = list(zip(numbers[::2], numbers[1::2], strict=True))
    for axis, (before, after) in zip(range(input.ndim)[::-1], widths, strict=False):
        length, cut = input.shape[axis], (max(-before, 0), max(-after, 0))
        if sum(cut) > length:
            raise ValueError(f"cannot remove {sum(cut)} elements from an axis of {length}")
        if mode == "constant":
            continue
        places, (name, margin) = np.arange(length), _MODES[mode]
        if mode == "circular":  # the only one that repeats what is left, not what was there
            places, cut = places[cut[0] : length - cut[1]], (0, 0)
        if max(before, after) > len(places) - margin:
            raise ValueError(
                f"mode={mode!r} can add at most {len(places) - margin} elements to each end of "
                f"axis {axis}, not {max(before, after)}"
            )
        places = np.pad(places, (max(before, 0), max(after, 0)), name)
        input = input[(slice(None),) * axis + (places[cut[0] : len(places) - cut[1]],)]
    if mode == "constant" and any(numbers):
        return _padded(input, widths[::-1], value or 0)
    result: Tensor = input if any(numbers) else input.clone()
    return result


def _pair(name: str, value: Any, least: int = 1) -> Pair:
    numbers = np.ravel(value)
    if numbers.dtype.kind not in "iu" or len(numbers) not in (1, 2) or numbers.min() < least:
        raise ValueError(f"{name} must be one or two integers of at least {least}, not {value!r}")
    return int(numbers[0]), int(numbers[-1])


def _images(input: Any) -> Tensor:
    images = as_tensor(input)
    if images.ndim not in (3, 4) or 0 in images.shape[-2:]:
        raise ValueError(
            "the input must be (batch, channels, height, width) or (channels, height, width), "
            f"with at least one pixel, not {images.shape}"
        )
    return images


def _check_fit(input: Tensor, widths: Sequence[Pair], spans: list[int]) -> None:
    size = [length + sum(pair) for length, pair in zip(input.shape[-2:], widths, strict=True)]
    if np.less(size, spans).any():
        raise ValueError(
            f"the kernel spans {spans}, but the image is only {size} with its padding; use a "
            "smaller kernel or more padding"
        )


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Slides filters, `(out_channels, channels / groups, height, width)`, over images.

    `padding` is a number, a pair, "valid" or "same".
    """
    input, weight = _images(input), as_tensor(weight)
    stride, dilation = _pair("stride", stride), _pair("dilation", dilation)
    channels = input.shape[-3]
    if operator.index(groups) < 1 or channels % groups:
        raise ValueError(f"groups must divide the input's {channels} channels, not be {groups}")
    is_fitting = weight.ndim == 4 and weight.shape[1] * groups == channels
    if not is_fitting or len(weight) % groups or not weight.numel():
        raise ValueError(
            f"for an input of {input.shape} and groups={groups} the weight must be (a multiple of "
            f"{groups}, {channels // groups}, height, width), not {weight.shape}"
        )
    if bias is not None and np.shape(bias) != (len(weight),):
        raise ValueError(f"the bias must have the shape {(len(weight),)}, not {np.shape(bias)}")
    spans = windows.spans((weight.shape[2], weight.shape[3]), dilation)
    if not isinstance(padding, str):
        widths = [(each, each) for each in _pair("padding", padding, 0)]
    elif padding == "valid" or (padding == "same" and stride == (1, 1)):
        widths = [((n - 1) // 2, n // 2) if padding == "same" else (0, 0) for n in spans]
    else:
        raise ValueError(
            f"padding must be numbers, 'valid', or with a stride of 1 'same', not {padding!r} "
            f"with a stride of {stride}"
        )
    _check_fit(input, widths, spans)
    batch = _padded(input if input.ndim == 4 else input.unsqueeze(0), widths)
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    result = apply(OPS["conv2d"], [batch, weight], options)
    result = result if bias is None else result.add(as_tensor(bias).reshape(-1, 1, 1))
    return result if input.ndim == 4 else result.squeeze(0)


def _pooling(
    input: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Pair, ceil_mode: bool
) -> tuple[Pair, Pair, list[Pair]]:
    """The kernel, the stride, and the padding with what `ceil_mode` adds to its far end."""
    kernel, padding = _pair("kernel_size", kernel_size), _pair("padding", padding, 0)
    stride = kernel if stride is None or not np.size(stride) else _pair("stride", stride)
    if any(2 * width > length for width, length in zip(padding, kernel, strict=True)):
        raise ValueError(f"padding must be at most half of kernel_size, {kernel}, not {padding}")
    spans, widths = windows.spans(kernel, dilation), []
    for length, span, step, width in zip(input.shape[-2:], spans, stride, padding, strict=True):
        last = length + 2 * width - span
        extra = -last % step
        # A window may hang over the end, but must start before the padding there.
        widths.append((width, width + extra * (ceil_mode and last + extra < length + width)))
    _check_fit(input, widths, spans)
    return kernel, stride, widths


def max_pool2d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest element of each window. Of equal ones, the first gets the gradient.

    With `return_indices`, also the position of each in its flattened image.
    """
    input, dilation = _images(input), _pair("dilation", dilation)
    kernel, stride, widths = _pooling(input, kernel_size, stride, padding, dilation, ceil_mode)
    flat = input.flatten(-2)
    grid = np.pad(np.arange(flat.shape[-1]).reshape(input.shape[-2:]), widths, constant_values=-1)
    every = windows.unfold(grid, kernel, stride, dilation)
    places = every.reshape(-1, kernel[0] * kernel[1])
    if (places.max(1) < 0).any():
        raise ValueError("a window holds nothing but padding; use less dilation or less padding")
    # The window's first pixel stands in for its padding, which thus cannot win even against -inf.
    numbers = np.arange(len(places))
    places = np.where(places < 0, places[numbers, (places >= 0).argmax(1), None], places)
    winners = places[numbers, flat.numpy().take(places, -1).argmax(-1)]
    shape = input.shape[:-2] + every.shape[:2]
    result = flat.gather(-1, winners).reshape(shape)
    return (result, Tensor(winners.reshape(shape).copy())) if return_indices else result


def avg_pool2d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window."""
    input = _images(as_floats(input))
    kernel, stride, widths = _pooling(input, kernel_size, stride, padding, (1, 1), ceil_mode)
    if divisor_override == 0:
        raise ValueError("divisor_override must not be 0; pass None for the window's size")
    counted = [(before * count_include_pad,) * 2 for before, _ in widths]
    ones = np.ones(np.sum(counted, 1) + input.shape[-2:])
    counts = np.pad(ones, np.subtract(widths, counted))
    divisor = divisor_override or windows.unfold(counts, kernel, stride).sum((-2, -1))
    options = {"kernel": kernel, "stride": stride, "divisor": divisor}
    return apply(OPS["avg_pool2d"], [_padded(input, widths)], options)


def adaptive_avg_pool2d(input: Any, output_size: Any) -> Tensor:
    """The means of as many windows as `output_size` says. None keeps an axis as it is."""
    result = _images(as_floats(input))
    if np.shape(output_size) == (2,):
        given = zip(output_size, result.shape[-2:], strict=True)
        output_size = [length if count is None else count for count, length in given]
    for count in _pair("output_size", output_size):
        result = result.transpose(-2, -1)
        length = result.shape[-1]
        bounds = [(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]
        result = stack([result[..., start:end].mean(-1) for start, end in bounds], -1)
    return result
