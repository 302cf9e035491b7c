"""torch.distributed's collectives. Each acts on `group`, or else on the default group.

`src` and `dst` are ranks of the default group, and `group_src` and `group_dst` ranks of `group`.
An entry makes most calls in C, so the bodies here run only for what it leaves to Python.
"""

from collections.abc import Callable, Sequence
from typing import Any

from pyc10d._native import Array, counted, entry
from pyc10d._timeouts import Timeout
from pyc10d.group import objects
from pyc10d.group.addressing import call, joined, member_of, root_or_zero
from pyc10d.group.process_group import ProcessGroup, communicator_of
from pyc10d.group.work import Work
from pyc10d.reduce_op import ReduceOp


@entry
def all_reduce(
    tensor: object,
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    *,
    algorithm: str = "auto",
) -> Work | None:
    """Replaces the tensor, on every rank, with the reduction of all ranks' tensors."""
    return call("all_reduce", locals())


def plan_all_reduce(
    x: object, op: ReduceOp = ReduceOp.SUM, group: ProcessGroup | None = None
) -> Callable[..., Work | None]:
    """Checks the arguments, and returns a function that runs `all_reduce(x, op, group)`.

    Making a plan is not a collective call. Running it is, and it takes `async_op`.
    """
    return member_of(group).plan_all_reduce(x, op)


@counted()
def shared_empty(
    shape: int | Sequence[int], dtype: Any = float, group: ProcessGroup | None = None
) -> Array:
    """Like `numpy.empty`, in memory that the group's collectives need not copy.

    Every rank of the group calls it, and gets an array of its own.
    """
    return member_of(group).shared_empty(shape, dtype)


@counted("all_gather")
def shared_views(array: Array, group: ProcessGroup | None = None) -> list[Any]:
    """By rank of the group, a view of the array that it passed, or None if it is on another host.

    Every rank calls it, with what one `shared_empty` of the group gave it, or a view of that.
    """
    return member_of(group).shared_views(array)


@entry
def all_reduce_coalesced(
    tensors: Sequence[object],
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Any:
    """`all_reduce` of each tensor, with the small ones packed into few calls."""
    group = joined(group)
    return group and group.all_reduce_coalesced(tensors, op, async_op)


@entry
def reduce(
    tensor: object,
    dst: int | None = None,
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    group_dst: int | None = None,
    *,
    algorithm: str = "auto",
) -> Work | None:
    """Replaces rank `dst`'s tensor with the reduction of all ranks'. The others' are unchanged."""
    return call("reduce", locals())


@entry
def reduce_scatter(
    output: object,
    input_list: Sequence[object],
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    *,
    algorithm: str = "auto",
) -> Work | None:
    """Gives rank r the reduction of all ranks' `input_list[r]`. The blocks may be uneven."""
    return call("reduce_scatter", locals())


@entry
def reduce_scatter_tensor(
    output: object,
    input: object,
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    *,
    algorithm: str = "auto",
) -> Work | None:
    """Gives rank r the r-th equal block of the reduction of all ranks' inputs."""
    return call("reduce_scatter_tensor", locals())


@entry
def scan(
    output: object,
    input: object,
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    *,
    algorithm: str = "auto",
) -> Work | None:
    """Gives rank r the reduction of the inputs of ranks 0 to r. The two arrays may be one."""
    return call("scan", locals())


@entry
def exscan(
    output: object,
    input: object,
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    *,
    algorithm: str = "auto",
) -> Work | None:
    """Gives rank r the reduction of the inputs of the ranks below it. Rank 0's output stays."""
    return call("exscan", locals())


@entry
def broadcast(
    tensor: object,
    src: int | None = None,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    group_src: int | None = None,
    *,
    algorithm: str = "auto",
) -> Work | None:
    """Copies rank `src`'s tensor into the tensor of every other rank."""
    return call("broadcast", locals())


@entry
def all_gather(
    tensor_list: Sequence[object],
    tensor: object,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    *,
    algorithm: str = "auto",
) -> Work | None:
    """Copies rank r's tensor into `tensor_list[r]` on every rank. The blocks may be uneven."""
    return call("all_gather", locals())


@entry
def all_gather_into_tensor(
    output_tensor: object,
    input_tensor: object,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    *,
    algorithm: str = "auto",
) -> Work | None:
    """Fills the output with all ranks' inputs, one after another."""
    return call("all_gather_into_tensor", locals())


@counted("all_gather")
def all_gather_coalesced(
    output_tensor_lists: Sequence[Sequence[object]],
    input_tensor_list: Sequence[object],
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Any:
    """Copies rank r's `input_tensor_list[i]` into `output_tensor_lists[r][i]` on every rank."""
    group = joined(group)
    return group and group.all_gather_coalesced(output_tensor_lists, input_tensor_list, async_op)


@entry
def gather(
    tensor: object,
    gather_list: Sequence[object] | None = None,
    dst: int | None = None,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Copies rank r's tensor into `gather_list[r]` on rank `dst`. The blocks may be uneven."""
    return call("gather", locals())


@entry
def scatter(
    tensor: object,
    scatter_list: Sequence[object] | None = None,
    src: int | None = None,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """Copies rank `src`'s `scatter_list[r]` into the tensor of rank r. The blocks may be uneven."""
    return call("scatter", locals())


@entry
def all_to_all(
    output_tensor_list: Sequence[object],
    input_tensor_list: Sequence[object],
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """Copies rank r's `input_tensor_list[s]` into `output_tensor_list[r]` on rank s."""
    return call("all_to_all", locals())


@entry
def all_to_all_single(
    output: object,
    input: object,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> Work | None:
    """`all_to_all` on two tensors that are cut along their first axes, evenly by default."""
    return call("all_to_all_single", locals())


@entry
def barrier(
    group: ProcessGroup | None = None,
    async_op: bool = False,
    device_ids: object = None,
    timeout: Timeout | None = None,
) -> Work | None:
    """Returns once every rank has called it. `timeout` replaces the group's."""
    return call("barrier", locals())


@counted("barrier")
def monitored_barrier(
    group: ProcessGroup | None = None, timeout: Timeout | None = None, wait_all_ranks: bool = False
) -> None:
    """A barrier whose timeout names every missing rank, on every rank, as any call's does."""
    if group := joined(group):
        group.monitored_barrier(timeout)


all_gather_single, reduce_scatter_single = all_gather_into_tensor, reduce_scatter_tensor


@counted("all_gather")
def all_gather_object(
    object_list: list[Any], obj: object, group: ProcessGroup | None = None
) -> None:
    """Puts a copy of rank r's object in `object_list[r]` on every rank."""
    if group := joined(group):
        objects.gather(communicator_of(group), "object_list", object_list, obj, None)


@counted("gather")
def gather_object(
    obj: object,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: ProcessGroup | None = None,
    group_dst: int | None = None,
) -> None:
    """Puts a copy of rank r's object in `object_gather_list[r]` on rank `dst`."""
    if group := joined(group):
        group.gather_object(obj, object_gather_list, root_or_zero(group, "dst", dst, group_dst))


@counted("broadcast")
def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: ProcessGroup | None = None,
    device: object = None,
    group_src: int | None = None,
) -> None:
    """Fills the list, on every other rank, with copies of rank `src`'s objects."""
    if group := joined(group):
        root = root_or_zero(group, "src", src, group_src)
        objects.broadcast(communicator_of(group), object_list, root)


@counted("scatter")
def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: Sequence[object] | None = None,
    src: int | None = None,
    group: ProcessGroup | None = None,
    group_src: int | None = None,
) -> None:
    """Puts a copy of rank `src`'s r-th object first in the output list of rank r."""
    if group := joined(group):
        group.scatter_object_list(
            scatter_object_output_list,
            scatter_object_input_list,
            root_or_zero(group, "src", src, group_src),
        )
