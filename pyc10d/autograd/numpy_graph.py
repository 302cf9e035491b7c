"""Distributed autograd's view of pyc10d.tensor."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar, copy_context
from typing import Any

import numpy as np

from pyc10d._context_vars import uninterrupted
from pyc10d.autograd.claims import run_claimed
from pyc10d.autograd.kinds import OUTSIDE_A_PASS, Exchange, Origin
from pyc10d.tensor import Tensor, engine
from pyc10d.tensor.graph import Array, Node, Vertex, is_grad_enabled, no_grad

_exchange: ContextVar[Exchange | None] = ContextVar("exchange", default=None)


class Receive(Node):
    __slots__ = ("origin",)

    def __init__(self, array: Array, origin: Origin) -> None:
        super().__init__(array, [], {}, {}, [])
        self.origin = origin

    def gradients(self, gradient: Array, saved: Mapping[str, Any]) -> list[Array]:
        if (exchange := _exchange.get()) is None:
            raise RuntimeError(OUTSIDE_A_PASS)
        exchange.give(self.origin, gradient)
        return []


class Graph:
    module = "numpy_graph"

    def __init__(self) -> None:
        self._roots: list[Vertex] = []
        self._sends: dict[int, Vertex] = {}
        self._reached: set[Vertex] = set()

    is_recording = staticmethod(is_grad_enabled)

    @staticmethod
    def send(tensor: Tensor, time: int) -> tuple[Vertex, Tensor]:
        return tensor._recorded(), tensor.detach()

    @staticmethod
    def origins_near(tensor: Tensor, most_nodes: int) -> list[Origin] | None:
        origins, vertices = [], [tensor._recorded()]
        for vertex in vertices:
            if isinstance(vertex, Receive):
                origins.append(vertex.origin)
            elif isinstance(vertex, Node):
                vertices += [each for _, each in vertex.edges]
                if len(vertices) > most_nodes:
                    return None
        return origins

    @staticmethod
    def under_receive_node(detached: Tensor, origin: Origin) -> Tensor:
        detached._vertex = Receive(detached._array, origin)
        return detached

    def _explore(self, starts: Iterable[Vertex]) -> list[Origin]:
        origins, unvisited = [], list(starts)
        while unvisited:
            if (vertex := unvisited.pop()) in self._reached:
                continue
            self._reached.add(vertex)
            if isinstance(vertex, Receive):
                origins.append(vertex.origin)
            elif isinstance(vertex, Node):
                unvisited += [each for _, each in vertex.edges]
        return origins

    def add_roots(self, roots: Sequence[Tensor]) -> list[Origin]:
        self._roots = [root._recorded() for root in roots]
        return self._explore(self._roots)

    def add_sends(self, nodes: dict[int, Vertex]) -> list[Origin]:
        self._sends |= nodes
        return self._explore(nodes.values())

    def run(self, exchange: Exchange, retain_graph: bool, gradients: dict[Any, Any]) -> None:
        seeds: list[engine.Seed] = [(root, np.ones(root.shape, root.dtype)) for root in self._roots]
        for time in sorted(self._sends, reverse=True):
            seeds.append((self._sends[time], functools.partial(exchange.take, time)))

        def run_engine() -> Any:
            uninterrupted(_exchange.set, exchange)
            with no_grad():
                return engine.leaf_gradients(seeds, retain_graph)

        # In a copy, so that Ctrl-C cannot leave either setting behind.
        found = uninterrupted(copy_context).run(run_engine)
        if found:
            exchange.flush()
        parts = [
            (tensor, part) for leaf, part in found.items() if (tensor := leaf.tensor()) is not None
        ]

        def add() -> None:
            for tensor, part in parts:
                earlier = gradients.get(tensor)
                gradients[tensor] = Tensor(
                    part.copy() if earlier is None else earlier._array + part
                )

        run_claimed((tensor for tensor, _ in parts), add)
