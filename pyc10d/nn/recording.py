"""Puts a collective into the graph of pyc10d's tensors, or hands it to `torch_recording`."""

import functools
import importlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pyc10d import _torch
from pyc10d.group.process_group import ProcessGroup, communicator_of
from pyc10d.tensor import Tensor
from pyc10d.tensor.graph import Array, Node, Vertex, is_grad_enabled

Arrays = list[Any]
# `Communicator.call`.
Caller = Callable[..., Any]
# From its first arrays, fills its second. Those are zeros, unless the user has given them.
Transform = Callable[[Arrays, Arrays], object]

_turns = itertools.count(1)
_numbers: weakref.WeakKeyDictionary[ProcessGroup, Iterator[int]] = weakref.WeakKeyDictionary()


class CollectiveBackward(Node):
    """A node has one gradient. This one's is a tuple of its results', which `+` joins."""

    __slots__ = ("backward", "inputs", "outputs", "turn")

    def __init__(self, backward: Transform, inputs: list[Tensor], outputs: Arrays) -> None:
        edges = [(i, each._vertex) for i, each in enumerate(inputs) if each._vertex is not None]
        super().__init__(np.empty(1, object), edges, {}, {}, [])
        self.backward, self.turn = backward, next(_turns)
        self.inputs = [(each.shape, each.dtype) for each in inputs]
        self.outputs = [(each.shape, each.dtype) for each in outputs]

    def gradients(self, gradient: Array, saved: Mapping[str, Any]) -> list[Array]:
        known = dict(gradient[0])
        given = [known[i] if i in known else np.zeros(*like) for i, like in enumerate(self.outputs)]
        wanted = [np.zeros(*like) for like in self.inputs]
        self.backward(given, wanted)
        return [wanted[index] for index, _ in self.edges]


class ResultBackward(Node):
    __slots__ = ("index",)

    def __init__(self, result: Array, collective: Vertex, index: int) -> None:
        super().__init__(result, [(0, collective)], {}, {}, [])
        self.index = index

    def gradients(self, gradient: Array, saved: Mapping[str, Any]) -> list[Array]:
        box = np.empty(1, object)
        box[0] = ((self.index, gradient),)
        return [box]


def _record(
    forward: Transform, backward: Transform, inputs: Arrays, into: Arrays, count: int
) -> tuple[Tensor, ...]:
    like = inputs[0]
    results = [
        Tensor(each) for each in into or [np.zeros(like.shape, like.dtype) for _ in range(count)]
    ]
    forward([each._array for each in inputs], [each._pyc10d_array(True) for each in results])
    if is_grad_enabled() and any(each.requires_grad for each in inputs):
        node = CollectiveBackward(backward, inputs, results)
        for index, result in enumerate(results):
            result._vertex = ResultBackward(result._array, node, index)
    return tuple(results)


def record(
    group: ProcessGroup,
    forward: Transform,
    backward: Callable[[Caller, Arrays, Arrays], object],
    inputs: Sequence[Any],
    into: Sequence[Any] = (),
    count: int = 1,
) -> tuple[Any, ...]:
    """The results take the memory of `into`, or else are `count` new ones like the first input."""
    tensors = [*inputs, *into]
    if all(isinstance(each, Tensor) for each in tensors):
        record_kind = _record
    elif all(map(_torch.is_tensor, tensors)):
        record_kind = importlib.import_module("pyc10d.nn.torch_recording").record
    else:
        found = sorted({f"{type(each).__module__}.{type(each).__name__}" for each in tensors})
        raise TypeError(
            f"expected pyc10d's tensors or torch's, all of one kind, not {' and '.join(found)}. "
            "Wrap an array in pyc10d.tensor.Tensor."
        )

    def numbered(given: Arrays, wanted: Arrays) -> None:
        """Ranks whose losses use different calls would otherwise swap their gradients unseen."""
        label = b"grad%04x" % (number % 0x10000)
        backward(functools.partial(communicator_of(group).call, label=label), given, wanted)

    results: tuple[Any, ...] = record_kind(forward, numbered, list(inputs), list(into), count)
    number = next(_numbers.setdefault(group, itertools.count(1)))
    return results
