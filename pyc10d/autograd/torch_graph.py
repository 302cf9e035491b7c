"""Distributed autograd's view of torch's tensors.

A worker's part of a pass is one run of torch's engine, so every node and hook runs once. A send
node is a root of that run, and waits in its `backward` for its gradient. Among the nodes that are
ready, the engine picks the highest sequence number. So a send node's is its logical time, and all
other nodes get higher ones: then it waits only when nothing else can run.

A leaf that was sent needs no node, unless it has hooks: nothing depends on its gradient, which is
taken after the run.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.autograd import Function

from pyc10d import _pickling
from pyc10d.autograd.claims import run_claimed
from pyc10d.autograd.kinds import OUTSIDE_A_PASS, Exchange, Origin

_ABOVE_ALL_SENDS = 1 << 56
# Copying less than this costs less than the node that would save the copy.
_SMALLEST_HANDED_OVER_BYTES = 64 << 10
_ENGINE: Any = torch.autograd.Variable._execution_engine
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

with torch.inference_mode(False):
    # The input of every receive node, since a node without one would be neither recorded nor run.
    _ANCHOR = torch.zeros((), requires_grad=True)
    _NOTHING = torch.zeros(())


class _Thread(threading.local):
    """On CPUs, the engine runs its nodes in the thread that called it."""

    exchange: Exchange | None = None
    is_accumulating = False


_thread = _Thread()


def _current_exchange() -> Exchange:
    if _thread.exchange is None:
        raise RuntimeError(OUTSIDE_A_PASS)
    return _thread.exchange


def _packed(tensor: Any) -> Any:
    """A small one goes as plain data, which pickles several times faster."""
    return (type(tensor) in _PLAIN_TYPES and _pickling.small_tensor(tensor)) or tensor


def _take(exchange: Exchange, time: int) -> Any:
    gradient = exchange.take(time)
    return _pickling.rebuild_small_tensor(*gradient) if type(gradient) is tuple else gradient


class Send(Function):
    @staticmethod
    def forward(node: Any, tensor: torch.Tensor, time: int) -> torch.Tensor:
        node.time = time
        return _NOTHING.detach()

    @staticmethod
    def backward(node: Any, *_: Any) -> Any:
        return _take(_current_exchange(), node.time), None


class Receive(Function):
    @staticmethod
    def forward(node: Any, anchor: torch.Tensor, received: tuple[Any, Origin]) -> Any:
        """The tensor comes in a tuple: returning an input would forbid changing it in place."""
        detached, node.origin = received
        node.set_materialize_grads(False)
        if type(detached) is tuple:
            return _pickling.rebuild_small_tensor(*detached)
        return detached.detach()

    @staticmethod
    def backward(node: Any, *gradients: Any) -> Any:
        _current_exchange().give(node.origin, _packed(gradients[0]))
        return None, None


class Accumulate(Function):
    """Hands gradients to their leaves. It keeps none, so that torch need not copy them."""

    @staticmethod
    def forward(node: Any, totals: list[torch.Tensor], *leaves: torch.Tensor) -> torch.Tensor:
        node.totals = totals
        return _NOTHING.detach()

    @staticmethod
    def backward(node: Any, *_: Any) -> Any:
        totals = (None, *node.totals)
        node.totals.clear()
        return totals


# Function.apply only adds what functorch needs.
_APPLY = {each: super(Function, each).apply for each in (Send, Receive, Accumulate)}  # type: ignore[misc]


def _recorded(function: Any, *inputs: Any) -> Any:
    """Whatever this thread's modes are."""
    apply = _APPLY[function]
    if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        return apply(*inputs)
    with torch.inference_mode(False), torch.enable_grad():
        return apply(*inputs)


_RECEIVE_NODE, _LEAF_NODE = Receive._backward_cls, torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def _send_node(tensor: torch.Tensor, time: int) -> Any:
    end = _recorded(Send, tensor, time)
    end.grad_fn._set_sequence_nr(time)
    return end


class _OncePerPass:
    """A leaf's hook has seen the total already when that is accumulated."""

    def __init__(self, hook: Callable[[Any], Any]) -> None:
        self._hook = hook

    def __call__(self, gradient: Any) -> Any:
        return None if _thread.is_accumulating else self._hook(gradient)


def _add_to_context(leaves: list[Any], totals: list[Any], gradients: dict[Any, Any]) -> None:
    """Goes through `.grad`, since that is where DistributedDataParallel's hooks look."""
    kept = [leaf.grad for leaf in leaves]
    was_accumulating = _thread.is_accumulating
    try:
        _thread.is_accumulating = True
        for leaf in leaves:
            leaf.grad = gradients.get(leaf)
            if hooks := leaf._backward_hooks:
                for key, hook in list(hooks.items()):
                    if type(hook) is not _OncePerPass:
                        hooks[key] = _OncePerPass(hook)
        if sum([total.numel() * total.itemsize for total in totals]) < _SMALLEST_HANDED_OVER_BYTES:
            _run_engine(tuple(leaves), tuple(totals), False, ())
        else:
            _run_engine((_recorded(Accumulate, totals, *leaves),), (_NOTHING,), False, ())
        for leaf in leaves:
            if (gradient := leaf.grad) is not None:
                gradients[leaf] = gradient
    finally:
        _thread.is_accumulating = was_accumulating
        for leaf, own in zip(leaves, kept, strict=True):
            leaf.grad = own


def _run_engine(
    roots: tuple[Any, ...], seeds: tuple[Any, ...], retain_graph: bool, wanted: tuple[Any, ...]
) -> Any:
    """torch.autograd.grad, or without `wanted` backward, less the checks that double their cost."""
    return _ENGINE.run_backward(roots, seeds, retain_graph, False, wanted, True, not wanted)


class _SentLeaf:
    __slots__ = ("tensor",)

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor


class Graph:
    module = "torch_graph"

    def __init__(self) -> None:
        self._roots: list[Any] = []
        self._seeds: list[Any] = []
        self._leaves: list[Any] = []
        self._reached: set[Any] = set()
        self._sent_leaves: dict[int, Any] = {}  # by the time of the send

    is_recording = staticmethod(torch.is_grad_enabled)

    @staticmethod
    def send_node(tensor: torch.Tensor, time: int) -> Any:
        if tensor.is_leaf and type(tensor) in _PLAIN_TYPES:
            return _SentLeaf(tensor)
        return _send_node(tensor, time)

    @staticmethod
    def origins_near(tensor: torch.Tensor, most_nodes: int) -> list[Origin] | None:
        origins, nodes = [], list[Any]([tensor.grad_fn])
        for node in nodes:
            if type(node) is _RECEIVE_NODE:
                origins.append(vars(node)["origin"])
            elif node is not None:
                nodes += [each for each, _ in node.next_functions if each is not None]
                if len(nodes) > most_nodes:
                    return None
        return origins

    @staticmethod
    def detached(tensor: torch.Tensor) -> Any:
        packed = _packed(tensor)
        return tensor.detach() if packed is tensor else packed

    @staticmethod
    def under_receive_node(detached: Any, origin: Origin) -> Any:
        return _recorded(Receive, _ANCHOR, (detached, origin))

    def _explore(self, starts: Iterable[Any]) -> list[Origin]:
        origins, unvisited, reached = [], list(starts), self._reached
        while unvisited:
            if (node := unvisited.pop()) is None or node in reached:
                continue
            reached.add(node)
            if type(node) is _LEAF_NODE:
                if node.variable.requires_grad:
                    self._leaves.append(node.variable)
                continue
            if (number := node._sequence_nr()) < _ABOVE_ALL_SENDS:
                node._set_sequence_nr(number + _ABOVE_ALL_SENDS)
            if type(node) is _RECEIVE_NODE:
                origins.append(vars(node)["origin"])
            else:
                unvisited += [each for each, _ in node.next_functions]
        return origins

    def add_roots(self, roots: Sequence[torch.Tensor]) -> list[Origin]:
        self._roots += roots
        self._seeds += map(torch.ones_like, roots)
        return self._explore([root.grad_fn for root in roots])

    def add_sends(self, nodes: dict[int, Any]) -> list[Origin]:
        starts = []
        for time, end in nodes.items():
            if type(end) is _SentLeaf:
                leaf = end.tensor
                if not (leaf._backward_hooks and leaf.requires_grad and leaf.is_leaf):
                    self._sent_leaves[time] = leaf
                    continue
                end = _send_node(leaf, time)
            self._roots.append(end)
            self._seeds.append(_NOTHING)
            starts.append(end.grad_fn.next_functions[0][0])
        return self._explore(starts) if starts else []

    def _run_nodes(self, exchange: Exchange, retain_graph: bool) -> Any:
        """Returns the gradient of each of the leaves, and then the anchor's."""
        outer, _thread.exchange = _thread.exchange, exchange
        try:
            wanted = (*self._leaves, _ANCHOR)
            return _run_engine(tuple(self._roots), tuple(self._seeds), retain_graph, wanted)
        except BaseException:
            # The engine keeps a failed run's nodes in this thread's queue until its next run.
            _run_engine((_recorded(Accumulate, [None], _ANCHOR),), (_NOTHING,), False, (_ANCHOR,))
            raise
        finally:
            _thread.exchange = outer

    def _totals(self, exchange: Exchange, retain_graph: bool) -> tuple[list[Any], list[Any]]:
        """Leaves, some perhaps twice, and gradients of them to which nothing else here refers."""
        leaves, totals = [], []
        if self._roots:
            for leaf, total in zip(
                self._leaves, self._run_nodes(exchange, retain_graph), strict=False
            ):
                if total is not None:
                    leaves.append(leaf)
                    totals.append(total)
        for time in sorted(self._sent_leaves, reverse=True):
            leaf, total = self._sent_leaves[time], _take(exchange, time)
            if total is not None and leaf.requires_grad and leaf.is_leaf:
                leaves.append(leaf)
                totals.append(total)
        return leaves, totals

    def run(self, exchange: Exchange, retain_graph: bool, gradients: dict[Any, Any]) -> None:
        leaves, totals = self._totals(exchange, retain_graph)
        if leaves:
            exchange.flush()
            run_claimed(leaves, lambda: _add_to_context(leaves, totals, gradients))
