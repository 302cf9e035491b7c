"""What an op declares, and the nodes that a forward pass leaves behind."""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from pyc10d._context_vars import uninterrupted

Array = np.ndarray[Any, np.dtype[Any]]
Hook = Callable[[Array], Array]

_is_recording = contextvars.ContextVar("is_recording", default=True)


def is_grad_enabled() -> bool:
    """Whether ops are recorded, in this thread or task."""
    return _is_recording.get()


@contextlib.contextmanager
def _recording(is_on: bool) -> Iterator[None]:
    was_on = _is_recording.get()
    try:
        uninterrupted(_is_recording.set, is_on)  # Ctrl-C may follow at once
        yield
    finally:
        uninterrupted(_is_recording.set, was_on)


def set_recording(is_on: bool) -> None:
    uninterrupted(_is_recording.set, is_on)


def no_grad() -> contextlib._GeneratorContextManager[None]:
    """A context or decorator in which nothing is recorded."""
    return _recording(False)


def enable_grad() -> contextlib._GeneratorContextManager[None]:
    """A context or decorator that undoes `no_grad`."""
    return _recording(True)


@dataclass(frozen=True)
class Op:
    """One row of the table.

    `forward(*arrays, **options)` gives the result. A rule `(g, s)` gives the gradient of one input
    from that of the result. `s` has the options, `shapes` and `index`, and what `saves` names: `x`
    and `y` for the first two inputs, `inputs` for all, and `out`. The last rule serves any further
    inputs, and None stands for one without a gradient.
    """

    name: str
    forward: Callable[..., Any]
    rules: Sequence[Callable[[Array, Any], Any] | None]
    saves: Sequence[str] = ()
    is_data_parallel: bool = False
    is_product: bool = False  # the rule for each of its two inputs reads only the other's elements
    doc: str = ""  # of the method that is generated from it
    node_type: type[Node] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        title = self.name.title().replace("_", "")
        members = {
            "op": self,
            "is_data_parallel": property(lambda _: self.is_data_parallel),
            "__slots__": (),
        }
        forward_type = type(title, (Node,), members)
        object.__setattr__(
            self, "node_type", type(f"{title}Backward", (forward_type,), {"__slots__": ()})
        )

    def rule_for(self, index: int) -> Callable[[Array, Any], Any] | None:
        return self.rules[min(index, len(self.rules) - 1)]


class Version:
    """Counts the writes to memory that several tensors share."""

    __slots__ = ("writes",)

    def __init__(self) -> None:
        self.writes = 0


class Vertex:
    """Where the gradient of one tensor is summed up."""

    __slots__ = ("dtype", "hooks", "shape")
    # Nodes with a turn run only when no other can, and the highest first. So collectives run in the
    # same order on all ranks, whatever else is in their graphs.
    turn = 0

    def __init__(self, array: Array) -> None:
        self.shape, self.dtype = array.shape, array.dtype
        self.hooks: tuple[Hook, ...] = ()


class Leaf(Vertex):
    """Holds `.grad`, so that the graph need not keep the tensor alive."""

    __slots__ = ("grad", "tensor")

    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor._array)
        self.tensor = weakref.ref(tensor)
        self.grad: Any = None


class Node(Vertex):
    """One use of an op. A tensor's `grad_fn` is of a subclass that is generated from the table."""

    __slots__ = ("edges", "options", "saved", "versions")
    op: ClassVar[Op]

    def __init__(
        self,
        result: Array,
        edges: list[tuple[int, Vertex]],
        saved: dict[str, Any],
        options: dict[str, Any],
        versions: list[Version],
    ) -> None:
        super().__init__(result)
        self.edges, self.options = edges, options
        self.saved: dict[str, Any] | None = saved
        self.versions = [(version, version.writes) for version in versions]

    @property
    def is_data_parallel(self) -> bool:
        """Whether element i of the result depends only on element i of the inputs."""
        return False

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"

    def checked_saved(self) -> dict[str, Any]:
        if (saved := self.saved) is None:
            raise RuntimeError(
                f"{self!r} has freed what it saved, in an earlier backward(). Pass "
                "retain_graph=True there, or compute the result again."
            )
        if any(version.writes != writes for version, writes in self.versions):
            raise RuntimeError(
                f"a tensor that {self!r} needs has been changed in place since the forward pass. "
                "Call backward() before the change, or change a clone()."
            )
        return saved

    def release(self) -> None:
        if self.saved:
            self.saved = None

    def gradients(self, gradient: Array, saved: Mapping[str, Any]) -> list[Array]:
        """One for each edge, in the shape to which its input was broadcast."""
        state, gradients = SimpleNamespace(**self.options, **saved), []
        for state.index, vertex in self.edges:
            rule = self.op.rule_for(state.index)
            assert rule is not None
            gradients.append(np.asarray(rule(gradient, state), vertex.dtype))
        return gradients
