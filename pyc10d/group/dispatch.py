"""From the parameters of a function of the call table to its communicator.

The function's entry has found something that it leaves to Python: another library's op or integer,
a custom op, an unusual array, or a mistake.
"""

from collections.abc import Mapping
from typing import Any

from pyc10d._native import CALLS
from pyc10d._timeouts import to_seconds
from pyc10d.group import arguments, custom_ops
from pyc10d.group.communicator import Communicator
from pyc10d.reduce_op import ReduceOp


def _splits(name: str, splits: Any) -> list[int] | None:
    if splits is None:
        return None
    sizes = arguments.sequence(name, splits.tolist() if hasattr(splits, "tolist") else splits)
    expectation = "a split size must be an integer"
    return [max(min(arguments.integer(size, expectation), 2**62), -(2**62)) for size in sizes]


def call(communicator: Communicator, name: str, given: Mapping[str, Any]) -> Any:
    """`given` has the parameters by their names, with any peer as a rank of the group."""
    spec, op = CALLS[name], ReduceOp(given.get("op", ReduceOp.SUM))
    output, source = given.get(spec.output), given.get(spec.input)
    peer, async_op = given.get(spec.peer, 0), bool(given.get("async_op"))
    if spec.peer and not (peer is None and spec.is_receive):
        peer = arguments.rank(spec.peer, peer, communicator.size)
    algorithm, timeout = given.get("algorithm", "auto"), given.get("timeout")
    if op.function is not None:
        communicator.check(name, output, source, peer, op, algorithm)
        return custom_ops.reduce(communicator, name, output, source, peer, op, async_op)
    read_tag = arguments.tag_or_any if spec.is_receive else arguments.tag
    return communicator.call(
        name,
        output,
        source,
        peer,
        op,
        async_op,
        algorithm=algorithm,
        tag=read_tag(given.get("tag", given.get("send_tag", 0))),
        source=arguments.rank_or_any(spec.source, given.get(spec.source), communicator.size),
        recv_tag=arguments.tag_or_any(given.get("recv_tag", 0)),
        output_split_sizes=_splits("output_split_sizes", given.get("output_split_sizes")),
        input_split_sizes=_splits("input_split_sizes", given.get("input_split_sizes")),
        timeout_s=None if timeout is None else to_seconds(timeout),
    )


def all_reduce_coalesced(communicator: Communicator, tensors: Any, op: Any, async_op: bool) -> Any:
    """Gives a `Work` or None, where the public calls give a future."""
    tensors = tensors if isinstance(tensors, list | tuple) else [tensors]
    given = {"tensors": tensors, "op": op, "async_op": async_op}
    return call(communicator, "all_reduce_coalesced", given)


def all_gather_coalesced(
    communicator: Communicator, output_lists: Any, inputs: Any, async_op: bool
) -> Any:
    """Likewise."""
    tensors = arguments.sequence("input_tensor_list", inputs)
    rows = arguments.sequence("output_tensor_lists", output_lists, communicator.size)
    if any(len(arguments.sequence("each output list", row)) != len(tensors) for row in rows):
        raise ValueError(f"each output list must have {len(tensors)} tensors, as the input has")
    pairs = [([row[index] for row in rows], tensor) for index, tensor in enumerate(tensors)]
    for outputs, tensor in pairs:
        communicator.check("all_gather", outputs, tensor)

    def routine(call: Any) -> None:
        for outputs, tensor in pairs:
            call("all_gather", outputs, tensor)

    if async_op:
        return communicator.start("all_gather", routine, list(rows))
    return communicator.run("all_gather", routine)
