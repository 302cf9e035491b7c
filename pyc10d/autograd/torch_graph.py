"""Distributed autograd's view of torch's tensors.

A worker's part of a pass is one run of torch's engine, so every node and hook runs once. A send
node is a root of that run, and waits in its `backward` for its gradient. Among the nodes that are
ready, the engine picks the highest sequence number. So a send node's is its logical time, and all
other nodes get higher ones: then it waits only when nothing else can run.

A leaf that was sent needs no node, unless it has hooks: nothing depends on its gradient, which is
taken after the run. A small tensor gets its node only if the run would have to wait for it. Until
then a copy keeps its place in the graph, which costs a third as much as a node in Python. And
in a run that never waits, the receive nodes do not run: the engine just returns their gradients.
"""

import collections
import functools
import itertools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.autograd import Function
from torch.autograd.graph import GradientEdge

from pyc10d._pickling import rebuild_small_tensor, small_tensor
from pyc10d.autograd.claims import run_claimed
from pyc10d.autograd.kinds import OUTSIDE_A_PASS, Exchange, Origin

_ABOVE_ALL_SENDS = 1 << 56
_ENGINE: Any = torch.autograd.Variable._execution_engine
_ZEROS = itertools.repeat(0)
_node_of = operator.attrgetter("grad_fn")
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


def _outside_a_pass() -> NoReturn:
    raise RuntimeError(OUTSIDE_A_PASS)


def _unpacked(gradient: Any) -> Any:
    """A small one travels as plain data, which pickles several times faster."""
    return rebuild_small_tensor(*gradient) if type(gradient) is tuple else gradient


def _give(exchange: Exchange, receive_node: Any, gradient: Any) -> None:
    small = type(gradient) in _PLAIN_TYPES and small_tensor(gradient)
    exchange.give(receive_node.origin, small or gradient)


class Send(Function):
    @staticmethod
    def forward(node: Any, tensor: torch.Tensor, time: int) -> torch.Tensor:
        node.time = time
        return _NOTHING.detach()

    @staticmethod
    def backward(node: Any, *_: Any) -> Any:
        return _unpacked((_thread.exchange or _outside_a_pass()).take(node.time)), None


class Receive(Function):
    @staticmethod
    def forward(node: Any, anchor: torch.Tensor, received: tuple[Any, Origin]) -> Any:
        """The tensor comes in a tuple: returning an input would forbid changing it in place."""
        detached, node.origin = received
        node.materialize_grads = False
        return rebuild_small_tensor(*detached) if type(detached) is tuple else detached.detach()

    @staticmethod
    def backward(node: Any, *gradients: Any) -> Any:
        _give(_thread.exchange or _outside_a_pass(), node, gradients[0])
        return None, None


class Accumulate(Function):
    """Hands gradients to their leaves. It keeps none, so that torch need not copy them.

    The exception is one that several leaves share: as in torch's RPC, each then gets a copy.
    """

    @staticmethod
    def forward(node: Any, totals: list[torch.Tensor], *leaves: torch.Tensor) -> torch.Tensor:
        node.totals = totals
        if len(set(map(id, totals))) < len(totals):
            uses = collections.Counter(map(id, totals))
            node.shared = [total for total in totals if uses[id(total)] > 1]
        return _NOTHING.detach()

    @staticmethod
    def backward(node: Any, *_: Any) -> Any:
        totals = (None, *node.totals)
        node.totals.clear()
        return totals


def _applier(function: Any) -> Any:
    """Function.apply only adds what functorch needs, and a node's `apply` only finds `backward`."""
    function._backward_cls.apply = function.backward
    return super(Function, function).apply


_SEND, _RECEIVE, _ACCUMULATE = map(_applier, (Send, Receive, Accumulate))


def _recorded(apply: Any, *inputs: Any) -> Any:
    """Whatever this thread's modes are."""
    if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        return apply(*inputs)
    with torch.inference_mode(False), torch.enable_grad():
        return apply(*inputs)


_RECEIVE_NODE: Any = Receive._backward_cls
_LEAF_NODE: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def _register_on(node: Any, method: str, hook: Any) -> Any:
    node.has_hooks = True
    return getattr(super(_RECEIVE_NODE, node), method)(hook)


# A receive node with hooks of its own must run, and torch does not say whether it has any.
_RECEIVE_NODE.has_hooks = False
for _method in ("register_hook", "register_prehook"):
    setattr(_RECEIVE_NODE, _method, functools.partialmethod(_register_on, _method))


def _send_node(tensor: torch.Tensor, time: int) -> Any:
    end = _recorded(_SEND, tensor, time)
    end.grad_fn._set_sequence_nr(time)
    return end


class _OncePerPass:
    """A leaf's hook has seen the total already when that is accumulated."""

    def __init__(self, hook: Callable[[Any], Any]) -> None:
        self._hook = hook

    def __call__(self, gradient: Any) -> Any:
        return None if _thread.is_accumulating else self._hook(gradient)


def _is_unobserved(leaf: Any, total: torch.Tensor) -> bool:
    """Whether accumulating this total would do no more than keep it.

    Hooks such as DistributedDataParallel's are on the leaf's node, which would hold a reference.
    """
    return bool(
        leaf._use_count() == 1
        and not leaf._post_accumulate_grad_hooks
        and leaf.layout is total.layout
        and leaf.is_contiguous()
        and leaf.is_cpu
        and total.dtype is leaf.dtype
        and total.shape == leaf.shape
    )


def _add_to_context(
    leaves: list[Any], totals: list[Any], are_fresh: bool, gradients: dict[Any, Any]
) -> None:
    """Goes through `.grad`, since that is where DistributedDataParallel's hooks look.

    Fresh totals are contiguous, and share their memory with nothing.
    """
    while are_fresh and leaves and _is_unobserved(leaves[-1], totals[-1]):
        if gradients.setdefault(leaves[-1], totals[-1]) is not totals[-1]:
            break
        del leaves[-1], totals[-1]
    if not leaves:
        return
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
        _run_engine((_recorded(_ACCUMULATE, totals, *leaves),), (_NOTHING,), False, ())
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


# What a send node is: a leaf itself, a copy of a small tensor, or the result of a Send.
_LEAF, _COPY, _END = range(3)


class Graph:
    module = "torch_graph"

    def __init__(self) -> None:
        self._roots: list[Any] = []
        self._seeds: list[Any] = []
        self._leaves: list[Any] = []
        self._reached: set[Any] = set()
        self._sent_leaves: dict[int, Any] = {}  # by the time of the send
        self._copies: dict[int, Any] = {}  # likewise
        self._receives: list[Any] = []
        self._runs_receives = False

    is_recording = staticmethod(torch.is_grad_enabled)

    @staticmethod
    def send(tensor: torch.Tensor, time: int) -> tuple[Any, Any]:
        is_plain = type(tensor) in _PLAIN_TYPES
        small = is_plain and small_tensor(tensor)
        if is_plain and tensor.is_leaf:
            node = _LEAF, tensor
        elif small:
            node = _COPY, _recorded(tensor.clone)
        else:
            node = _END, _send_node(tensor, time)
        return node, small or tensor.detach()

    @staticmethod
    def origins_near(tensor: torch.Tensor, most_nodes: int) -> list[Origin] | None:
        origins, nodes = [], list[Any]([tensor.grad_fn])
        for node in nodes:
            if type(node) is _RECEIVE_NODE:
                origins.append(node.origin)
            elif node is not None:
                for each, _ in node.next_functions:
                    if each is not None:
                        nodes.append(each)
                if len(nodes) > most_nodes:
                    return None
        return origins

    @staticmethod
    def under_receive_node(detached: Any, origin: Origin) -> Any:
        return _recorded(_RECEIVE, _ANCHOR, (detached, origin))

    def _explore(self, nodes: list[Any]) -> list[Origin]:
        origins, reached = [], self._reached
        for node in nodes:  # which grows
            if node is None or node in reached:
                continue
            reached.add(node)
            if type(node) is _LEAF_NODE:
                if (leaf := node.variable).requires_grad:
                    self._leaves.append(leaf)
                continue
            if (number := node._sequence_nr()) < _ABOVE_ALL_SENDS:
                node._set_sequence_nr(number + _ABOVE_ALL_SENDS)
            if type(node) is _RECEIVE_NODE:
                origins.append(node.origin)
                self._receives.append(node)
                self._runs_receives |= node.has_hooks
            else:
                for each, _ in node.next_functions:
                    nodes.append(each)
        return origins

    def add_roots(self, roots: Sequence[torch.Tensor]) -> list[Origin]:
        self._roots += roots
        self._seeds += map(torch.ones_like, roots)
        return self._explore(list(map(_node_of, roots)))

    def _add_waiting(self, end: torch.Tensor) -> None:
        """What it waits for may depend on what a receive node passes on."""
        self._roots.append(end)
        self._seeds.append(_NOTHING)
        self._runs_receives = True

    def add_sends(self, nodes: dict[int, Any]) -> list[Origin]:
        starts = []
        for time, (form, tensor) in nodes.items():
            if form == _COPY:
                self._copies[time] = tensor
                starts.append(tensor.grad_fn)
            elif form == _END or (
                tensor._backward_hooks and tensor.requires_grad and tensor.is_leaf
            ):
                self._add_waiting(end := tensor if form == _END else _send_node(tensor, time))
                starts.append(end.grad_fn.next_functions[0][0])
            else:
                self._sent_leaves[time] = tensor
        return self._explore(starts) if starts else []

    def _run_nodes(self, exchange: Exchange, retain_graph: bool) -> Any:
        """Returns the gradient of each of the leaves."""
        for time, copy in self._copies.items():
            if exchange.arrived.get(time) is None:  # nor can None be the gradient of a root
                self._add_waiting(_send_node(copy, time))
            else:
                self._roots.append(copy)
                self._seeds.append(_unpacked(exchange.arrived.pop(time)))
        captured = [] if self._runs_receives else self._receives
        wanted = *self._leaves, *(map(GradientEdge, captured, _ZEROS) if captured else [_ANCHOR])
        outer, _thread.exchange = _thread.exchange, exchange
        try:
            found = _run_engine(tuple(self._roots), tuple(self._seeds), retain_graph, wanted)
        except BaseException:
            # The engine keeps a failed run's nodes in this thread's queue until its next run.
            _run_engine((_recorded(_ACCUMULATE, [None], _ANCHOR),), (_NOTHING,), False, (_ANCHOR,))
            raise
        finally:
            _thread.exchange = outer
        for index, node in enumerate(captured, len(self._leaves)):
            _give(exchange, node, found[index])
        return found[: len(self._leaves)]

    def _totals(self, exchange: Exchange, retain_graph: bool) -> tuple[list[Any], list[Any], bool]:
        """Leaves, some perhaps twice, and gradients of them to which nothing else here refers.

        Last comes whether those are all fresh.
        """
        leaves, totals = [], []
        if self._roots or self._copies:
            for index, total in enumerate(self._run_nodes(exchange, retain_graph)):
                if total is not None:
                    leaves.append(self._leaves[index])
                    totals.append(total)
        are_fresh = not leaves
        for time in sorted(self._sent_leaves, reverse=True):
            leaf, total = self._sent_leaves[time], exchange.take(time)
            if total is not None and leaf.requires_grad and leaf.is_leaf:
                are_fresh &= type(total) is tuple
                leaves.append(leaf)
                totals.append(_unpacked(total))
        return leaves, totals, are_fresh

    def run(self, exchange: Exchange, retain_graph: bool, gradients: dict[Any, Any]) -> None:
        leaves, totals, are_fresh = self._totals(exchange, retain_graph)
        if leaves:
            exchange.flush()
            run_claimed(leaves, _add_to_context, leaves, totals, are_fresh, gradients)
