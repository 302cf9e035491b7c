"""An array that records how it was computed."""

from __future__ import annotations

import inspect
import itertools
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pyc10d.tensor import engine, numpy_calls
from pyc10d.tensor.graph import (
    Array,
    Leaf,
    Node,
    Op,
    Version,
    Vertex,
    is_grad_enabled,
    no_grad,
    set_recording,
)
from pyc10d.tensor.observers import Observer, PassObservers, by_observer
from pyc10d.tensor.table import OPS

if TYPE_CHECKING:
    from pyc10d.tensor.generated import GeneratedMethods
else:
    GeneratedMethods = object

# Guards every `.grad` and list of hooks.
_lock = threading.RLock()


def _plain(value: Any) -> Any:
    """Python's numbers stay as they are, so that they do not widen a dtype."""
    if isinstance(value, Tensor):
        return value._array
    return value if isinstance(value, int | float) else _array_of(value)


def _array_of(value: Any) -> Array:
    """Outside the graph. A list of tensors that need gradients is refused by `__array__`."""
    if isinstance(value, Tensor):
        return value._array
    # NumPy 2 imports numpy.ma on first use, and nobody can hold a masked array before that.
    if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError("a Tensor has no mask; pass array.filled(value), or use masked_fill()")
    return np.asarray(value)


def _needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and is_grad_enabled()


def _lost_gradient(action: str) -> TypeError:
    return TypeError(
        f"{action} would drop a tensor's gradient. Use the methods of Tensor and the functions of "
        "pyc10d.tensor, such as stack() for a list. For the values alone, call detach() or numpy() "
        "first."
    )


def _for_numpy(value: Any, is_written: bool) -> Any:
    """What NumPy only reads is read-only, so that no write goes uncounted, even to a view."""
    if isinstance(value, list | tuple):
        items = [_for_numpy(each, is_written) for each in value]
        return items if isinstance(value, list) else tuple(items)
    if not isinstance(value, Tensor):
        return value
    return value._writable() if is_written else _read_only(value._array)


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _shape(values: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(values[0]) if len(values) == 1 and np.ndim(values[0]) else values


def apply(op: Op, inputs: Sequence[Any], options: dict[str, Any]) -> Tensor:
    arrays = [_plain(each) for each in inputs]
    result = Tensor(op.forward(*arrays, **options))
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    for each in tensors:
        if np.may_share_memory(result._array, each._array):
            result._version = each._version
    edges = [
        (index, each._vertex)
        for index, each in enumerate(inputs)
        if isinstance(each, Tensor) and each._vertex is not None and op.rule_for(index)
    ]
    if edges and is_grad_enabled() and result.dtype.kind == "f":
        named = dict(zip(("x", "y"), inputs, strict=False)) | {"out": result}
        saved = {name: arrays if name == "inputs" else _plain(named[name]) for name in op.saves}
        kept = [*tensors, result] if "inputs" in op.saves else [named[name] for name in op.saves]
        if op.is_product:
            kept = [inputs[1 - index] for index, _ in edges]
        versions = [each._version for each in kept if isinstance(each, Tensor)]
        options = options | {"shapes": [np.shape(array) for array in arrays]}
        result._vertex = op.node_type(result._array, edges, saved, options, versions)
    return result


def floats_only(tensor: Tensor) -> Tensor:
    if tensor.dtype.kind != "f":
        raise TypeError(f"this needs floats, not {tensor.dtype}; convert first, as with to('f4')")
    return tensor


class Extremes(NamedTuple):
    """What `max` and `min` find along an axis. Of equal elements they take the first."""

    values: Tensor
    indices: Tensor


class HookHandle:
    """`remove()` takes a hook off again."""

    def __init__(self, remove: Callable[[], None]) -> None:
        self.remove = remove


class Tensor(GeneratedMethods):
    """A NumPy array, which is not copied, with torch's methods and reverse-mode gradients."""

    __slots__ = ("__weakref__", "_array", "_observer", "_version", "_vertex")
    # NumPy's ufuncs refuse a tensor, also as `out`. `array * tensor` comes here, and is recorded.
    __array_ufunc__ = None

    def __init__(self, array: Any, requires_grad: bool = False) -> None:
        self._array: Array = array if type(array) is np.ndarray else _array_of(array)
        if self._array.dtype.kind not in "biuf":
            raise TypeError(f"a Tensor holds real numbers or bools, not {self._array.dtype}")
        self._version: Version = array._version if isinstance(array, Tensor) else Version()
        self._vertex: Vertex | None = None
        self._observer: Observer | None = None
        if requires_grad:
            self.requires_grad_()

    # ---- The array ----

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        shape: tuple[int, ...] = self._array.shape
        return shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._array.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        """The array's NumPy dtype."""
        return self._array.dtype

    def size(self, dim: int | None = None) -> Any:
        """The shape, or the length of the axis `dim`."""
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        """The number of elements."""
        return self._array.size

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self._array.item()

    def tolist(self) -> Any:
        """The elements, as nested lists of Python numbers."""
        return self._array.tolist()

    def numpy(self) -> Array:
        """The array itself. Writes to it are not noticed."""
        return self._array

    def _pyc10d_array(self, is_written: bool) -> Array:
        """The memory, for a collective or a transfer.

        One that writes to it calls this as it starts, and again as it ends, since a forward pass
        may have saved the tensor in between.
        """
        self._version.writes += is_written
        return self._array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if _needs_gradient(self) and numpy_calls.converts_to_compute(sys._getframe().f_back):
            raise _lost_gradient("converting to a NumPy array")
        return np.array(self._array, dtype) if copy else np.asarray(self._array, dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """NumPy's functions see the array. Those that would cut the graph are refused."""
        arguments = numpy_calls.named_arguments(function, args, kwargs)
        written = numpy_calls.destinations(function, arguments)
        unread = numpy_calls.prototype(function)
        sources = [value for name, value in arguments.items() if name != unread]
        is_recorded = any(map(_needs_gradient, numpy_calls.flattened(sources)))
        values = {name: _for_numpy(x, name in written) for name, x in arguments.items()}
        if is_recorded and not numpy_calls.is_discrete([values[name] for name in written]):
            raise _lost_gradient(f"numpy.{function.__name__}")
        positional = list(values.values())[: len(args)]
        result = function(*positional, **{name: values[name] for name in kwargs})
        if is_recorded and not numpy_calls.is_discrete(result):
            raise _lost_gradient(f"numpy.{function.__name__}")
        return next((arguments[name] for name in written if values[name] is result), result)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self._array, self.requires_grad)

    def __copy__(self) -> Tensor:
        return Tensor(self, self.requires_grad)  # the same memory, so the same count of changes

    def __repr__(self) -> str:
        origin = (
            f", grad_fn={self.grad_fn!r}"
            if self.grad_fn
            else ", requires_grad=True" * self.requires_grad
        )
        return f"Tensor({np.array2string(self._array, separator=', ', prefix='Tensor(')}{origin})"

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self._array)

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __invert__(self) -> Tensor:
        return Tensor(~self._array)

    def __int__(self) -> int:
        return int(self.item())

    def __hash__(self) -> int:
        return id(self)

    # ---- Gradients ----

    @property
    def requires_grad(self) -> bool:
        """Whether backward passes compute a gradient for this tensor."""
        return self._vertex is not None

    @requires_grad.setter
    def requires_grad(self, is_wanted: bool) -> None:
        self.requires_grad_(is_wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        """Sets `requires_grad`, and returns this tensor."""
        if requires_grad and self.dtype.kind != "f":
            raise TypeError(f"only floats can have a gradient, not {self.dtype}; convert first")
        if not requires_grad and not self.is_leaf:
            raise RuntimeError("only a leaf can stop needing a gradient; use detach()")
        self._vertex = (self._vertex or Leaf(self)) if requires_grad else None
        return self

    @property
    def grad_fn(self) -> Node | None:
        """The node of the op that computed this tensor, or None if none was recorded."""
        return self._vertex if isinstance(self._vertex, Node) else None

    @property
    def is_leaf(self) -> bool:
        """Whether no recorded op computed this tensor. Only a leaf keeps a `grad`."""
        return self.grad_fn is None

    @property
    def grad(self) -> Tensor | None:
        """What backward passes have added up for this leaf. Set it to None to start again."""
        return self._vertex.grad if isinstance(self._vertex, Leaf) else None

    @grad.setter
    def grad(self, gradient: Any) -> None:
        if not isinstance(self._vertex, Leaf):
            if gradient is not None:
                raise RuntimeError("only a leaf that requires a gradient has a .grad")
        elif gradient is None:
            self._vertex.grad = None
        else:
            array = self._fitting(gradient)
            # A backward pass adds in place, which is a change to the tensor that was given.
            is_shared = isinstance(gradient, Tensor) and array is gradient._array
            self._vertex.grad = Tensor(gradient if is_shared else array)

    def _fitting(self, gradient: Any) -> Array:
        if np.shape(gradient) != self.shape:
            raise ValueError(
                f"the gradient must have the shape {self.shape}, not {np.shape(gradient)}"
            )
        return np.asarray(_array_of(gradient), self.dtype)

    def _recorded(self) -> Vertex:
        if self._vertex is None:
            raise RuntimeError(
                "this tensor has no gradient: it was not computed from one with "
                "requires_grad=True, or was computed under no_grad()"
            )
        return self._vertex

    def detach(self) -> Tensor:
        """The same memory, outside the graph."""
        return Tensor(self)

    def register_hook(self, hook: Callable[[Tensor], Any]) -> HookHandle:
        """Calls `hook(gradient)` once a pass. A result other than None replaces the gradient."""
        vertex, like = self._recorded(), Tensor(np.broadcast_to(self.dtype.type(0), self.shape))

        def on_array(gradient: Array) -> Array:
            # Other tensors' gradients may be the same memory.
            replacement = hook(Tensor(_read_only(gradient)))
            return gradient if replacement is None else like._fitting(replacement)

        def remove() -> None:
            with _lock:
                vertex.hooks = tuple(each for each in vertex.hooks if each is not on_array)

        with _lock:
            vertex.hooks += (on_array,)
        return HookHandle(remove)

    def backward(self, gradient: Any = None, retain_graph: bool | None = None) -> None:
        """Adds this tensor's gradient to the `.grad` of each leaf that it was computed from."""
        vertex, was_recording = self._recorded(), is_grad_enabled()
        try:
            self._backward(vertex, gradient, retain_graph)
        except BaseException as error:
            set_recording(was_recording)  # it may have come on the way into no_grad(), or out
            if isinstance(error, MemoryError):
                for observer in by_observer(engine.count_uses([vertex])):
                    observer.run_out_of_memory()
            raise

    def _backward(self, vertex: Vertex, gradient: Any, retain_graph: bool | None) -> None:
        if gradient is None and self.numel() != 1:
            raise ValueError(
                f"a tensor of shape {self.shape} needs a gradient to start from; "
                "pass one, or sum() first"
            )
        seed = np.ones(self.shape, self.dtype) if gradient is None else self._fitting(gradient)
        observers = PassObservers()
        try:
            with no_grad():
                found = engine.leaf_gradients([(vertex, seed)], bool(retain_graph), True, observers)
            with _lock:
                for leaf, part in found.items():
                    if leaf.grad is None:
                        leaf.grad = Tensor(part.copy())
                    else:
                        leaf.grad.add_(part)
            observers.end()
        finally:
            observers.abandon_rest()

    # ---- In place ----

    def _writable(self, other: Any = None) -> Array:
        if is_grad_enabled() and (self.requires_grad or getattr(other, "requires_grad", False)):
            raise RuntimeError(
                "a change in place is not recorded; make it under no_grad(), or make a new tensor"
            )
        self._version.writes += 1
        return self._array

    def _update(self, ufunc: np.ufunc, other: Any) -> Tensor:
        ufunc(self._array, _plain(other), out=self._writable(other))
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        self._writable(value)[_key(key)] = _plain(value)

    def copy_(self, source: Any) -> Tensor:
        """Overwrites the elements with `source`, which is broadcast, and returns this tensor."""
        self[...] = source
        return self

    def zero_(self) -> Tensor:
        """Overwrites the elements with zeros, and returns this tensor."""
        return self.copy_(0)

    # ---- Ops whose arguments differ from the table's ----

    def __getitem__(self, key: Any) -> Tensor:
        return apply(OPS["index"], [self], {"key": _key(key)})

    def gather(self, dim: int, index: Any) -> Tensor:
        """The elements at the positions along `dim` that `index` holds, in its shape."""
        return apply(OPS["gather"], [self, index], {"dim": dim})

    def where(self, condition: Any, other: Any) -> Tensor:
        """This tensor's elements where `condition` holds, and elsewhere those of `other`."""
        return apply(OPS["where"], [condition, self, other], {})

    def masked_fill(self, mask: Any, value: Any) -> Tensor:
        """A copy with `value` wherever `mask` holds."""
        fill = value if isinstance(value, Tensor) else self.dtype.type(value)
        return apply(OPS["where"], [mask, fill, self], {})

    def reshape(self, *shape: Any) -> Tensor:
        """The same elements in another shape, in which one length may be -1."""
        return apply(OPS["reshape"], [self], {"shape": _shape(shape)})

    view = reshape

    def permute(self, *dims: Any) -> Tensor:
        """A view with the axes in this order."""
        return apply(OPS["permute"], [self], {"dims": _shape(dims)})

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        """A view with two axes swapped."""
        dims = list(range(self.ndim))
        dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
        return self.permute(dims)

    @property
    def T(self) -> Tensor:
        """A view with the axes in reverse order."""
        return self.permute(range(self.ndim)[::-1])

    def unsqueeze(self, dim: int) -> Tensor:
        """The same elements, with a new axis of length 1 at `dim`."""
        return self.reshape(np.expand_dims(self._array, dim).shape)

    def squeeze(self, dim: int | None = None) -> Tensor:
        """The same elements without the axes of length 1, or without `dim` if it is one."""
        return (
            self
            if dim is not None and self.shape[dim] != 1
            else self.reshape(self._array.squeeze(dim).shape)
        )

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        """The same elements, with the axes from `start_dim` to `end_dim` made into one."""
        shape, end = self.shape, end_dim + 1 or self.ndim
        return self.reshape(*shape[:start_dim], math.prod(shape[start_dim:end]), *shape[end:])

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
        """Views along `dim` of those lengths, or of that length and then of the rest."""
        length, before = self.shape[dim], (slice(None),) * (dim % self.ndim)
        sizes = np.asarray(split_size)
        if sizes.dtype.kind not in "iu" or sizes.ndim > 1:
            raise TypeError(f"split_size must be an integer or a list of them, not {split_size!r}")
        if not sizes.ndim and (sizes > 0 or sizes == length):
            sizes = np.diff([*range(0, length or 1, int(sizes) or 1), length])
        if (sizes < 0).any() or sizes.sum() != length:
            raise ValueError(
                f"split_size must be positive, or lengths that add up to {length}, not {split_size}"
            )
        bounds = itertools.pairwise([0, *sizes.cumsum()])
        return tuple(self[(*before, slice(start, end))] for start, end in bounds)

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        """Like `split`, with the least length that gives at most that many views."""
        if chunks < 1:
            raise ValueError(f"chunks must be at least 1, not {chunks}")
        return self.split(-(-self.shape[dim] // chunks) or [0] * chunks, dim)

    def _reduced_axes(self, dim: Any) -> Any:
        """As in torch, an empty list means all axes, and a scalar has the axis 0."""
        axes = list(dim) if isinstance(dim, list | tuple) else [dim]
        return None if not axes or (not self.ndim and axes in ([0], [-1])) else dim

    def _deviations(
        self, dim: Any, unbiased: bool | None, correction: float | None
    ) -> tuple[Tensor, Any, float]:
        """From the mean, with the axes and the variance's divisor."""
        if isinstance(dim, bool):  # torch's var(unbiased)
            dim, unbiased = None, dim
        if correction is None:
            correction = unbiased is None or unbiased
        elif unbiased is not None:
            raise TypeError("pass either correction or unbiased, not both")
        dim = self._reduced_axes(dim)
        mean = self.mean(dim, keepdim=True)
        return self.sub(mean), dim, max(self.numel() / max(mean.numel(), 1) - correction, 0)

    def var(
        self,
        dim: Any = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Tensor:
        """The variance along `dim`, or of all.

        Its divisor is the count less `correction`, which is 1 unless `unbiased` is False.
        """
        deviations, dim, divisor = self._deviations(dim, unbiased, correction)
        return deviations.mul(deviations).sum(dim, keepdim).div(divisor)

    def std(
        self,
        dim: Any = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Tensor:
        """The square root of `var`. Where it is 0, so is its gradient."""
        deviations, dim, divisor = self._deviations(dim, unbiased, correction)
        return deviations.norm(2, dim, keepdim).div(math.sqrt(divisor))

    def norm(
        self, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: Any = None
    ) -> Tensor:
        """The `p`-norm of the elements along `dim`, or of all, as one vector. "fro" is 2."""
        if isinstance(p, str) and p not in ("fro", "inf", "-inf"):
            raise ValueError(f"p must be a number or 'fro', not {p!r}")
        p = 2.0 if p is None or p == "fro" else float(p)
        values = floats_only(self if dtype is None else self.to(dtype))
        dim = self._reduced_axes(dim)
        if math.isinf(p):
            return (values.abs().amax if p > 0 else values.abs().amin)(dim, keepdim)
        return apply(OPS["norm"], [values], {"p": p, "dim": dim, "keepdim": keepdim})

    def _extremes(self, find: Callable[..., Any], dim: int, keepdim: bool) -> Extremes:
        source = self if self.ndim else self.reshape(1)
        indices = find(source._array, dim, keepdims=True)
        shape = indices.shape if keepdim and self.ndim else indices.squeeze(dim).shape
        values = source.gather(dim, indices.copy())  # the caller may change the other
        return Extremes(values.reshape(shape), Tensor(indices.reshape(shape)))

    def max(self, dim: Any = None, keepdim: bool = False) -> Any:
        """The largest element, or `(values, indices)` along `dim`. Given a tensor, `maximum`."""
        if isinstance(dim, Tensor | np.ndarray):
            return self.maximum(dim)
        return self.amax(None, keepdim) if dim is None else self._extremes(np.argmax, dim, keepdim)

    def min(self, dim: Any = None, keepdim: bool = False) -> Any:
        """The smallest element, or `(values, indices)` along `dim`. Given a tensor, `minimum`."""
        if isinstance(dim, Tensor | np.ndarray):
            return self.minimum(dim)
        return self.amin(None, keepdim) if dim is None else self._extremes(np.argmin, dim, keepdim)

    def argmax(self, dim: int | None = None) -> Tensor:
        """The position of the largest element along `dim`, or in the flattened tensor."""
        return Tensor(self._array.argmax(dim))


def _key(key: Any) -> tuple[Any, ...]:
    """Index arrays are copied, since the backward pass needs them as they were."""
    parts = key if isinstance(key, tuple) else (key,)
    return tuple(
        each
        if each is None or each is ... or isinstance(each, int | np.integer | slice)
        else np.asarray(each).copy()
        for each in parts
    )


def _method_for(op: Op, input_count: int) -> Callable[..., Tensor]:
    """Takes that many inputs, and then the options of `op.forward`, by position or by name."""
    parameters = (
        []
        if isinstance(op.forward, np.ufunc)
        else list(inspect.signature(op.forward).parameters.values())
    )
    signature = inspect.Signature(parameters[input_count:])

    def function(*given: Any, **named: Any) -> Tensor:
        if len(given) < input_count:
            raise TypeError(f"{op.name}() takes {input_count} inputs, not {len(given)}")
        if len(given) == input_count and not named and not signature.parameters:
            return apply(op, given, {})
        options = signature.bind(*given[input_count:], **named)
        options.apply_defaults()
        return apply(op, given[:input_count], dict(options.arguments))

    inputs = [
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY)
        for name in ("self", "other")[:input_count]
    ]
    vars(function)["__signature__"] = inspect.Signature([*inputs, *parameters[input_count:]])
    return _named(function, op.name, op.doc)


def _named(method: Callable[..., Tensor], name: str, doc: str) -> Callable[..., Tensor]:
    method.__name__, method.__qualname__, method.__doc__ = name, f"Tensor.{name}", doc
    return method


def _add_operator(symbol: str, name: str, ufunc: np.ufunc) -> None:
    def augmented(self: Tensor, other: Any) -> Tensor:
        """In a recorded computation, `x += y` is `x = x + y`."""
        is_recorded = self.grad_fn or (
            getattr(other, "requires_grad", False) and not self.requires_grad
        )
        return (
            apply(OPS[name], [self, other], {})
            if is_recorded and is_grad_enabled()
            else self._update(ufunc, other)
        )

    def in_place(self: Tensor, other: Any) -> Tensor:
        return self._update(ufunc, other)

    setattr(Tensor, f"__{symbol}__", getattr(Tensor, name))
    setattr(Tensor, f"__r{symbol}__", lambda self, other: apply(OPS[name], [other, self], {}))
    if name != "matmul":
        setattr(Tensor, f"__i{symbol}__", augmented)
        doc = f"Like `{name}`, but in place and not recorded. Returns this tensor."
        setattr(Tensor, f"{name}_", _named(in_place, f"{name}_", doc))


def _add_unrecorded(symbol: str) -> None:
    method = f"__{symbol}__"
    setattr(Tensor, method, lambda self, other: Tensor(getattr(self._array, method)(_plain(other))))


def _generate_methods() -> None:
    for name, op in OPS.items():
        if op.doc:
            count = op.forward.nin if isinstance(op.forward, np.ufunc) else 1
            setattr(Tensor, name, _method_for(op, count))
    for name in ("add", "sub", "mul", "div", "pow", "matmul"):
        ufunc = OPS[name].forward
        assert isinstance(ufunc, np.ufunc)
        _add_operator("truediv" if name == "div" else name, name, ufunc)
    for symbol in ("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor"):
        _add_unrecorded(symbol)
    for name in ("neg", "abs"):
        setattr(Tensor, f"__{name}__", getattr(Tensor, name))


_generate_methods()
