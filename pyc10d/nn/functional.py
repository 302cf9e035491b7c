"""Collectives that gradients flow through, for pyc10d's tensors and for torch's.

They leave their inputs as they are. Each input gets the gradient of the sum of all ranks' losses.
That takes a collective in the backward pass, so every rank's loss must use the same calls' results.
"""

from collections.abc import Sequence
from typing import Any

from pyc10d._native import counted
from pyc10d.group import arguments
from pyc10d.group.addressing import member_of, peer
from pyc10d.group.process_group import ProcessGroup
from pyc10d.nn.recording import Arrays, Caller, record
from pyc10d.reduce_op import ReduceOp

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "broadcast",
    "gather",
    "reduce",
    "reduce_scatter",
    "scatter",
]


def _scale(gradients: Arrays, op: ReduceOp, group: ProcessGroup) -> None:
    """From the gradients of a sum to those of the op."""
    if op is ReduceOp.SUM:
        return
    if op is not ReduceOp.AVG and op.factor is None:
        raise RuntimeError(
            f"{op!r} has no gradient; SUM, AVG and PREMUL_SUM do. detach() the result, or reduce "
            "the results of all_gather."
        )
    for gradient in gradients:
        gradient *= 1 / group.size() if op.factor is None else op.factor


@counted("all_reduce")
def all_reduce(tensor: Any, op: ReduceOp = ReduceOp.SUM, group: ProcessGroup | None = None) -> Any:
    """Returns the reduction of all ranks' tensors."""
    own, op = member_of(group), ReduceOp(op)

    def forward(inputs: Arrays, outputs: Arrays) -> None:
        outputs[0][...] = inputs[0]
        own.all_reduce(outputs[0], op)

    def backward(call: Caller, given: Arrays, wanted: Arrays) -> None:
        wanted[0][...] = given[0]
        call("all_reduce", wanted[0])
        _scale(wanted, op, own)

    return record(own, forward, backward, [tensor])[0]


@counted("reduce")
def reduce(
    tensor: Any, dst: int, op: ReduceOp = ReduceOp.SUM, group: ProcessGroup | None = None
) -> Any:
    """Returns the reduction on rank `dst`. The others get a copy, whose gradient is ignored."""
    own, op = member_of(group), ReduceOp(op)
    root = peer(own, "dst", dst, None)

    def forward(inputs: Arrays, outputs: Arrays) -> None:
        outputs[0][...] = inputs[0]
        own.reduce(outputs[0], root, op)

    def backward(call: Caller, given: Arrays, wanted: Arrays) -> None:
        wanted[0][...] = given[0]
        call("broadcast", wanted[0], None, root)
        _scale(wanted, op, own)

    return record(own, forward, backward, [tensor])[0]


@counted("reduce_scatter")
def reduce_scatter(
    output: Any,
    input_list: Sequence[Any],
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
) -> Any:
    """Returns to rank r, in the memory of `output`, the reduction of all ranks' `input_list[r]`."""
    own, op = member_of(group), ReduceOp(op)

    def forward(inputs: Arrays, outputs: Arrays) -> None:
        own.reduce_scatter(outputs[0], inputs, op)

    def backward(call: Caller, given: Arrays, wanted: Arrays) -> None:
        call("all_gather", wanted, given[0])
        _scale(wanted, op, own)

    blocks = arguments.sequence("input_list", input_list, own.size())
    return record(own, forward, backward, blocks, into=[output])[0]


@counted("broadcast")
def broadcast(tensor: Any, src: int, group: ProcessGroup | None = None) -> Any:
    """Returns a copy of rank `src`'s tensor. The others' give its shape, and get zero gradients."""
    own = member_of(group)
    root = peer(own, "src", src, None)

    def forward(inputs: Arrays, outputs: Arrays) -> None:
        outputs[0][...] = inputs[0]
        own.broadcast(outputs[0], root)

    def backward(call: Caller, given: Arrays, wanted: Arrays) -> None:
        wanted[0][...] = given[0]
        call("reduce", wanted[0], None, root)
        if own.rank() != root:
            wanted[0][...] = 0

    return record(own, forward, backward, [tensor])[0]


@counted("all_gather")
def all_gather(tensor: Any, group: ProcessGroup | None = None) -> tuple[Any, ...]:
    """Returns all ranks' tensors, which have one shape."""
    own = member_of(group)
    return record(
        own,
        lambda inputs, outputs: own.all_gather(outputs, inputs[0]),
        lambda call, given, wanted: call("reduce_scatter", wanted[0], given),
        [tensor],
        count=own.size(),
    )


@counted("gather")
def gather(tensor: Any, dst: int = 0, group: ProcessGroup | None = None) -> tuple[Any, ...]:
    """Returns all ranks' tensors, which have one shape, on rank `dst`. The others get zeros."""
    own = member_of(group)
    root = peer(own, "dst", dst, None)
    is_root = own.rank() == root
    return record(
        own,
        lambda inputs, outputs: own.gather(inputs[0], outputs if is_root else None, root),
        lambda call, given, wanted: call("scatter", wanted[0], given if is_root else None, root),
        [tensor],
        count=own.size(),
    )


@counted("scatter")
def scatter(tensors: Sequence[Any], src: int = 0, group: ProcessGroup | None = None) -> Any:
    """Returns `tensors[r]` of rank `src` on rank r. The others' first tensor gives the shape."""
    own = member_of(group)
    root = peer(own, "src", src, None)
    is_root = own.rank() == root
    if not isinstance(tensors, list | tuple) or not tensors:
        raise TypeError("tensors must be a list on every rank, since the first gives the shape")
    return record(
        own,
        lambda inputs, outputs: own.scatter(outputs[0], inputs if is_root else None, root),
        lambda call, given, wanted: call("gather", wanted if is_root else None, given[0], root),
        tensors,
    )[0]


@counted("all_to_all")
def all_to_all(
    output_tensor_list: Sequence[Any],
    input_tensor_list: Sequence[Any],
    group: ProcessGroup | None = None,
) -> tuple[Any, ...]:
    """Returns to rank r, in the memory of the outputs, each rank's `input_tensor_list[r]`."""
    own = member_of(group)
    return record(
        own,
        lambda inputs, outputs: own.all_to_all(outputs, inputs),
        lambda call, given, wanted: call("all_to_all", wanted, given),
        arguments.sequence("input_tensor_list", input_tensor_list, own.size()),
        into=arguments.sequence("output_tensor_list", output_tensor_list, own.size()),
    )


@counted("all_to_all")
def all_to_all_single(
    output: Any,
    input: Any,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: ProcessGroup | None = None,
) -> Any:
    """`pyc10d.all_to_all_single`. Returns the result, in the memory of `output`."""
    own = member_of(group)
    # Copies, since the caller may fill its lists again before the backward pass.
    taken, sent = (
        None
        if sizes is None
        else [arguments.integer(n, "a size must be an integer") for n in sizes]
        for sizes in (output_split_sizes, input_split_sizes)
    )

    def forward(inputs: Arrays, outputs: Arrays) -> None:
        own.all_to_all_single(outputs[0], inputs[0], taken, sent)

    def backward(call: Caller, given: Arrays, wanted: Arrays) -> None:
        call("all_to_all_single", *wanted, *given, output_split_sizes=sent, input_split_sizes=taken)

    return record(own, forward, backward, [input], into=[output])[0]
