"""What pytrees need from JAX. Only a program that has imported it can hold its objects."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from pyc10d._native import Array

_has_staged_calls = _has_failed = False


def _jax() -> Any:
    """None also while another thread is still importing it."""
    jax = sys.modules.get("jax")
    return jax if hasattr(jax, "tree_util") and hasattr(jax, "Array") else None


def children_of(node: Any) -> tuple[Any, list[str], list[Any]] | None:
    """Of a registered node: JAX's description of it, and each child's step in a path, and value."""
    if (jax := _jax()) is None or jax.tree_util.all_leaves([node]):
        return None
    keyed, treedef = jax.tree_util.tree_flatten_with_path(node, lambda each: each is not node)
    return treedef, [jax.tree_util.keystr(path) for path, _ in keyed], [x for _, x in keyed]


def is_traced(leaves: Iterable[Any]) -> bool:
    return (jax := _jax()) is not None and any(isinstance(x, jax.core.Tracer) for x in leaves)


def as_numbers(array: Any) -> tuple[Any, Callable[[Any], Any]]:
    """An array of the array API with a dtype that NumPy has, and the way back to its kind."""
    jax = _jax()
    if jax and isinstance(array, jax.Array):
        if not jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            return array, jax.numpy.asarray
        wrap = functools.partial(jax.random.wrap_key_data, impl=jax.random.key_impl(array))
        return jax.random.key_data(array), wrap
    return array, array.__array_namespace__().asarray


def is_array(value: Any) -> bool:
    """Of the array API, or JAX's random keys, which lack its namespace."""
    if hasattr(value, "__array_namespace__"):
        return not isinstance(value, np.ndarray)
    return (jax := _jax()) is not None and isinstance(value, jax.Array)


def traceable(value: Any, is_averaged: bool) -> tuple[Any, Callable[[Any], Any]]:
    """Any leaf as one of JAX's arrays of numbers, and the way back from the result."""
    if isinstance(value, str | bytes):
        raise TypeError(f"{type(value).__name__} is not an array; use the *_object calls")
    if is_averaged and isinstance(value, int | np.integer | np.bool_):
        value = float(value)
    return as_numbers(_jax().numpy.asarray(value))


def _refuse_gradient(*_: Any) -> Any:
    raise TypeError(
        "average() and broadcast() have no gradient. Take each rank's gradient first, as in "
        "average(jax.grad(loss)(weights)). For a value that needs none, such as a metric, pass "
        "jax.lax.stop_gradient(value)."
    )


def _run_noting_failure(call: Callable[[list[Array]], list[Array]], *values: Any) -> list[Array]:
    global _has_failed
    try:
        return call([np.array(each) for each in values])
    except BaseException:
        _has_failed = True
        raise


def stage(call: Callable[[list[Array]], list[Array]], arrays: Sequence[Any]) -> list[Any]:
    """Makes `call` part of the computation that is being traced, in order and never left out."""
    global _has_staged_calls
    from jax.experimental import io_callback

    jax, _has_staged_calls = _jax(), True
    checked = jax.custom_jvp(lambda *values: values)
    checked.defjvp(_refuse_gradient)
    results = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in arrays]
    run = functools.partial(_run_noting_failure, call)
    return list(io_callback(run, results, *checked(*arrays), ordered=True))


def await_staged_calls() -> None:
    """A compiled function may return before it has run, and a later call must not overtake it."""
    global _has_failed
    if not _has_staged_calls:
        return
    try:
        _jax().effects_barrier()
    except _jax().errors.JaxRuntimeError:
        # JAX keeps a failed call's token, and fails all later ones with it. It has no public way
        # to go on. The failure is not lost: it is in that call's results, and in its group.
        tokens = getattr(sys.modules.get("jax._src.dispatch"), "runtime_tokens", None)
        if tokens is None or not _has_failed:
            raise
        tokens.clear()
        _has_failed = False
