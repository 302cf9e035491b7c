"""Functions on tensors, under torch's names, and ops of the user's own."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pyc10d.tensor import equations
from pyc10d.tensor.graph import Op
from pyc10d.tensor.table import OPS
from pyc10d.tensor.tensor import Tensor, apply, floats_only


def as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else Tensor(value)


def as_floats(value: Any) -> Tensor:
    return floats_only(as_tensor(value))


def cat(tensors: Sequence[Any], dim: int = 0) -> Tensor:
    """Joins tensors along an axis that they have."""
    return apply(OPS["cat"], list(tensors), {"dim": dim})


def stack(tensors: Sequence[Any], dim: int = 0) -> Tensor:
    """Joins tensors along a new axis."""
    return cat([as_tensor(each).unsqueeze(dim) for each in tensors], dim)


def where(condition: Any, input: Any, other: Any) -> Tensor:
    """`input` where the condition holds, and `other` elsewhere."""
    return apply(OPS["where"], [condition, input, other], {})


def einsum(equation: str, *operands: Any) -> Tensor:
    """Sums products of the operands' elements, along the axes that the result's term leaves out."""
    is_listed = len(operands) == 1 and isinstance(operands[0], list | tuple)
    tensors = [as_tensor(each) for each in (operands[0] if is_listed else operands)]
    shapes = [each.shape for each in tensors]
    terms, output = equations.spelled_out(equation, shapes)
    lengths = equations.lengths(terms, shapes)
    for index, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        if (full := tuple(lengths[letter] for letter in term)) != shape:
            tensors[index] = tensors[index].broadcast_to(full)
    return apply(OPS["einsum"], tensors, {"terms": terms, "output": output})


def dropout(
    input: Any,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    generator: np.random.Generator | None = None,
) -> Tensor:
    """Zeroes each element with the probability `p`, and divides the others by `1 - p`.

    It draws from `generator`, or else from NumPy's global one, which `np.random.seed` seeds.
    """
    if not 0 <= p <= 1:
        raise ValueError(f"p is a probability, so it must be from 0 to 1, not {p}")
    if not training or p == 0:
        return as_tensor(input)
    values = as_floats(input)
    is_kept = (generator or np.random).random(values.shape) >= p
    factors = np.asarray(is_kept / (1 - p or 1), values.dtype)
    return values.mul_(factors) if inplace else values.mul(factors)


def layer_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """Gives the last axes, which have that shape, a mean of 0 and a variance of 1."""
    shape = tuple(np.atleast_1d(normalized_shape).tolist())
    if input.shape[-len(shape) :] != shape:
        raise ValueError(f"the input's shape, {input.shape}, must end in {shape}")
    axes = tuple(range(-len(shape), 0))
    centred = input.sub(input.mean(axes, keepdim=True))
    result = centred.div(centred.mul(centred).mean(axes, keepdim=True).add(eps).sqrt())
    result = result if weight is None else result.mul(weight)
    return result if bias is None else result.add(bias)


def _reduced(losses: Tensor, reduction: str, count: int) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if reduction == "none":
        return losses
    return losses.sum().div(count) if reduction == "mean" else losses.sum()


def mse_loss(input: Tensor, target: Any, *, reduction: str = "mean") -> Tensor:
    """The squared error."""
    if np.shape(target) != input.shape:
        raise ValueError(
            f"the target must have the input's shape, {input.shape}, not {np.shape(target)}"
        )
    error = input.sub(target)
    return _reduced(error.mul(error), reduction, error.numel())


def cross_entropy(
    input: Tensor, target: Any, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """From scores, whose axis 1 is the classes', and the numbers of the right classes."""
    labels, axis = as_tensor(target).numpy(), min(1, input.ndim - 1)
    if labels.dtype.kind not in "iu":
        raise TypeError(
            f"the target must hold the classes' numbers as integers, not {labels.dtype}"
        )
    if labels.shape != (shape := input.shape[:axis] + input.shape[axis + 1 :]):
        raise ValueError(
            f"for scores of shape {input.shape} the target must be {shape}, not {labels.shape}"
        )
    counts = labels != ignore_index
    if (odd := labels[counts & ((labels < 0) | (labels >= input.shape[axis]))]).size:
        raise ValueError(
            f"the classes go from 0 to {input.shape[axis] - 1}, but the target has {odd[0]}"
        )
    index = np.expand_dims(np.where(counts, labels, 0), axis)
    losses = input.log_softmax(axis).gather(axis, index).squeeze(axis).neg()
    return _reduced(losses.masked_fill(~counts, 0), reduction, int(counts.sum()))


def define_op(
    name: str,
    forward: Callable[..., Any],
    *gradients: Callable[..., Any] | None,
    is_data_parallel: bool = False,
) -> Callable[..., Tensor]:
    """Makes a function on tensors from one on arrays.

    Args:
        forward: `forward(*inputs)` gives the result. It must leave its inputs alone.
        gradients: One for each input, or None. `gradient(g, result, *inputs)` gives that input's
            gradient from the result's, `g`.
        is_data_parallel: Says that all of these work on each element alone, so that the backward
            pass may give them flat blocks.
    """
    if not gradients or not all(map(callable, [forward, *filter(None, gradients)])):
        raise TypeError("define_op takes a name, a function, and a gradient or None for each input")

    def rule_of(gradient: Callable[..., Any]) -> Callable[[Any, Any], Any]:
        return lambda g, s: gradient(g, s.out, *s.inputs)

    rules = [gradient and rule_of(gradient) for gradient in gradients]
    op = Op(name, forward, rules, ("inputs", "out"), is_data_parallel)

    def function(*inputs: Any) -> Tensor:
        if len(inputs) != len(rules):
            raise TypeError(f"{name}() takes {len(rules)} inputs, not {len(inputs)}")
        return apply(op, inputs, {})

    function.__name__ = function.__qualname__ = name
    return function
