"""Takes pytrees of lists, tuples and dicts apart, and puts them together again."""

import contextlib
import copy
import enum
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np

from pyc10d.tensor import Tensor

# None for a leaf. Otherwise a container's kind, its keys or indices, and its children's structures,
# which are left out if all are leaves. It is made on every call, hence plain tuples.
Structure = tuple[str, tuple[Any, ...] | range, tuple["Structure", ...]] | None

_SURELY_LEAVES = frozenset({np.ndarray, Tensor, float, int, np.float32, np.float64})


def flatten(node: Any, leaves: list[Any]) -> Structure:
    """Appends the leaves, a dict's in its own order. A None is part of the structure."""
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
    else:
        leaves.append(node)
        return None
    if _SURELY_LEAVES.issuperset(map(type, children)):
        leaves.extend(children)
        return kind, keys, ()
    return kind, keys, tuple([flatten(child, leaves) for child in children])


def rebuild(node: Any, leaves: Iterator[Any]) -> Any:
    """A pytree like this one, of other leaves."""
    if type(node) in _SURELY_LEAVES:
        return next(leaves)
    if isinstance(node, dict):
        # A copy keeps a subclass and its state, such as a default factory.
        twin = {} if type(node) is dict else copy.copy(node)
        for key, child in node.items():
            twin[key] = next(leaves) if type(child) in _SURELY_LEAVES else rebuild(child, leaves)
        return twin
    if isinstance(node, list | tuple):
        make = getattr(node, "_make", type(node))
        return make([rebuild(child, leaves) for child in node])
    return None if node is None else next(leaves)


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
        yield from nodes(children[index] if children else None, path + step)


def leaf_paths(structure: Structure, name: str) -> list[str]:
    return [path for path, kind in nodes(structure, name) if kind is None]
