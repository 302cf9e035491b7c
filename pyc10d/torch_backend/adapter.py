"""The calls of torch's Backend interface, on one of our groups.

Each has torch's name, takes the tuple of torch's arguments, and gives our Work, or None if it has
ended. A call that fails before it reaches the group is counted, as any other is.
"""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from pyc10d._native import counted
from pyc10d.errors import DistBackendError, PeerLostError
from pyc10d.group import dispatch
from pyc10d.group.process_group import ProcessGroup, communicator_of
from pyc10d.reduce_op import ReduceOp
from pyc10d.torch_backend import reductions
from pyc10d.torch_backend.arguments import METHODS
from pyc10d.torch_backend.work import EndedWork, hook_order, is_for_join, wrap

_ZERO = timedelta(0)
_AVG = ReduceOp.AVG
# Torch's op hashes to its number, which is by far the cheapest way to read that.
_OPS = {op.value: op for op in ReduceOp.__members__.values() if op is not ReduceOp.PREMUL_SUM}


@functools.cache
def served(name: str, is_for_python: bool = False) -> Callable[[ProcessGroup, Any], Any]:
    """The call of that name, as a function of a group and the arguments that gives torch's Work.

    `is_for_python` promises that C++ never gets the Work of a blocking call.
    """
    start = globals()[name]
    may_be_for_join = name == "allreduce"

    def transfer(group: ProcessGroup, given: Any) -> Any:
        return wrap(start(group, given), given[0], None)

    def collective(group: ProcessGroup, given: Any) -> Any:
        if hook_order.unfinished:
            hook_order.await_earlier()
        options = given[-1]
        # The Work enforces a timeout, and torch waits for that of a blocking call.
        if (timeout := options.timeout) > _ZERO:  # negative unless it was given
            return wrap(start(group, given, True), given[0], timeout)
        if options.asyncOp:
            work = wrap(start(group, given, True), given[0], None)
            if may_be_for_join and given[0][0].numel() == 1 and is_for_join():
                return work.as_native()
            return work
        start(group, given, False)
        if not is_for_python:
            return wrap(None, given[0], None)
        ended = EndedWork()
        ended.outputs = given[0]
        return ended

    return transfer if METHODS[name].last is int else collective


def tell_peers(group: ProcessGroup, error: BaseException) -> None:
    """Without this, a call that fails before it reaches our group would pair with the next."""
    if isinstance(error, MemoryError):
        communicator_of(group).abort(DistBackendError, "it ran out of memory in a call.")
    else:
        communicator_of(group).abort(PeerLostError, "it was interrupted by a signal.")


def _lone(tensors: Any) -> Any:
    if len(tensors) != 1:
        raise ValueError(f"expected a list of one, not of {len(tensors)}; make a call for each")
    return tensors[0]


def _op(options: Any) -> Any:
    return _OPS.get(hash(op := options.reduceOp), op)


def _each(start: Callable[..., Any], group: ProcessGroup, given: Any, is_async: bool) -> Any:
    """Calls end in order, and one that fails takes the later ones along. So the last tells."""
    outputs, inputs, options = given
    pairs = list(zip(outputs, inputs, strict=True))
    works = [start(group, (*pair, options), is_async) for pair in pairs]
    return works[-1] if works else None


# ---- Reductions ----


@counted("all_reduce")
def allreduce(group: ProcessGroup, given: Any, is_async: bool) -> Any:
    tensor, op = _lone(given[0]), _op(given[1])
    if tensor.is_sparse:
        return reductions.all_reduce_sparse(communicator_of(group), tensor, op, is_async)
    if op is _AVG:
        return reductions.average(communicator_of(group), "all_reduce", tensor, None, 0, is_async)
    return group.all_reduce(tensor, op, is_async)


@counted("all_reduce")
def allreduce_coalesced(group: ProcessGroup, given: Any, is_async: bool) -> Any:
    communicator, tensors, op = communicator_of(group), list(given[0]), _op(given[1])
    if op is _AVG:
        return reductions.average(communicator, "all_reduce_coalesced", tensors, None, 0, is_async)
    return dispatch.all_reduce_coalesced(communicator, tensors, op, is_async)


@counted("reduce")
def reduce(group: ProcessGroup, given: Any, is_async: bool) -> Any:
    tensor, root, op = _lone(given[0]), given[1].rootRank, _op(given[1])
    if op is _AVG:
        return reductions.average(communicator_of(group), "reduce", tensor, None, root, is_async)
    return group.reduce(tensor, root, op, is_async)


@counted("reduce_scatter")
def reduce_scatter(group: ProcessGroup, given: Any, is_async: bool) -> Any:
    output, blocks, op = _lone(given[0]), _lone(given[1]), _op(given[2])
    if op is _AVG:
        name = "reduce_scatter"
        return reductions.average(communicator_of(group), name, output, blocks, 0, is_async)
    return group.reduce_scatter(output, blocks, op, is_async)


@counted("reduce_scatter")
def reduce_scatter_single(group: ProcessGroup, given: Any, is_async: bool) -> Any:
    output, input, options = given
    if (op := _op(options)) is _AVG:
        name = "reduce_scatter_tensor"
        return reductions.average(communicator_of(group), name, output, input, 0, is_async)
    return group.reduce_scatter_tensor(output, input, op, is_async)


@counted("reduce_scatter")
def reduce_scatter_single_coalesced(group: ProcessGroup, given: Any, is_async: bool) -> Any:
    return _each(reduce_scatter_single, group, given, is_async)


# ---- Moving tensors ----


@counted("broadcast")
def broadcast(group: ProcessGroup, given: Any, is_async: bool) -> Any:
    return group.broadcast(_lone(given[0]), given[1].rootRank, is_async)


@counted("all_gather")
def allgather(group: ProcessGroup, given: Any, is_async: bool) -> Any:
    return group.all_gather(_lone(given[0]), _lone(given[1]), is_async)


@counted("all_gather")
def allgather_coalesced(group: ProcessGroup, given: Any, is_async: bool) -> Any:
    return dispatch.all_gather_coalesced(communicator_of(group), given[0], given[1], is_async)


def all_gather_single(group: ProcessGroup, given: Any, is_async: bool) -> Any:
    return group.all_gather_single(given[0], given[1], is_async)


@counted("all_gather")
def all_gather_single_coalesced(group: ProcessGroup, given: Any, is_async: bool) -> Any:
    return _each(all_gather_single, group, given, is_async)


@counted("gather")
def gather(group: ProcessGroup, given: Any, is_async: bool) -> Any:
    outputs, inputs, options = given
    blocks = _lone(outputs) if outputs else None
    return group.gather(_lone(inputs), blocks or None, options.rootRank, is_async)


@counted("gather")
def gather_single(group: ProcessGroup, given: Any, is_async: bool) -> Any:
    output, input, options = given
    if group.rank() != options.rootRank:
        return group.gather(input, None, options.rootRank, is_async)
    if not output.is_contiguous() or output.numel() != group.size() * input.numel():
        raise ValueError(
            f"gather_tensor must be contiguous, with {group.size()} times the {input.numel()} "
            f"elements of the input; it has the shape {tuple(output.shape)}"
        )
    blocks = list(output.detach().view(group.size(), *input.shape))
    return group.gather(input, blocks, options.rootRank, is_async)


@counted("scatter")
def scatter(group: ProcessGroup, given: Any, is_async: bool) -> Any:
    outputs, inputs, options = given
    blocks = _lone(inputs) if inputs else None
    return group.scatter(_lone(outputs), blocks or None, options.rootRank, is_async)


def alltoall(group: ProcessGroup, given: Any, is_async: bool) -> Any:
    return group.all_to_all(given[0], given[1], is_async)


def all_to_all_single(group: ProcessGroup, given: Any, is_async: bool) -> Any:
    output, input, output_sizes, input_sizes, _ = given
    return group.all_to_all_single(output, input, output_sizes, input_sizes, is_async)


def barrier(group: ProcessGroup, given: Any, is_async: bool) -> Any:
    """Unlike that of other calls, its timeout may also be longer than the group's."""
    timeout = given[0].timeout
    return group.barrier(is_async, timeout if timeout > _ZERO else None)


# ---- Point to point ----


def send(group: ProcessGroup, given: Any) -> Any:
    tensors, dst, tag = given
    return group.isend(_lone(tensors), dst, tag)


def recv(group: ProcessGroup, given: Any) -> Any:
    tensors, src, tag = given
    return group.irecv(_lone(tensors), src, tag)


def recv_anysource(group: ProcessGroup, given: Any) -> Any:
    tensors, tag = given
    return group.irecv(_lone(tensors), None, tag)
