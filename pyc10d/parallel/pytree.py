"""Takes pytrees apart, and puts them together again."""

import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pyc10d.parallel import with_jax
from pyc10d.tensor import Tensor

# None for a leaf. Otherwise a container's kind, its keys or indices, and its children's structures,
# which are left out if all are leaves. It is made on every call, hence plain tuples.
Structure = tuple[str, tuple[Any, ...] | range, tuple["Structure", ...]] | None

_SURELY_LEAVES = frozenset({np.ndarray, Tensor, float, int, np.float32, np.float64})
_CONTAINERS = frozenset({dict, list, tuple, collections.OrderedDict, collections.defaultdict})
_BUILT_IN_KINDS = ("dict", "list", "tuple")


class _Record(NamedTuple):
    """A dataclass, or a node of a class that is registered with JAX."""

    kind: str
    steps: list[str]  # from its path to each child's
    children: list[Any]
    make: Callable[[list[Any]], Any]


def _with_fields(node: Any, names: list[str], values: list[Any]) -> Any:
    """Not by its constructor, which may take other arguments or change the values again."""
    twin = copy.copy(node)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(twin, name, value)  # it may be frozen
    return twin


def _as_record(node: Any) -> _Record | None:
    kind = type(node)
    is_named_tuple = isinstance(node, tuple) and hasattr(node, "_fields")
    if node is None or kind in _CONTAINERS or kind in _SURELY_LEAVES or is_named_tuple:
        return None
    if (registered := with_jax.children_of(node)) is not None:
        treedef, steps, children = registered
        title = f"{kind.__name__}({_static_spelling(treedef.node_data()[1])})"
        return _Record(title, steps, children, treedef.unflatten)
    if not dataclasses.is_dataclass(kind) or isinstance(node, dict | list | tuple):
        return None
    if hasattr(kind, "__dlpack__"):  # an array
        return None
    names = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
    return _Record(
        f"{kind.__name__}()",
        [f".{name}" for name in names],
        [getattr(node, name) for name in names],
        functools.partial(_with_fields, node, names),
    )


def is_record(node: Any) -> bool:
    return _as_record(node) is not None


def _is_static(node: Any) -> bool:
    """Models hold names, dtypes and activation functions beside their weights."""
    return isinstance(node, str | bytes | enum.Enum | np.dtype) or callable(node)


def _static_spelling(value: Any) -> str:
    """As much as is sure to be the same in every process."""
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_static_spelling, value))})"
    try:
        return _spelling(value)
    except TypeError:
        return type(value).__name__


def flatten(node: Any, leaves: list[Any], is_in_record: bool = False) -> Structure:
    """Appends the leaves, a dict's in its own order. A None is part of the structure."""
    if (record := _as_record(node)) is not None:
        inner = tuple([flatten(child, leaves, True) for child in record.children])
        return record.kind, tuple(record.steps), inner
    children: Any = node
    keys: tuple[Any, ...] | range
    if isinstance(node, dict):
        kind, keys, children = "dict", tuple(node), node.values()
    elif isinstance(node, list):
        kind, keys = "list", range(len(node))
    elif isinstance(node, tuple):
        kind, keys = "tuple", getattr(node, "_fields", range(len(node)))
    elif node is None:
        return "None", (), ()
    elif is_in_record and _is_static(node):
        return f"static {_static_spelling(node)}", (), ()
    else:
        leaves.append(node)
        return None
    if _SURELY_LEAVES.issuperset(map(type, children)):
        leaves.extend(children)
        return kind, keys, ()
    return kind, keys, tuple([flatten(child, leaves, is_in_record) for child in children])


def rebuild(node: Any, leaves: Iterator[Any], is_in_record: bool = False) -> Any:
    """A pytree like this one, of other leaves."""
    if type(node) in _SURELY_LEAVES:
        return next(leaves)
    if type(node) not in _CONTAINERS and (record := _as_record(node)) is not None:
        return record.make([rebuild(child, leaves, True) for child in record.children])
    if isinstance(node, dict):
        # A copy keeps a subclass and its state, such as a default factory.
        twin = {} if type(node) is dict else copy.copy(node)
        for key, child in node.items():
            is_leaf = type(child) in _SURELY_LEAVES
            twin[key] = next(leaves) if is_leaf else rebuild(child, leaves, is_in_record)
        return twin
    if isinstance(node, list | tuple):
        make = getattr(node, "_make", type(node))
        return make([rebuild(child, leaves, is_in_record) for child in node])
    return node if node is None or (is_in_record and _is_static(node)) else next(leaves)


def _plainest(number: Any) -> Any:
    for kind in (int, float):
        with contextlib.suppress(OverflowError, ValueError):
            if (plain := kind(number.real)) == number:
                return plain
    return number


def _spelling(key: object) -> str:
    """The same in every process, and for equal keys such as 1 and True, as plans are cached so."""
    if isinstance(key, np.generic):
        key = key.item()
    if isinstance(key, tuple):
        return f"({', '.join(map(_spelling, key))},)"
    if isinstance(key, str | bytes):
        return str.__repr__(key) if isinstance(key, str) else bytes.__repr__(key)
    if isinstance(key, numbers.Number):
        return repr(_plainest(key))
    if key is None or isinstance(key, enum.Enum):
        return repr(key)
    raise TypeError(
        f"ranks cannot pair up dict keys of type {type(key).__name__}; use strings, numbers, "
        "enums or tuples of them"
    )


def nodes(structure: Structure, path: str) -> Iterator[tuple[str, str | None]]:
    """Each node's path, with its kind or else None for a leaf, in the order of `flatten`."""
    if structure is None:
        yield path, None
        return
    kind, keys, children = structure
    yield path, kind
    for index, key in enumerate(keys):
        step = f".{key}" if kind == "tuple" and isinstance(key, str) else f"[{_spelling(key)}]"
        step = step if kind in _BUILT_IN_KINDS else str(key)
        yield from nodes(children[index] if children else None, path + step)


def leaf_paths(structure: Structure, name: str) -> list[str]:
    return [path for path, kind in nodes(structure, name) if kind is None]
