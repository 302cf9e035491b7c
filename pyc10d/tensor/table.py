"""Every op, declared once. Node classes, Tensor's methods and the manual's list come from here."""

import math
from typing import Any

import numpy as np

from pyc10d.tensor import equations, windows
from pyc10d.tensor.graph import Array, Op

OPS: dict[str, Op] = {}


def _op(
    name: str,
    forward: Any,
    *rules: Any,
    saves: str = "",
    each: bool = False,
    is_product: bool = False,
    doc: str = "",
) -> None:
    """`each` says that the op works on each element alone. With `doc` it gets a method."""
    OPS[name] = Op(
        name, forward, rules, saves.split(), is_data_parallel=each, is_product=is_product, doc=doc
    )


# ---- Element by element ----


def _sigmoid(x: Array) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


def _normal_cdf(x: Array) -> Any:
    """NumPy has no erf."""
    tails = np.fromiter(map(math.erfc, (x / -math.sqrt(2)).ravel().tolist()), x.dtype, x.size)
    return tails.reshape(x.shape) / 2


def _normal_density(x: Array) -> Any:
    return np.exp(x * x / -2) / math.sqrt(2 * math.pi)


def _power_by_base(g: Array, s: Any) -> Any:
    return g * s.y * s.x ** (s.y - (s.y != 0))  # so that x**0 has the gradient 0 at 0


def _share(g: Array, wins: Any, ties: Any) -> Any:
    return np.where(ties, g / 2, g * wins)


def _clamp(x: Array, min: Any = None, max: Any = None) -> Any:
    if any(getattr(bound, "requires_grad", False) for bound in (min, max)):
        raise TypeError("clamp's bounds get no gradient; use maximum() and minimum() for those")
    return np.clip(x, *(np.asarray(n) if hasattr(n, "numpy") else n for n in (min, max)))


_op("add", np.add, lambda g, s: g, each=True, doc="`self + other`.")
_op("sub", np.subtract, lambda g, s: g, lambda g, s: -g, each=True, doc="`self - other`.")
_op(
    "mul",
    np.multiply,
    lambda g, s: g * s.y,
    lambda g, s: g * s.x,
    saves="x y",
    each=True,
    is_product=True,
    doc="`self * other`.",
)
_op(
    "div",
    np.divide,
    lambda g, s: g / s.y,
    lambda g, s: -g * s.out / s.y,
    saves="y out",
    each=True,
    doc="`self / other`.",
)
_op(
    "pow",
    np.power,
    _power_by_base,
    lambda g, s: g * s.out * np.log(s.x + (s.x == 0)),
    saves="x y out",
    each=True,
    doc="`self ** other`.",
)
_op(
    "maximum",
    np.maximum,
    lambda g, s: _share(g, s.x > s.y, s.x == s.y),
    lambda g, s: _share(g, s.y > s.x, s.x == s.y),
    saves="x y",
    each=True,
    doc="The larger of each pair of elements. Ties share the gradient.",
)
_op(
    "minimum",
    np.minimum,
    lambda g, s: _share(g, s.x < s.y, s.x == s.y),
    lambda g, s: _share(g, s.y < s.x, s.x == s.y),
    saves="x y",
    each=True,
    doc="The smaller of each pair of elements. Ties share the gradient.",
)
_op(
    "where",
    np.where,
    None,
    lambda g, s: np.where(s.x, g, 0),
    lambda g, s: np.where(s.x, 0, g),
    saves="x",
    each=True,
)
_op("neg", np.negative, lambda g, s: -g, each=True, doc="`-self`.")
_op(
    "abs",
    np.abs,
    lambda g, s: g * np.sign(s.x),
    saves="x",
    each=True,
    doc="Each element's magnitude.",
)
_op(
    "exp",
    np.exp,
    lambda g, s: g * s.out,
    saves="out",
    each=True,
    doc="e to the power of each element.",
)
_op("log", np.log, lambda g, s: g / s.x, saves="x", each=True, doc="The natural logarithm.")
_op("sqrt", np.sqrt, lambda g, s: g / (2 * s.out), saves="out", each=True, doc="The square root.")
_op("sin", np.sin, lambda g, s: g * np.cos(s.x), saves="x", each=True, doc="The sine, of radians.")
_op(
    "cos",
    np.cos,
    lambda g, s: -g * np.sin(s.x),
    saves="x",
    each=True,
    doc="The cosine, of radians.",
)
_op(
    "tanh",
    np.tanh,
    lambda g, s: g * (1 - s.out * s.out),
    saves="out",
    each=True,
    doc="The hyperbolic tangent.",
)
_op(
    "sigmoid",
    _sigmoid,
    lambda g, s: g * s.out * (1 - s.out),
    saves="out",
    each=True,
    doc="`1 / (1 + exp(-x))` for each element x.",
)
_op(
    "relu",
    lambda x: np.maximum(x, 0),
    lambda g, s: np.where(s.out > 0, g, 0),
    saves="out",
    each=True,
    doc="Zero in place of each negative element.",
)
_op(
    "leaky_relu",
    lambda x, negative_slope=0.01: np.where(x > 0, x, x * negative_slope),
    lambda g, s: np.where(s.x > 0, g, g * s.negative_slope),
    saves="x",
    each=True,
    doc="Multiplies the negative elements by `negative_slope`.",
)
_op(
    "softplus",
    lambda x: np.logaddexp(x, 0),
    lambda g, s: g * _sigmoid(s.x),
    saves="x",
    each=True,
    doc="`log(1 + exp(x))` for each element x.",
)
_op(
    "silu",
    lambda x: x * _sigmoid(x),
    lambda g, s: g * (s.out + _sigmoid(s.x) * (1 - s.out)),
    saves="x out",
    each=True,
    doc="`x * sigmoid(x)` for each element x.",
)
_op(
    "gelu",
    lambda x: x * _normal_cdf(x),
    lambda g, s: g * (_normal_cdf(s.x) + s.x * _normal_density(s.x)),
    saves="x",
    each=True,
    doc="Each element times the standard normal distribution function at it, exactly.",
)
_op(
    "clamp",
    _clamp,
    lambda g, s: np.where(s.out == s.x, g, 0),
    saves="x out",
    each=True,
    doc="Limits each element to the bounds, which get no gradient.",
)
_op("clone", lambda x: x.copy(), lambda g, s: g, each=True, doc="A copy that stays in the graph.")
_op(
    "to",
    lambda x, dtype: x.astype(dtype),
    lambda g, s: g,
    each=True,
    doc="A copy with another NumPy dtype.",
)


# ---- Along axes ----


def _axes(dim: Any) -> Any:
    return tuple(dim) if isinstance(dim, list) else dim


def _spread(reduced: Array, s: Any) -> Any:
    """From the shape of a reduction's result to that of its input."""
    has_lost_axes = not s.keepdim and s.dim is not None and s.shapes[0]
    return np.broadcast_to(
        np.expand_dims(reduced, _axes(s.dim)) if has_lost_axes else reduced, s.shapes[0]
    )


def _reduction(function: Any) -> Any:
    return lambda x, dim=None, keepdim=False: function(x, _axes(dim), keepdims=keepdim)


def _of_mean(g: Array, s: Any) -> Any:
    return _spread(g / (math.prod(s.shapes[0]) / max(g.size, 1) or 1), s)


def _of_extreme(g: Array, s: Any) -> Any:
    """Ties share the gradient."""
    is_extreme = s.x == _spread(s.out, s)
    return _spread(g, s) * is_extreme / is_extreme.sum(_axes(s.dim), keepdims=True)


def _logsumexp(x: Array, axes: Any, keepdims: bool) -> Any:
    top = np.max(x, axes, keepdims=True)
    top = np.where(np.isfinite(top), top, 0)
    with np.errstate(divide="ignore"):
        result = np.log(np.exp(x - top).sum(axes, keepdims=True)) + top
    return result if keepdims else result.squeeze(axes)


def _norm(x: Array, p: float, dim: Any, keepdim: bool) -> Any:
    sizes = np.abs(x, dtype=np.promote_types(x.dtype, np.float32))  # float16's squares overflow
    with np.errstate(divide="ignore"):
        total = (sizes**p if p else np.sign(sizes)).sum(_axes(dim), keepdims=keepdim)
        return np.asarray(total ** (1 / p) if p else total, x.dtype)


def _of_norm(g: Array, s: Any) -> Any:
    """It is 0 wherever the element or the norm is."""
    norm = _spread(s.out, s)
    is_flat = (s.x == 0) | (norm == 0) | (s.p == 0)
    ratio = np.where(is_flat, 1, np.abs(s.x)) / np.where(is_flat, 1, norm)
    return np.where(is_flat, 0, _spread(g, s) * np.sign(s.x) * ratio ** (s.p - 1))


def _log_softmax(x: Array, dim: int) -> Any:
    shifted = x - x.max(dim, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(dim, keepdims=True))


_op("sum", _reduction(np.sum), _spread, doc="The sum along `dim`, or of all elements.")
_op("mean", _reduction(np.mean), _of_mean, doc="The mean along `dim`, or of all elements.")
_op(
    "amax",
    _reduction(np.max),
    _of_extreme,
    saves="x out",
    doc="The largest element along `dim`, or of all. Ties share the gradient.",
)
_op(
    "amin",
    _reduction(np.min),
    _of_extreme,
    saves="x out",
    doc="The smallest element along `dim`, or of all. Ties share the gradient.",
)
_op(
    "logsumexp",
    _reduction(_logsumexp),
    lambda g, s: _spread(g, s) * np.exp(s.x - _spread(s.out, s)),
    saves="x out",
    doc="`log(sum(exp(x)))` along `dim`, or of all elements, without overflow.",
)
_op("norm", _norm, _of_norm, saves="x out")
_op(
    "cumsum",
    lambda x, dim: x.cumsum(dim),
    lambda g, s: np.flip(np.flip(g, s.dim).cumsum(s.dim), s.dim),
    doc="The running sums along `dim`.",
)
_op(
    "softmax",
    lambda x, dim: np.exp(_log_softmax(x, dim)),
    lambda g, s: s.out * (g - (g * s.out).sum(s.dim, keepdims=True)),
    saves="out",
    doc="The exponentials, scaled so that they sum to 1 along `dim`.",
)
_op(
    "log_softmax",
    _log_softmax,
    lambda g, s: g - np.exp(s.out) * g.sum(s.dim, keepdims=True),
    saves="out",
    doc="The logarithm of `softmax`, without its underflow.",
)


# ---- Matrices ----


def _as_matrices(g: Array, s: Any) -> tuple[Array, Array, Array]:
    x, y = s.x, s.y
    if y.ndim == 1:
        y, g = y[:, None], g[..., None]
    if x.ndim == 1:
        x, g = x[None], g[..., None, :]
    return g, x, y


def _of_left_factor(g: Array, s: Any) -> Any:
    g, _, y = _as_matrices(g, s)
    return g @ y.swapaxes(-1, -2)


def _of_right_factor(g: Array, s: Any) -> Any:
    g, x, y = _as_matrices(g, s)
    if y.ndim == 2 and x.size and g.size:  # one product in place of a batch and its sum
        x, g = x.reshape(-1, x.shape[-1]), g.reshape(-1, g.shape[-1])
    gradient = x.swapaxes(-1, -2) @ g
    return gradient[..., 0] if s.y.ndim == 1 else gradient


_op(
    "matmul",
    np.matmul,
    _of_left_factor,
    _of_right_factor,
    saves="x y",
    is_product=True,
    doc="`self @ other`.",
)
_op("einsum", equations.contract, equations.of_operand, saves="inputs")


# ---- Images ----

_op("conv2d", windows.convolve, windows.of_images, windows.of_filters, saves="x y", is_product=True)
_op("avg_pool2d", windows.average, windows.of_average)


# ---- Moving elements ----


def _put_back(g: Array, shape: tuple[int, ...], key: Any) -> Array:
    gradient = np.zeros(shape, g.dtype)
    if any(isinstance(each, np.ndarray) for each in key):
        np.add.at(gradient, key, g)  # an element may have been taken twice
    else:
        gradient[key] = g
    return gradient


def _gather_key(dim: int, index: Array) -> tuple[Array, ...]:
    key: list[Array] = list(np.indices(index.shape, sparse=True))
    key[dim] = index
    return tuple(key)


def _of_part(g: Array, s: Any) -> Any:
    start = sum(shape[s.dim] for shape in s.shapes[: s.index])
    return np.take(g, range(start, start + s.shapes[s.index][s.dim]), s.dim)


def _pad(x: Array, widths: Any, value: Any = 0) -> Array:
    """A negative width removes elements."""
    cuts = zip(np.maximum(np.negative(widths), 0), x.shape, strict=True)
    kept = x[tuple(slice(before, length - after) for (before, after), length in cuts)]
    return np.pad(kept, np.maximum(widths, 0), constant_values=value)


_op("reshape", lambda x, shape: x.reshape(shape), lambda g, s: g.reshape(s.shapes[0]))
_op(
    "permute",
    lambda x, dims: x.transpose(dims),
    lambda g, s: g.transpose(np.argsort(np.mod(s.dims, max(g.ndim, 1)))),
)
_op(
    "broadcast_to",
    lambda x, size: np.broadcast_to(x, size),
    lambda g, s: g,
    doc="A read-only view that repeats the elements to fill the shape `size`.",
)
_op("index", lambda x, key: x[key], lambda g, s: _put_back(g, s.shapes[0], s.key))
_op(
    "gather",
    lambda x, y, dim: x[_gather_key(dim, y)],
    lambda g, s: _put_back(g, s.shapes[0], _gather_key(s.dim, s.y)),
    None,
    saves="y",
)
_op("cat", lambda *parts, dim=0: np.concatenate(parts, dim), _of_part)
_op("pad", _pad, lambda g, s: _pad(g, np.negative(s.widths)))
