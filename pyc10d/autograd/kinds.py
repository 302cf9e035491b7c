"""All that the protocol knows of tensors. There is one implementation for each kind of them."""

import functools
import importlib
from collections.abc import Sequence
from types import FunctionType
from typing import Any, ClassVar, Protocol

from pyc10d import _torch
from pyc10d.tensor import Tensor

# Names a send node: its context, its worker, and that worker's logical time when it was made.
# Last, if its worker has said so, come the times of all the sends that it reaches, which are then
# all the receiver's.
Origin = tuple[int, int, int, tuple[int, ...] | None]

OUTSIDE_A_PASS = (
    "this tensor came through RPC in an autograd context, so a local backward() cannot reach its "
    "sources. Call pyc10d.autograd.backward(context_id, [loss]), or detach() what was received."
)


class Exchange(Protocol):
    """How gradients enter and leave one worker's part of a backward pass."""

    arrived: dict[int, Any]  # what `take` need not wait for, and so may be popped instead

    def take(self, time: int) -> Any:
        """Waits for the gradient of the send node that was made at that time."""

    def give(self, origin: Origin, gradient: Any) -> None:
        """Passes on the gradient of a receive node, in any form that can be pickled."""

    def flush(self) -> None:
        """Says that nothing more will be given, before work that may take long."""


class LocalGraph(Protocol):
    """The part of one worker's graph that one backward pass reaches."""

    module: ClassVar[str]  # names the kind in messages, where a class would take longer

    @staticmethod
    def is_recording() -> bool: ...

    @staticmethod
    def send(tensor: Any, time: int) -> tuple[Any, Any]:
        """A node that holds on to where the gradient goes now, and what travels of the tensor."""

    @staticmethod
    def origins_near(tensor: Any, most_nodes: int) -> list[Origin] | None:
        """Of the receive nodes that it reaches, or None if its graph has more nodes than that."""

    @staticmethod
    def under_receive_node(detached: Any, origin: Origin) -> Any: ...

    def add_roots(self, roots: Sequence[Any]) -> list[Origin]:
        """Returns the origins of the receive nodes that were not reached before."""

    def add_sends(self, nodes: dict[int, Any]) -> list[Origin]:
        """Likewise, for send nodes by their time."""

    def run(self, exchange: Exchange, retain_graph: bool, gradients: dict[Any, Any]) -> None:
        """Runs each node once, and adds to the leaves' `gradients`.

        It takes the sends' gradients newest first, and each only when no other node can run.
        """


@functools.cache
def kind_named(module: str) -> type[LocalGraph]:
    kind: type[LocalGraph] = importlib.import_module(f"pyc10d.autograd.{module}").Graph
    return kind


# What `kind_of` has found so far.
kinds_by_type: dict[type, type[LocalGraph] | None] = {FunctionType: None}


def kind_of(value: object) -> type[LocalGraph] | None:
    if type(value) in kinds_by_type:
        return kinds_by_type[type(value)]
    if isinstance(value, Tensor):
        kind = kind_named("numpy_graph")
    elif _torch.is_tensor(value):
        kind = kind_named("torch_graph")
    else:
        return None
    # A program's own subclass must be free to go.
    if type(value).__module__.partition(".")[0] in ("torch", "pyc10d"):
        kinds_by_type[type(value)] = kind
    return kind
