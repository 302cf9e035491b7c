"""The backward pass. It keeps its state to itself, so threads may run it on one graph at once."""

import bisect
import collections
import math
from collections.abc import Callable, Sequence

import numpy as np

from pyc10d.tensor import fusion
from pyc10d.tensor.graph import Array, Leaf, Node, Vertex
from pyc10d.tensor.observers import PassObservers

# A function for the gradient is called only when all that the earlier seeds allow has run.
Seed = tuple[Vertex, Array | Callable[[], Array]]


def count_uses(roots: Sequence[Vertex]) -> collections.Counter[Vertex]:
    uses = collections.Counter(roots)
    unvisited = list(uses)
    while unvisited:
        vertex = unvisited.pop()
        for _, each in vertex.edges if isinstance(vertex, Node) else ():
            uses[each] += 1
            if uses[each] == 1:
                unvisited.append(each)
    return uses


def _undo_broadcasting(gradient: Array, vertex: Vertex, node: Node) -> Array:
    shape, extra = vertex.shape, gradient.ndim - len(vertex.shape)
    if gradient.shape == shape:
        return gradient
    if extra < 0 or any(
        n not in (1, m) for n, m in zip(shape, gradient.shape[extra:], strict=True)
    ):
        raise ValueError(
            f"{node!r} gave a gradient of shape {gradient.shape} for an input of {shape}"
        )
    axes = (*range(extra), *(extra + axis for axis, length in enumerate(shape) if length == 1))
    return np.asarray(gradient.sum(axes)).reshape(shape)


def _urgency(vertex: Vertex) -> float:
    return vertex.turn or math.inf


def leaf_gradients(
    seeds: Sequence[Seed],
    retain_graph: bool,
    fuses: bool = True,
    observers: PassObservers | None = None,
) -> dict[Leaf, Array]:
    """The results may share memory with each other, and may be read-only."""
    uses = count_uses([vertex for vertex, _ in seeds])
    awaited, totals = dict(uses), dict[Vertex, Array]()
    ready: list[Vertex] = []
    ready_leaves: list[Vertex] = []  # go first, so that an observer can send them off early
    found: dict[Leaf, Array] = {}
    if observers is not None:
        observers.begin(uses)

    def add(vertex: Vertex, gradient: Array) -> None:
        totals[vertex] = np.asarray(totals[vertex] + gradient) if vertex in totals else gradient
        awaited[vertex] -= 1
        if not awaited[vertex]:
            if vertex.turn:
                bisect.insort(ready, vertex, key=_urgency)
            else:
                (ready_leaves if isinstance(vertex, Leaf) else ready).append(vertex)

    pending_seeds = list(reversed(seeds))
    while ready_leaves or ready or pending_seeds:
        if not (ready_leaves or ready):
            vertex, seed = pending_seeds.pop()
            add(vertex, seed() if callable(seed) else seed)
            continue
        vertex = (ready_leaves or ready).pop()
        gradient = totals.pop(vertex)
        for hook in vertex.hooks:
            gradient = hook(gradient)
        if isinstance(vertex, Leaf):
            if observers is None or not observers.takes(vertex, gradient):
                found[vertex] = gradient
            continue
        assert isinstance(vertex, Node)
        chain = fusion.chain_from(vertex, uses) if fuses else [vertex]
        parts = (
            fusion.run(chain, gradient)
            if chain[1:]
            else vertex.gradients(gradient, vertex.checked_saved())
        )
        for (_, each), part in zip(chain[-1].edges, parts, strict=True):
            add(each, _undo_broadcasting(part, each, chain[-1]))
        for node in () if retain_graph else chain:
            node.release()
    return found
