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
from pyc10d.group.work import WorkOrNone
from pyc10d.reduce_op import ReduceOp


@entry
def all_reduce(
    tensor: object,
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    *,
    algorithm: str = "auto",
) -> WorkOrNone:
    """Replaces the tensor, on every rank, with the reduction of all ranks' tensors.

    Args:
        tensor: A NumPy array, a CPU tensor of torch, or any other writable buffer.
        op: How to combine the elements.
        group: The ranks that take part; by default all.
        async_op: Whether to return a `Work` at once, and go on in the background.
        algorithm: "auto", or the name of one to use instead.

    Returns:
        With `async_op`, a `Work`; leave the tensor alone until its `wait` has returned. Otherwise
        None. The same holds for the other collectives.

    Raises:
        TypeError: An argument is no array, or its dtype lacks the op.
        ValueError: The tensor is read-only.
        MismatchError: The ranks differ in the call, op, dtype or number of elements.
        PeerLostError: A rank has died or exited.
        DistTimeoutError: A rank did not answer within the group's timeout.

    Example:
        On two ranks:

        >>> x = np.array([1, 2]) * (pyc10d.get_rank() + 1)
        >>> pyc10d.all_reduce(x)
        >>> x
        array([3, 6])
    """
    return call("all_reduce", locals())


def plan_all_reduce(
    x: object, op: ReduceOp = ReduceOp.SUM, group: ProcessGroup | None = None
) -> Callable[..., WorkOrNone]:
    """Checks the arguments, and returns a function that runs `all_reduce(x, op, group)`.

    Making a plan is not a collective call. Running it is, and it takes `async_op`.
    """
    return member_of(group).plan_all_reduce(x, op)


@counted()
def shared_empty(
    shape: int | Sequence[int], dtype: Any = float, group: ProcessGroup | None = None
) -> Array:
    """Like `numpy.empty`, in memory that the group's collectives need not copy.

    Every rank of the group calls it, and gets an array of its own. The shapes may differ.

    Args:
        shape: As for `numpy.empty`, as is `dtype`.
        group: The group whose calls will use it; by default all ranks.

    Raises:
        MismatchError: A rank made another call instead.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        On two ranks:

        >>> gradient = pyc10d.shared_empty(100_000, np.float32)
        >>> gradient[:] = 1
        >>> pyc10d.all_reduce(gradient)
        >>> gradient[:3].tolist()
        [2.0, 2.0, 2.0]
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
    """`all_reduce` of each tensor, with the small ones packed into few calls.

    Args:
        tensors: Writable arrays, of any shapes.
        op: How to combine the elements.
        group: The ranks that take part; by default all.
        async_op: Whether to return a future at once, and go on in the background.

    Raises:
        TypeError: An argument is no array, or its dtype lacks the op.
        MismatchError: The ranks differ in the op or the tensors' dtypes and sizes.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        On two ranks:

        >>> weights, bias = np.ones((2, 2)), np.ones(2)
        >>> pyc10d.all_reduce_coalesced([weights, bias])
        >>> bias
        array([2., 2.])
    """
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
) -> WorkOrNone:
    """Replaces rank `dst`'s tensor with the reduction of all ranks'. The others' are unchanged.

    Args:
        tensor: This rank's input, and on `dst` also the output.
        dst: The rank that gets the result. Or pass `group_dst`, its rank in `group`.
        op: How to combine the elements.
        group: The ranks that take part; by default all.
        async_op: Whether to return a `Work` at once, and go on in the background.
        algorithm: "auto", or the name of one to use instead.

    Raises:
        TypeError: An argument is no array, or its dtype lacks the op.
        MismatchError: The ranks differ in `dst`, the op, dtype or number of elements.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        On two ranks:

        >>> x = np.array([5])
        >>> pyc10d.reduce(x, dst=0)
        >>> x.item() == (10 if pyc10d.get_rank() == 0 else 5)
        True
    """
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
) -> WorkOrNone:
    """Gives rank r the reduction of all ranks' `input_list[r]`. The blocks may be uneven.

    Args:
        output: Gets this rank's block of the result.
        input_list: One array per rank.
        op: How to combine the elements.
        group: The ranks that take part; by default all.
        async_op: Whether to return a `Work` at once, and go on in the background.
        algorithm: "auto", or the name of one to use instead.

    Raises:
        TypeError: An argument is no array, or its dtype lacks the op.
        ValueError: The list has the wrong length, or the output does not fit its block.
        MismatchError: The ranks differ in the op, dtype or blocks' sizes.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        On two ranks:

        >>> own = np.empty(1, int)
        >>> pyc10d.reduce_scatter(own, [np.array([1]), np.array([10])])
        >>> own.item() == [2, 20][pyc10d.get_rank()]
        True
    """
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
) -> WorkOrNone:
    """Gives rank r the r-th equal block of the reduction of all ranks' inputs.

    Args:
        output: Gets this rank's block of the result.
        input: Has as many elements as all ranks' outputs together.
        op: How to combine the elements.
        group: The ranks that take part; by default all.
        async_op: Whether to return a `Work` at once, and go on in the background.
        algorithm: "auto", or the name of one to use instead.

    Raises:
        TypeError: An argument is no array, or its dtype lacks the op.
        ValueError: The two sizes do not fit each other.
        MismatchError: The ranks differ in the op, dtype or number of elements.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        On two ranks:

        >>> own = np.empty(2, int)
        >>> pyc10d.reduce_scatter_tensor(own, np.array([1, 2, 3, 4]))
        >>> own.tolist() == [[2, 4], [6, 8]][pyc10d.get_rank()]
        True
    """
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
) -> WorkOrNone:
    """Gives rank r the reduction of the inputs of ranks 0 to r. The two arrays may be one.

    Args:
        output: Gets the result. It has as many elements as `input`.
        input: This rank's array.
        op: Any but `AVG` and `PREMUL_SUM`.
        group: The ranks that take part; by default all.
        async_op: Whether to return a `Work` at once, and go on in the background.
        algorithm: "auto", or the name of one to use instead.

    Raises:
        TypeError: An argument is no array, or its dtype lacks the op.
        MismatchError: The ranks differ in the op, dtype or number of elements.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        On two ranks:

        >>> end = np.array(0)
        >>> pyc10d.scan(end, np.array(5))
        >>> end.item() == [5, 10][pyc10d.get_rank()]
        True
    """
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
) -> WorkOrNone:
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
) -> WorkOrNone:
    """Copies rank `src`'s tensor into the tensor of every other rank.

    Args:
        tensor: The input on `src`, and the output on the other ranks.
        src: The rank that sends. Or pass `group_src`, its rank in `group`.
        group: The ranks that take part; by default all.
        async_op: Whether to return a `Work` at once, and go on in the background.
        algorithm: "auto", or the name of one to use instead.

    Raises:
        TypeError: An argument is no array. For other objects, use `broadcast_object_list`.
        MismatchError: The ranks differ in `src`, the dtype or the number of elements. Rank `src`
            may hear of that only in its next call.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        On two ranks:

        >>> x = np.arange(3) if pyc10d.get_rank() == 0 else np.empty(3, int)
        >>> pyc10d.broadcast(x, src=0)
        >>> x
        array([0, 1, 2])
    """
    return call("broadcast", locals())


@entry
def all_gather(
    tensor_list: Sequence[object],
    tensor: object,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    *,
    algorithm: str = "auto",
) -> WorkOrNone:
    """Copies rank r's tensor into `tensor_list[r]` on every rank. The blocks may be uneven.

    Args:
        tensor_list: One writable array per rank, as large as that rank's tensor.
        tensor: This rank's block.
        group: The ranks that take part; by default all.
        async_op: Whether to return a `Work` at once, and go on in the background.
        algorithm: "auto", or the name of one to use instead.

    Raises:
        TypeError: An argument is no array. For other objects, use `all_gather_object`.
        ValueError: The list has the wrong length, or this rank's entry the wrong size.
        MismatchError: The ranks differ in the dtype or the blocks' sizes.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        On two ranks:

        >>> blocks = [np.empty(1, int), np.empty(2, int)]
        >>> pyc10d.all_gather(blocks, np.arange(pyc10d.get_rank() + 1))
        >>> blocks
        [array([0]), array([0, 1])]
    """
    return call("all_gather", locals())


@entry
def all_gather_into_tensor(
    output_tensor: object,
    input_tensor: object,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    *,
    algorithm: str = "auto",
) -> WorkOrNone:
    """Fills the output with all ranks' inputs, one after another.

    Args:
        output_tensor: Has as many elements as all ranks' inputs together, in any shape.
        input_tensor: This rank's block.
        group: The ranks that take part; by default all.
        async_op: Whether to return a `Work` at once, and go on in the background.
        algorithm: "auto", or the name of one to use instead.

    Raises:
        ValueError: The two sizes do not fit each other.
        MismatchError: The ranks differ in the dtype or the number of elements.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        On two ranks:

        >>> everything = np.empty(4, int)
        >>> pyc10d.all_gather_into_tensor(everything, np.full(2, pyc10d.get_rank()))
        >>> everything
        array([0, 0, 1, 1])
    """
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
) -> WorkOrNone:
    """Copies rank r's tensor into `gather_list[r]` on rank `dst`. The blocks may be uneven.

    Args:
        tensor: This rank's block.
        gather_list: On `dst`, one writable array per rank. On the others, None.
        dst: The rank that receives; by default 0. Or pass `group_dst`, its rank in `group`.
        group: The ranks that take part; by default all.
        async_op: Whether to return a `Work` at once, and go on in the background.

    Raises:
        TypeError: The list is missing on `dst`.
        ValueError: It has the wrong length.
        MismatchError: The ranks differ in `dst`, the dtype or a block's size. A rank that only
            sends may hear of that only in its next call.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        On two ranks:

        >>> rank = pyc10d.get_rank()
        >>> blocks = [np.empty(1, int), np.empty(1, int)] if rank == 0 else None
        >>> pyc10d.gather(np.array([10 + rank]), blocks, dst=0)
        >>> rank != 0 or np.concatenate(blocks).tolist() == [10, 11]
        True
    """
    return call("gather", locals())


@entry
def scatter(
    tensor: object,
    scatter_list: Sequence[object] | None = None,
    src: int | None = None,
    group: ProcessGroup | None = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> WorkOrNone:
    """Copies rank `src`'s `scatter_list[r]` into the tensor of rank r. The blocks may be uneven.

    Args:
        tensor: Gets this rank's block.
        scatter_list: On `src`, one array per rank. On the others, None.
        src: The rank that sends; by default 0. Or pass `group_src`, its rank in `group`.
        group: The ranks that take part; by default all.
        async_op: Whether to return a `Work` at once, and go on in the background.

    Raises:
        TypeError: The list is missing on `src`.
        ValueError: It has the wrong length.
        MismatchError: The ranks differ in `src`, the dtype or a block's size. Rank `src` may hear
            of that only in its next call.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        On two ranks:

        >>> rank, own = pyc10d.get_rank(), np.empty(1, int)
        >>> pyc10d.scatter(own, [np.array([10]), np.array([11])] if rank == 0 else None, src=0)
        >>> own.item() == 10 + rank
        True
    """
    return call("scatter", locals())


@entry
def all_to_all(
    output_tensor_list: Sequence[object],
    input_tensor_list: Sequence[object],
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> WorkOrNone:
    """Copies rank r's `input_tensor_list[s]` into `output_tensor_list[r]` on rank s.

    Args:
        output_tensor_list: One writable array per rank, for the block that it sends here.
        input_tensor_list: One array per rank, which goes there. The blocks may be uneven.
        group: The ranks that take part; by default all.
        async_op: Whether to return a `Work` at once, and go on in the background.

    Raises:
        ValueError: A list has the wrong length.
        MismatchError: The two ends of a block differ in its dtype or size.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        On two ranks:

        >>> rank, received = pyc10d.get_rank(), [np.empty(1, int), np.empty(1, int)]
        >>> pyc10d.all_to_all(received, [np.array([10 * rank]), np.array([10 * rank + 1])])
        >>> np.concatenate(received).tolist() == [rank, 10 + rank]
        True
    """
    return call("all_to_all", locals())


@entry
def all_to_all_single(
    output: object,
    input: object,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: ProcessGroup | None = None,
    async_op: bool = False,
) -> WorkOrNone:
    """`all_to_all` on two tensors that are cut along their first axes, evenly by default.

    Args:
        output: Gets the blocks from all ranks, in rank order.
        input: Holds the blocks for all ranks, in rank order.
        output_split_sizes: How many rows come from each rank.
        input_split_sizes: How many rows go to each rank.
        group: The ranks that take part; by default all.
        async_op: Whether to return a `Work` at once, and go on in the background.

    Raises:
        ValueError: The split sizes do not add up to the rows, or the rows do not divide evenly.
        MismatchError: The two ends of a block differ in its dtype or size.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        On two ranks:

        >>> rank, received = pyc10d.get_rank(), np.empty(2, int)
        >>> pyc10d.all_to_all_single(received, np.array([0, 1]) + 10 * rank)
        >>> received.tolist() == [rank, 10 + rank]
        True
    """
    return call("all_to_all_single", locals())


@entry
def barrier(
    group: ProcessGroup | None = None,
    async_op: bool = False,
    device_ids: object = None,
    timeout: Timeout | None = None,
) -> WorkOrNone:
    """Returns once every rank has called it.

    Args:
        group: The ranks that take part; by default all.
        async_op: Whether to return a `Work` at once, and go on in the background.
        device_ids: Ignored.
        timeout: Seconds or a `timedelta`, in place of the group's.

    Raises:
        MismatchError: A rank made another call instead.
        PeerLostError: A rank has died or exited.
        DistTimeoutError: A rank did not come in time. The message names it.

    Example:
        >>> pyc10d.barrier(timeout=60)
    """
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
    """Puts a copy of rank r's object in `object_list[r]` on every rank.

    Args:
        object_list: Has a place for each rank.
        obj: Anything that can be pickled, or a lambda or closure.
        group: The ranks that take part; by default all.

    Raises:
        ValueError: The list is too short.
        Exception: Whatever pickling or unpickling an object raises.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        On two ranks:

        >>> names = [None] * pyc10d.get_world_size()
        >>> pyc10d.all_gather_object(names, f"rank {pyc10d.get_rank()}")
        >>> names
        ['rank 0', 'rank 1']
    """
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
    """Puts a copy of rank r's object in `object_gather_list[r]` on rank `dst`.

    Args:
        obj: Anything that can be pickled.
        object_gather_list: On `dst`, a list with a place for each rank. On the others, None.
        dst: The rank that receives; by default 0. Or pass `group_dst`, its rank in `group`.
        group: The ranks that take part; by default all.

    Raises:
        ValueError: The list is too short, or is given on another rank than `dst`.
        Exception: Whatever pickling or unpickling an object raises.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        On two ranks:

        >>> rank = pyc10d.get_rank()
        >>> reports = [None, None] if rank == 0 else None
        >>> pyc10d.gather_object({"rank": rank}, reports, dst=0)
        >>> rank != 0 or reports == [{"rank": 0}, {"rank": 1}]
        True
    """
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
    """Fills the list, on every other rank, with copies of rank `src`'s objects.

    Args:
        object_list: On `src`, the objects. On the others, a list of the same length.
        src: The rank that sends; by default 0. Or pass `group_src`, its rank in `group`.
        group: The ranks that take part; by default all.
        device: Ignored.

    Raises:
        MismatchError: The ranks differ in `src` or the list's length.
        Exception: Whatever pickling or unpickling an object raises.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        On two ranks:

        >>> settings = [{"lr": 0.1} if pyc10d.get_rank() == 0 else None]
        >>> pyc10d.broadcast_object_list(settings, src=0)
        >>> settings
        [{'lr': 0.1}]
    """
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
    """Puts a copy of rank `src`'s r-th object first in the output list of rank r.

    Args:
        scatter_object_output_list: A list such as `[None]`.
        scatter_object_input_list: On `src`, one object per rank. On the others, None.
        src: The rank that sends; by default 0. Or pass `group_src`, its rank in `group`.
        group: The ranks that take part; by default all.

    Raises:
        ValueError: The output list is empty, or the input list has the wrong length.
        Exception: Whatever pickling or unpickling an object raises.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        On two ranks:

        >>> rank, own = pyc10d.get_rank(), [None]
        >>> pyc10d.scatter_object_list(own, ["a.csv", "b.csv"] if rank == 0 else None, src=0)
        >>> own == [["a.csv"], ["b.csv"]][rank]
        True
    """
    if group := joined(group):
        group.scatter_object_list(
            scatter_object_output_list,
            scatter_object_input_list,
            root_or_zero(group, "src", src, group_src),
        )
