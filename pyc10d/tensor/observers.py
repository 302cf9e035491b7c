"""Lets a layer above take over the gradients of some leaves, each as soon as it is complete."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any, Protocol

from pyc10d.tensor.graph import Array, Leaf, Vertex


class Observer(Protocol):
    """Set as the `_observer` of leaf tensors. It sees the passes of `Tensor.backward`."""

    def begin(self, reached: Collection[Any]) -> bool:
        """A pass will reach these of its tensors. Says whether it takes their gradients."""

    def take(self, tensor: Any, gradient: Array, /) -> None:
        """The gradient is read-only, and is not added to `.grad`."""

    def end(self) -> None:
        """The pass is over."""

    def abandon(self) -> None:
        """Comes in place of `end` if the pass has raised. It must not raise itself."""

    def run_out_of_memory(self) -> None:
        """A pass that reaches its tensors has run out of memory, perhaps before `begin`."""


def by_observer(vertices: Iterable[Vertex]) -> dict[Observer, dict[Leaf, Any]]:
    """The observed leaves among them, with their tensors."""
    reached: dict[Observer, dict[Leaf, Any]] = {}
    for vertex in vertices:
        if not isinstance(vertex, Leaf) or (tensor := vertex.tensor()) is None:
            continue
        if tensor._observer is not None and tensor._vertex is vertex:
            reached.setdefault(tensor._observer, {})[vertex] = tensor
    return reached


class PassObservers:
    """The observers of one pass."""

    def __init__(self) -> None:
        self._takers: dict[Leaf, tuple[Observer, Any]] = {}
        self._unfinished: list[Observer] = []

    def begin(self, vertices: Iterable[Vertex]) -> None:
        for observer, tensors in by_observer(vertices).items():
            if observer.begin(tensors.values()):
                self._unfinished.append(observer)
                self._takers |= {leaf: (observer, tensor) for leaf, tensor in tensors.items()}

    def takes(self, leaf: Leaf, gradient: Array) -> bool:
        if leaf not in self._takers:
            return False
        observer, tensor = self._takers[leaf]
        observer.take(tensor, gradient)
        return True

    def end(self) -> None:
        while self._unfinished:
            self._unfinished.pop(0).end()

    def abandon_rest(self) -> None:
        while self._unfinished:
            self._unfinished.pop().abandon()
