"""A set of ranks that make collective calls together."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast, final

from pyc10d._native import Array, Status, counted, entry
from pyc10d._timeouts import Timeout, to_seconds
from pyc10d.errors import PeerLostError
from pyc10d.group import arguments, dispatch, object_transfers, objects, shared_views
from pyc10d.group.communicator import Communicator
from pyc10d.group.torch_methods import TorchMethods, or_as_in_torch
from pyc10d.group.work import Work, WorkOrNone, as_future
from pyc10d.reduce_op import ReduceOp


@final
class ProcessGroup(TorchMethods):
    """A set of ranks that make the same calls in the same order.

    `init_process_group`, `new_group` and `from_mpi` make them. The methods are the module's
    functions without `group`, and their ranks count within the group. With `async_op=True` a
    collective returns a `Work`, and otherwise None. They also take the arguments of torch's
    methods, such as `broadcast([tensor], opts)`, and then return a `Work`.

    Attributes:
        shrunk_from: For a group from `shrink_group`, the rank that each member had in the old one.
        joined: For a group from `grow_group`, the ranks that came in with it. Otherwise empty.

    Example:
        On two ranks:

        >>> group = pyc10d.new_group([0, 1])
        >>> x = np.ones(2)
        >>> work = group.all_reduce(x, async_op=True)
        >>> work.wait()
        True
        >>> x
        array([2., 2.])
    """

    def __init__(self, core: Communicator, rank: int) -> None:
        self._communicator, self._rank = core, rank
        self.group_desc = ""
        self.shrunk_from: list[int] | None = None
        self.joined: list[int] = []

    @staticmethod
    def from_mpi(
        comm: Any, timeout: Timeout | None = None, transport: str | None = None
    ) -> ProcessGroup:
        """A group over an mpi4py communicator's ranks, which all call this. It needs no init."""
        from pyc10d.group import world

        return world.from_mpi(comm, timeout, transport)

    def __repr__(self) -> str:
        return f"<ProcessGroup: rank {self.rank()} of {self.size()}>"

    def __reduce__(self) -> str:
        raise TypeError("a ProcessGroup belongs to its process, and cannot be pickled or copied")

    def rank(self) -> int:
        """This process's rank in the group."""
        return self._rank

    def size(self) -> int:
        """The number of ranks."""
        return self._communicator.size

    def name(self) -> str:
        """The backend's name."""
        return "pyc10d"

    @property
    def group_name(self) -> str:
        """The same on all its ranks, and unlike that of any other group of the job."""
        return f"{self._communicator.options.id:016x}"

    def set_timeout(self, timeout: Timeout) -> None:
        """Replaces the timeout of this rank's calls on the group, also of those in progress."""
        self._communicator.set_timeout(to_seconds(timeout, self._communicator.options.timeout_s))

    def abort(self) -> None:
        """Breaks the group at once: its calls, in progress or to come, raise on every rank."""
        self._communicator.abort(PeerLostError, "it aborted the group.")

    def shutdown(self) -> None:
        """Finishes its background work and closes it. `destroy_process_group` may follow."""
        from pyc10d.group import world

        world.shut_down(self)

    def _call(self, name: str, given: dict[str, Any]) -> Work | None:
        """An entry makes most calls in C, so this runs only for what it leaves to Python."""
        work: Work | None = dispatch.call(self._communicator, name, given)
        return work

    # ---- Reductions ----

    @entry
    def all_reduce(
        self,
        tensor: object,
        op: ReduceOp = ReduceOp.SUM,
        async_op: bool = False,
        *,
        algorithm: str = "auto",
    ) -> WorkOrNone:
        """Replaces the tensor, on every rank, with the reduction of all ranks' tensors.

        Args:
            tensor: A NumPy array, a CPU tensor of torch, or any other writable buffer.
            op: How to combine the elements.
            async_op: Whether to return a `Work` at once, and go on in the background.
            algorithm: "auto", or the name of one to use instead.

        Raises:
            TypeError: An argument is no array, or its dtype lacks the op.
            MismatchError: The ranks differ in the call, op, dtype or number of elements.
            DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

        Example:
            On a `group` of two ranks:

            >>> x = np.array([1 + group.rank()])
            >>> group.all_reduce(x)
            >>> x
            array([3])
        """
        return self._call("all_reduce", locals())

    def plan_all_reduce(self, x: object, op: ReduceOp = ReduceOp.SUM) -> Callable[..., WorkOrNone]:
        """Checks the arguments, and returns a function that runs `all_reduce(x, op)`."""
        self._communicator.check("all_reduce", x, op=(op := ReduceOp(op)))
        return functools.partial(ProcessGroup.all_reduce, self, x, op)

    @entry
    def all_reduce_coalesced(
        self, tensors: Sequence[object], op: ReduceOp = ReduceOp.SUM, async_op: bool = False
    ) -> Any:
        """`all_reduce` of each tensor, with the small ones packed into few calls."""
        return as_future(dispatch.all_reduce_coalesced(self._communicator, tensors, op, async_op))

    @entry
    @or_as_in_torch
    def reduce(
        self,
        tensor: object,
        dst: int | None,
        op: ReduceOp = ReduceOp.SUM,
        async_op: bool = False,
        *,
        algorithm: str = "auto",
    ) -> WorkOrNone:
        """Replaces rank `dst`'s tensor with the reduction of all ranks'. The others' stay.

        Args:
            tensor: This rank's input, and on `dst` also the output.
            dst: The rank, within this group, that gets the result.
            op: How to combine the elements.
            async_op: Whether to return a `Work` at once, and go on in the background.
            algorithm: "auto", or the name of one to use instead.

        Raises:
            TypeError: An argument is no array, or its dtype lacks the op.
            MismatchError: The ranks differ in `dst`, the op, dtype or number of elements.
            DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

        Example:
            On a `group` of two ranks:

            >>> x = np.array([5])
            >>> group.reduce(x, dst=0)
            >>> x.item() == [10, 5][group.rank()]
            True
        """
        return self._call("reduce", locals())

    @entry
    @or_as_in_torch
    def reduce_scatter(
        self,
        output: object,
        input_list: Sequence[object],
        op: ReduceOp = ReduceOp.SUM,
        async_op: bool = False,
        *,
        algorithm: str = "auto",
    ) -> WorkOrNone:
        """Gives rank r the reduction of all ranks' `input_list[r]`."""
        return self._call("reduce_scatter", locals())

    @entry
    @or_as_in_torch
    def reduce_scatter_tensor(
        self,
        output: object,
        input: object,
        op: ReduceOp = ReduceOp.SUM,
        async_op: bool = False,
        *,
        algorithm: str = "auto",
    ) -> WorkOrNone:
        """Gives rank r the r-th equal block of the reduction of all ranks' inputs.

        Args:
            output: Gets this rank's block of the result.
            input: Has as many elements as all ranks' outputs together.
            op: How to combine the elements.
            async_op: Whether to return a `Work` at once, and go on in the background.
            algorithm: "auto", or the name of one to use instead.

        Raises:
            ValueError: The two sizes do not fit each other.
            MismatchError: The ranks differ in the op, dtype or number of elements.
            DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

        Example:
            On a `group` of two ranks:

            >>> own = np.empty(1, int)
            >>> group.reduce_scatter_tensor(own, np.array([1, 2]))
            >>> own.item() == [2, 4][group.rank()]
            True
        """
        return self._call("reduce_scatter_tensor", locals())

    reduce_scatter_single = reduce_scatter_tensor

    @entry
    def scan(
        self,
        output: object,
        input: object,
        op: ReduceOp = ReduceOp.SUM,
        async_op: bool = False,
        *,
        algorithm: str = "auto",
    ) -> WorkOrNone:
        """Gives rank r the reduction of the inputs of ranks 0 to r."""
        return self._call("scan", locals())

    @entry
    def exscan(
        self,
        output: object,
        input: object,
        op: ReduceOp = ReduceOp.SUM,
        async_op: bool = False,
        *,
        algorithm: str = "auto",
    ) -> WorkOrNone:
        """Gives rank r the reduction of the inputs of the ranks below it. Rank 0's output stays."""
        return self._call("exscan", locals())

    # ---- Moving arrays ----

    @entry
    @or_as_in_torch
    def broadcast(
        self, tensor: object, src: int | None, async_op: bool = False, *, algorithm: str = "auto"
    ) -> WorkOrNone:
        """Copies rank `src`'s tensor into the tensor of every other rank.

        Args:
            tensor: The input on `src`, and the output on the other ranks.
            src: The rank, within this group, that sends.
            async_op: Whether to return a `Work` at once, and go on in the background.
            algorithm: "auto", or the name of one to use instead.

        Raises:
            MismatchError: The ranks differ in `src`, the dtype or the number of elements.
            DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

        Example:
            On a `group` of two ranks:

            >>> x = np.array([group.rank()])
            >>> group.broadcast(x, src=1)
            >>> x
            array([1])
        """
        return self._call("broadcast", locals())

    @entry
    def all_gather(
        self,
        tensor_list: Sequence[object],
        tensor: object,
        async_op: bool = False,
        *,
        algorithm: str = "auto",
    ) -> WorkOrNone:
        """Copies rank r's tensor into `tensor_list[r]` on every rank.

        Args:
            tensor_list: One writable array per rank, as large as that rank's tensor.
            tensor: This rank's block.
            async_op: Whether to return a `Work` at once, and go on in the background.
            algorithm: "auto", or the name of one to use instead.

        Raises:
            ValueError: The list has the wrong length, or this rank's entry the wrong size.
            MismatchError: The ranks differ in the dtype or the blocks' sizes.
            DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

        Example:
            On a `group` of two ranks:

            >>> blocks = [np.empty(1, int), np.empty(1, int)]
            >>> group.all_gather(blocks, np.array([group.rank()]))
            >>> blocks
            [array([0]), array([1])]
        """
        return self._call("all_gather", locals())

    @entry
    @or_as_in_torch
    def all_gather_into_tensor(
        self,
        output_tensor: object,
        input_tensor: object,
        async_op: bool = False,
        *,
        algorithm: str = "auto",
    ) -> WorkOrNone:
        """Fills the output with all ranks' inputs, one after another.

        Args:
            output_tensor: Has as many elements as all ranks' inputs together, in any shape.
            input_tensor: This rank's block.
            async_op: Whether to return a `Work` at once, and go on in the background.
            algorithm: "auto", or the name of one to use instead.

        Raises:
            ValueError: The two sizes do not fit each other.
            MismatchError: The ranks differ in the dtype or the number of elements.
            DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

        Example:
            On a `group` of two ranks:

            >>> everything = np.empty(2, int)
            >>> group.all_gather_into_tensor(everything, np.array([group.rank()]))
            >>> everything
            array([0, 1])
        """
        return self._call("all_gather_into_tensor", locals())

    all_gather_single = all_gather_into_tensor

    @counted("all_gather")
    def all_gather_coalesced(
        self,
        output_tensor_lists: Sequence[Sequence[object]],
        input_tensor_list: Sequence[object],
        async_op: bool = False,
    ) -> Any:
        """Copies rank r's `input_tensor_list[i]` into `output_tensor_lists[r][i]` on every rank."""
        return as_future(
            dispatch.all_gather_coalesced(
                self._communicator, output_tensor_lists, input_tensor_list, async_op
            )
        )

    @entry
    @or_as_in_torch
    def gather(
        self,
        tensor: object,
        gather_list: Sequence[object] | None = None,
        dst: int = 0,
        async_op: bool = False,
    ) -> WorkOrNone:
        """Copies rank r's tensor into `gather_list[r]` on rank `dst`.

        Args:
            tensor: This rank's block.
            gather_list: On `dst`, one writable array per rank. On the others, None.
            dst: The rank, within this group, that receives.
            async_op: Whether to return a `Work` at once, and go on in the background.

        Raises:
            MismatchError: The ranks differ in `dst`, the dtype or a block's size.
            DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

        Example:
            On a `group` of two ranks:

            >>> blocks = [np.empty(1, int), np.empty(1, int)] if group.rank() == 0 else None
            >>> group.gather(np.array([10 + group.rank()]), blocks, dst=0)
            >>> blocks is None or np.concatenate(blocks).tolist() == [10, 11]
            True
        """
        return self._call("gather", locals())

    @entry
    @or_as_in_torch
    def scatter(
        self,
        tensor: object,
        scatter_list: Sequence[object] | None = None,
        src: int = 0,
        async_op: bool = False,
    ) -> WorkOrNone:
        """Copies rank `src`'s `scatter_list[r]` into the tensor of rank r.

        Args:
            tensor: Gets this rank's block.
            scatter_list: On `src`, one array per rank. On the others, None.
            src: The rank, within this group, that sends.
            async_op: Whether to return a `Work` at once, and go on in the background.

        Raises:
            MismatchError: The ranks differ in `src`, the dtype or a block's size.
            DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

        Example:
            On a `group` of two ranks:

            >>> blocks = [np.array([10]), np.array([11])] if group.rank() == 0 else None
            >>> own = np.empty(1, int)
            >>> group.scatter(own, blocks, src=0)
            >>> own.item() == 10 + group.rank()
            True
        """
        return self._call("scatter", locals())

    @entry
    def all_to_all(
        self,
        output_tensor_list: Sequence[object],
        input_tensor_list: Sequence[object],
        async_op: bool = False,
    ) -> WorkOrNone:
        """Copies rank r's `input_tensor_list[s]` into `output_tensor_list[r]` on rank s."""
        return self._call("all_to_all", locals())

    @entry
    @or_as_in_torch
    def all_to_all_single(
        self,
        output: object,
        input: object,
        output_split_sizes: Sequence[int] | None = None,
        input_split_sizes: Sequence[int] | None = None,
        async_op: bool = False,
    ) -> WorkOrNone:
        """`all_to_all` on two tensors that are cut along their first axes, evenly by default.

        Args:
            output: Gets the blocks from all ranks, in rank order.
            input: Holds the blocks for all ranks, in rank order.
            output_split_sizes: How many rows come from each rank.
            input_split_sizes: How many rows go to each rank.
            async_op: Whether to return a `Work` at once, and go on in the background.

        Raises:
            ValueError: The split sizes do not add up to the rows, or the rows do not divide evenly.
            MismatchError: The two ends of a block differ in its dtype or size.
            DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

        Example:
            On a `group` of two ranks:

            >>> rank, received = group.rank(), np.empty(2, int)
            >>> group.all_to_all_single(received, np.array([0, 1]) + 10 * rank)
            >>> received.tolist() == [rank, 10 + rank]
            True
        """
        return self._call("all_to_all_single", locals())

    @entry
    @or_as_in_torch
    def barrier(self, async_op: bool = False, timeout: Timeout | None = None) -> WorkOrNone:
        """Returns once every rank has called it.

        Args:
            async_op: Whether to return a `Work` at once, and go on in the background.
            timeout: Seconds or a `timedelta`, in place of the group's.

        Raises:
            MismatchError: A rank made another call instead.
            DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

        Example:
            On a `group` of two ranks:

            >>> group.barrier(timeout=60)
        """
        return self._call("barrier", locals())

    @counted("barrier")
    def monitored_barrier(
        self, timeout: Timeout | None = None, wait_all_ranks: bool = False
    ) -> None:
        """A barrier whose timeout names every missing rank, on every rank, as any call's does."""
        self.barrier(timeout=timeout)

    @counted()
    def shared_empty(self, shape: int | Sequence[int], dtype: Any = float) -> Array:
        """Like `numpy.empty`, in memory that this group's collectives need not copy."""
        return self._communicator.shared_empty(shape, dtype)

    @counted("all_gather")
    def shared_views(self, array: Array) -> list[Any]:
        """By rank, a view of the `shared_empty` array that it passed, or None on another host."""
        return shared_views.make(self._communicator, array)

    # ---- Point to point ----

    @entry
    @or_as_in_torch
    def send(self, tensor: object, dst: int, tag: int = 0) -> None:
        """Sends to rank `dst`. Above 64 KiB this waits for the matching receive.

        Args:
            tensor: Any array. It may be changed once this has returned.
            dst: The receiver's rank within this group.
            tag: A number from 0 up, by which the receiver picks the message.

        Raises:
            TypeError: The tensor is no array. For other objects, use `send_object`.
            DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

        Example:
            On a `group` of two ranks:

            >>> x = np.empty(1, int)
            >>> group.send(np.array([7]), dst=1 - group.rank())
            >>> sender = group.recv(x)
            >>> x
            array([7])
        """
        self._call("send", locals())

    @entry
    @or_as_in_torch
    def recv(self, tensor: object, src: int | None = None, tag: int | None = 0) -> int:
        """Receives the oldest send with that tag from `src`, or anybody. Returns the sender.

        Args:
            tensor: A writable array with the send's dtype and number of elements.
            src: The sender's rank within this group, or None for any.
            tag: The send's tag, or None for any.

        Raises:
            MismatchError: The send has another dtype or size. `recv_into` takes shorter ones.
            DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

        Example:
            On a `group` of two ranks:

            >>> other = 1 - group.rank()
            >>> group.send(np.ones(2), dst=other, tag=7)
            >>> group.recv(np.empty(2), tag=7) == other
            True
        """
        return cast(int, self._call("recv", locals()))

    @entry
    def isend(self, tensor: object, dst: int, tag: int = 0) -> Work:
        """`send` in the background."""
        return cast(Work, self._call("isend", locals()))

    @entry
    def irecv(self, tensor: object, src: int | None = None, tag: int | None = 0) -> Work:
        """`recv` in the background."""
        return cast(Work, self._call("irecv", locals()))

    @entry
    def sendrecv(
        self,
        send_tensor: object,
        recv_tensor: object,
        dst: int,
        src: int | None = None,
        send_tag: int = 0,
        recv_tag: int | None = 0,
    ) -> Status:
        """Sends one tensor and receives another side by side."""
        return cast(Status, self._call("sendrecv", locals()))

    @entry
    def recv_into(self, tensor: object, src: int | None = None, tag: int | None = 0) -> Status:
        """`recv` into a tensor that may be larger than the message. The rest of it stays."""
        return cast(Status, self._call("recv_into", locals()))

    @entry
    def irecv_into(self, tensor: object, src: int | None = None, tag: int | None = 0) -> Work:
        """`recv_into` in the background. The work's `status()` tells the size."""
        return cast(Work, self._call("irecv_into", locals()))

    @entry
    def probe(self, src: int | None = None, tag: int | None = None) -> Status:
        """Waits until a receive would find a message, and describes it without receiving it."""
        return cast(Status, self._call("probe", locals()))

    @entry
    def iprobe(self, src: int | None = None, tag: int | None = None) -> Status | None:
        """As `probe`, but returns None at once if there is no such message yet."""
        return cast(Status | None, self._call("iprobe", locals()))

    # ---- Objects ----

    @counted("all_gather")
    def all_gather_object(self, object_list: list[Any], obj: object) -> None:
        """Puts a copy of rank r's object in `object_list[r]` on every rank."""
        objects.gather(self._communicator, "object_list", object_list, obj, None)

    @counted("gather")
    def gather_object(
        self, obj: object, object_gather_list: list[Any] | None = None, dst: int = 0
    ) -> None:
        """Puts a copy of rank r's object in `object_gather_list[r]` on rank `dst`."""
        root = arguments.rank("dst", dst, self.size())
        objects.gather(self._communicator, "object_gather_list", object_gather_list, obj, root)

    @counted("broadcast")
    def broadcast_object_list(self, object_list: list[Any], src: int = 0) -> None:
        """Fills the list, on every other rank, with copies of rank `src`'s objects."""
        objects.broadcast(self._communicator, object_list, arguments.rank("src", src, self.size()))

    @counted("scatter")
    def scatter_object_list(
        self,
        scatter_object_output_list: list[Any],
        scatter_object_input_list: Sequence[object] | None = None,
        src: int = 0,
    ) -> None:
        """Puts a copy of rank `src`'s r-th object first in the output list of rank r."""
        root = arguments.rank("src", src, self.size())
        objects.scatter(
            self._communicator, scatter_object_output_list, scatter_object_input_list, root
        )

    @object_transfers.send_entry
    def send_object(self, obj: object, dst: int, tag: int = 0) -> None:
        """Sends a copy of the object, as one message with that tag."""
        object_transfers.send(self._communicator, "send", obj, dst, tag)

    @object_transfers.isend_entry
    def isend_object(self, obj: object, dst: int, tag: int = 0) -> Work:
        """`send_object` in the background. The object is copied at once, and may then change."""
        return cast(Work, object_transfers.send(self._communicator, "isend", obj, dst, tag))

    @object_transfers.recv_entry
    def recv_object(self, src: int | None = None, tag: int | None = 0) -> tuple[Any, Status]:
        """Receives what `send_object` sent. Returns the object and its `Status`."""
        return object_transfers.receive(self._communicator, src, tag)

    @object_transfers.irecv_entry
    def irecv_object(self, src: int | None = None, tag: int | None = 0) -> Work:
        """`recv_object` in the background. The work's `result()` is what that returns."""
        return object_transfers.start_receive(self._communicator, src, tag)

    @counted()
    def send_object_list(self, object_list: Sequence[object], dst: int) -> None:
        """Sends copies of the objects to rank `dst`."""
        objects.send(self._communicator, object_list, arguments.rank("dst", dst, self.size()))

    @counted()
    def recv_object_list(self, object_list: list[Any], src: int | None = None) -> int:
        """Fills the list from `src`'s `send_object_list`, or anybody's. Returns the sender."""
        peer = None if src is None else arguments.rank("src", src, self.size())
        return objects.receive(self._communicator, object_list, peer)


def communicator_of(group: ProcessGroup) -> Communicator:
    """For the library's own layers."""
    return group._communicator
