"""A set of ranks that make collective calls together."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, final

import numpy as np

from pyc10d import _pickling
from pyc10d._blocking import before_blocking
from pyc10d._native import (
    ANY_RANK,
    Array,
    Call,
    Group,
    Mail,
    Operand,
    PlainCall,
    check_algorithm,
    hot,
    nanoseconds,
)
from pyc10d._timeouts import Timeout, to_seconds
from pyc10d.group import arguments, calls, custom_ops, fusion, objects
from pyc10d.group.sequencer import Routine, Sequencer
from pyc10d.group.work import Work, as_future
from pyc10d.reduce_op import ReduceOp

T = TypeVar("T")


@final
class ProcessGroup:
    """A set of ranks that make the same calls in the same order.

    `init_process_group`, `new_group` and `from_mpi` make them. The methods are the module's
    functions without `group`, and their ranks count within the group. With `async_op=True` a
    collective returns a `Work`, and otherwise None.

    Attributes:
        shrunk_from: For a group from `shrink_group`, the rank that each member had in the old one.
    """

    def __init__(self, core: Group, rank: int) -> None:
        ranks, self._timeout_s = core.options.names, core.options.timeout_s
        self._core, self._ranks, self._seat = core, list(ranks), calls.Seat(rank, len(ranks))
        self._group_ranks = {member: index for index, member in enumerate(ranks)}
        # For the hot entries, which decline a call while this is None.
        self._address: int | None = core.address
        self._sequencer = Sequencer(core, lambda address: setattr(self, "_address", address))
        self._exclusion: Exception | None = None
        self.group_desc = ""
        self.shrunk_from: list[int] | None = None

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
        return self._seat.rank

    def size(self) -> int:
        """The number of ranks."""
        return self._seat.size

    def name(self) -> str:
        """The backend's name."""
        return "pyc10d"

    def _checked(self, collective: str, prepare: Callable[..., T], *values: Any) -> T:
        """A refused call counts too, so that ranks which went ahead with it are told."""
        try:
            return prepare(*values)
        except Exception:
            self._sequencer.refuse(collective)
            raise

    def _issue(
        self,
        collective: str,
        outputs: Any,
        async_op: bool,
        prepare: Callable[..., Call | Routine],
        *values: Any,
    ) -> Work | None:
        action = self._checked(collective, prepare, self._seat, *values)
        written = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
        return self._sequencer.issue(action, written, async_op)

    # ---- Reductions ----

    def _custom(self, op: ReduceOp, own: Operand) -> custom_ops.CustomReduction:
        return custom_ops.CustomReduction(self._core, self._seat, self._ranks, op, own)

    def _reduction(
        self,
        seat: calls.Seat,
        collective: str,
        tensor: object,
        dst: object,
        given: object,
        algorithm: str,
    ) -> Call | Routine:
        op = ReduceOp(given)
        root = arguments.rank("dst", dst, seat.size) if collective == "reduce" else None
        is_written = root in (None, seat.rank)
        if op.function is None:
            return calls.in_place(
                collective, tensor, is_written, root=root or 0, op=op, algorithm=algorithm
            )
        check_algorithm(collective, algorithm)
        return self._custom(op, Operand(tensor, is_written)).reduce(root)

    def _scattered_reduction(
        self,
        seat: calls.Seat,
        output: object,
        source: object,
        is_list: bool,
        given: object,
        algorithm: str,
    ) -> Call | Routine:
        op, (own, pieces) = (
            ReduceOp(given),
            calls.reduce_scatter_sides(seat, output, source, is_list),
        )
        if op.function is None:
            return calls.reduce_scatter(seat, own, pieces, op, algorithm)
        check_algorithm("reduce_scatter", algorithm)
        return self._custom(op, own).reduce_scatter(pieces)

    def _coalesced_reduction(self, _: calls.Seat, tensors: object, given: object) -> Routine:
        op = ReduceOp(given)
        operands = [Operand(tensor, True) for tensor in arguments.sequence("tensors", tensors)]
        if op.function is None:
            return fusion.all_reduce(self._core, operands, op)
        routines = [self._custom(op, operand).reduce(None) for operand in operands]
        return lambda: [routine() for routine in routines]

    def all_reduce(
        self,
        tensor: object,
        op: ReduceOp = ReduceOp.SUM,
        async_op: bool = False,
        *,
        algorithm: str = "auto",
    ) -> Work | None:
        """Replaces the tensor, on every rank, with the reduction of all ranks' tensors."""
        if not async_op and hot.all_reduce(self._address, tensor, op, algorithm):
            return None
        if async_op and (description := hot.describe_all_reduce(tensor, op, algorithm)):
            return self._sequencer.issue(PlainCall(description, tensor), [tensor], True)
        return self._issue(
            "all_reduce",
            [tensor],
            async_op,
            self._reduction,
            "all_reduce",
            tensor,
            None,
            op,
            algorithm,
        )

    def plan_all_reduce(self, x: object, op: ReduceOp = ReduceOp.SUM) -> Callable[..., Work | None]:
        """Checks the arguments, and returns a function that runs `all_reduce(x, op)`."""
        self._reduction(self._seat, "all_reduce", x, None, op, "auto")
        op = ReduceOp(op)
        return hot.plan_all_reduce(self, x, op, bytes(8), functools.partial(self.all_reduce, x, op))

    def all_reduce_coalesced(
        self, tensors: Sequence[object], op: ReduceOp = ReduceOp.SUM, async_op: bool = False
    ) -> Any:
        """`all_reduce` of each tensor, with the small ones packed into few calls."""
        tensors = tensors if isinstance(tensors, list | tuple) else [tensors]
        work = self._issue("all_reduce", tensors, async_op, self._coalesced_reduction, tensors, op)
        return as_future(work)

    def reduce(
        self,
        tensor: object,
        dst: int | None,
        op: ReduceOp = ReduceOp.SUM,
        async_op: bool = False,
        *,
        algorithm: str = "auto",
    ) -> Work | None:
        """Replaces rank `dst`'s tensor with the reduction of all ranks'. The others' stay."""
        if not async_op and hot.reduce(self._address, tensor, dst, op, algorithm):
            return None
        return self._issue(
            "reduce", [tensor], async_op, self._reduction, "reduce", tensor, dst, op, algorithm
        )

    def reduce_scatter(
        self,
        output: object,
        input_list: Sequence[object],
        op: ReduceOp = ReduceOp.SUM,
        async_op: bool = False,
        *,
        algorithm: str = "auto",
    ) -> Work | None:
        """Gives rank r the reduction of all ranks' `input_list[r]`."""
        if not async_op and hot.reduce_scatter_list(
            self._address, output, input_list, op, algorithm
        ):
            return None
        return self._issue(
            "reduce_scatter",
            [output],
            async_op,
            self._scattered_reduction,
            output,
            input_list,
            True,
            op,
            algorithm,
        )

    def reduce_scatter_tensor(
        self,
        output: object,
        input: object,
        op: ReduceOp = ReduceOp.SUM,
        async_op: bool = False,
        *,
        algorithm: str = "auto",
    ) -> Work | None:
        """Gives rank r the r-th equal piece of the reduction of all ranks' inputs."""
        if not async_op and hot.reduce_scatter(self._address, output, input, op, algorithm):
            return None
        return self._issue(
            "reduce_scatter",
            [output],
            async_op,
            self._scattered_reduction,
            output,
            input,
            False,
            op,
            algorithm,
        )

    reduce_scatter_single = reduce_scatter_tensor

    # ---- Moving arrays ----

    def broadcast(
        self, tensor: object, src: int | None, async_op: bool = False, *, algorithm: str = "auto"
    ) -> Work | None:
        """Copies rank `src`'s tensor into the tensor of every other rank."""
        if not async_op and hot.broadcast(self._address, tensor, src, algorithm):
            return None
        return self._issue("broadcast", [tensor], async_op, calls.broadcast, tensor, src, algorithm)

    def all_gather(
        self,
        tensor_list: Sequence[object],
        tensor: object,
        async_op: bool = False,
        *,
        algorithm: str = "auto",
    ) -> Work | None:
        """Copies rank r's tensor into `tensor_list[r]` on every rank."""
        if not async_op and hot.all_gather_list(self._address, tensor_list, tensor, algorithm):
            return None
        return self._issue(
            "all_gather", tensor_list, async_op, calls.all_gather, tensor_list, tensor, algorithm
        )

    def all_gather_into_tensor(
        self,
        output_tensor: object,
        input_tensor: object,
        async_op: bool = False,
        *,
        algorithm: str = "auto",
    ) -> Work | None:
        """Fills the output with all ranks' inputs, one after another."""
        if not async_op and hot.all_gather(self._address, output_tensor, input_tensor, algorithm):
            return None
        return self._issue(
            "all_gather",
            [output_tensor],
            async_op,
            calls.all_gather_single,
            output_tensor,
            input_tensor,
            algorithm,
        )

    all_gather_single = all_gather_into_tensor

    def _coalesced_gather(self, seat: calls.Seat, output_lists: object, inputs: object) -> Routine:
        tensors = arguments.sequence("input_tensor_list", inputs)
        rows = arguments.sequence("output_tensor_lists", output_lists, seat.size)
        if any(len(arguments.sequence("each output list", row)) != len(tensors) for row in rows):
            raise ValueError(f"each output list must have {len(tensors)} tensors, as the input has")
        each = [calls.all_gather(seat, [row[i] for row in rows], x) for i, x in enumerate(tensors)]
        return lambda: list(map(self._core.run, each))

    def all_gather_coalesced(
        self,
        output_tensor_lists: Sequence[Sequence[object]],
        input_tensor_list: Sequence[object],
        async_op: bool = False,
    ) -> Any:
        """Copies rank r's `input_tensor_list[i]` into `output_tensor_lists[r][i]` on every rank."""
        work = self._issue(
            "all_gather",
            output_tensor_lists,
            async_op,
            self._coalesced_gather,
            output_tensor_lists,
            input_tensor_list,
        )
        return as_future(work)

    def gather(
        self,
        tensor: object,
        gather_list: Sequence[object] | None = None,
        dst: int = 0,
        async_op: bool = False,
    ) -> Work | None:
        """Copies rank r's tensor into `gather_list[r]` on rank `dst`."""
        if not async_op and hot.gather(self._address, tensor, gather_list, dst):
            return None
        outputs = [] if gather_list is None else gather_list
        return self._issue("gather", outputs, async_op, calls.gather, tensor, gather_list, dst)

    def scatter(
        self,
        tensor: object,
        scatter_list: Sequence[object] | None = None,
        src: int = 0,
        async_op: bool = False,
    ) -> Work | None:
        """Copies rank `src`'s `scatter_list[r]` into the tensor of rank r."""
        if not async_op and hot.scatter(self._address, tensor, scatter_list, src):
            return None
        return self._issue("scatter", [tensor], async_op, calls.scatter, tensor, scatter_list, src)

    def all_to_all(
        self,
        output_tensor_list: Sequence[object],
        input_tensor_list: Sequence[object],
        async_op: bool = False,
    ) -> Work | None:
        """Copies rank r's `input_tensor_list[s]` into `output_tensor_list[r]` on rank s."""
        if not async_op and hot.all_to_all_list(
            self._address, output_tensor_list, input_tensor_list
        ):
            return None
        return self._issue(
            "all_to_all",
            output_tensor_list,
            async_op,
            calls.all_to_all,
            output_tensor_list,
            input_tensor_list,
        )

    def all_to_all_single(
        self,
        output: object,
        input: object,
        output_split_sizes: Sequence[int] | None = None,
        input_split_sizes: Sequence[int] | None = None,
        async_op: bool = False,
    ) -> Work | None:
        """`all_to_all` on two tensors that are cut along their first axes, evenly by default."""
        is_even = output_split_sizes is None and input_split_sizes is None
        if is_even and not async_op and hot.all_to_all(self._address, output, input):
            return None
        return self._issue(
            "all_to_all",
            [output],
            async_op,
            calls.all_to_all_single,
            output,
            input,
            output_split_sizes,
            input_split_sizes,
        )

    @staticmethod
    def _barrier(_: calls.Seat, timeout: object) -> Call:
        call = Call("barrier", 0)
        call.struct.timeout_ns = 0 if timeout is None else nanoseconds(to_seconds(timeout))
        return call

    def barrier(self, async_op: bool = False, timeout: Timeout | None = None) -> Work | None:
        """Returns once every rank has called it. `timeout` replaces the group's."""
        if not async_op and timeout is None and hot.barrier(self._address):
            return None
        return self._issue("barrier", [], async_op, self._barrier, timeout)

    def monitored_barrier(
        self, timeout: Timeout | None = None, wait_all_ranks: bool = False
    ) -> None:
        """A barrier whose timeout names every missing rank, on every rank, as any call's does."""
        self.barrier(timeout=timeout)

    def shared_empty(self, shape: int | Sequence[int], dtype: Any = float) -> Array:
        """Like `numpy.empty`, in memory that this group's collectives need not copy."""
        return self._shared_empty(shape, dtype, True)

    def _shared_empty(self, shape: Any, dtype: Any, is_inherited: bool) -> Array:
        shape, dtype = self._checked("all_reduce", arguments.array_layout, shape, dtype)
        size_bytes, memory = math.prod(shape) * dtype.itemsize, list[Any]()
        self._sequencer.issue(
            lambda: memory.append(self._core.share_array(size_bytes, is_inherited)), [], False
        )
        return np.ndarray(shape, dtype, memory[0])

    # ---- Point to point ----

    def _source(self, src: object) -> int:
        return ANY_RANK if src is None else arguments.rank("src", src, self.size())

    def _outgoing(self, tensor: object, dst: object, tag: object) -> Mail:
        return Mail(tensor, True, arguments.rank("dst", dst, self.size()), arguments.tag(tag))

    def _incoming(self, tensor: object, src: object, tag: object) -> Mail:
        return Mail(tensor, False, self._source(src), arguments.tag(tag))

    def send(self, tensor: object, dst: int, tag: int = 0) -> None:
        """Sends to rank `dst`. Above 64 KiB this waits for the matching receive."""
        before_blocking()
        self._core.transfer(self._outgoing(tensor, dst, tag))

    def recv(self, tensor: object, src: int | None = None, tag: int = 0) -> int:
        """Receives the oldest send with that tag from `src`, or anybody. Returns the sender."""
        before_blocking()
        return self._core.transfer(self._incoming(tensor, src, tag))

    def isend(self, tensor: object, dst: int, tag: int = 0) -> Work:
        """`send` in the background."""
        return self._sequencer.start(self._outgoing(tensor, dst, tag), [])

    def irecv(self, tensor: object, src: int | None = None, tag: int = 0) -> Work:
        """`recv` in the background."""
        return self._sequencer.start(self._incoming(tensor, src, tag), [tensor])

    # ---- Objects ----

    def _exchange(
        self, routine: Callable[..., list[objects.Packed]], *values: Any
    ) -> list[objects.Packed]:
        received: list[objects.Packed] = []
        self._sequencer.issue(
            lambda: received.extend(routine(self._core, self._seat, *values)), [], False
        )
        return received

    def all_gather_object(self, object_list: list[Any], obj: object) -> None:
        """Puts a copy of rank r's object in `object_list[r]` on every rank."""
        self._checked("all_gather", arguments.destination, "object_list", object_list, self.size())
        packed = self._checked("all_gather", _pickling.pack, obj)
        object_list[: self.size()] = map(
            _pickling.unpack, self._exchange(objects.gather, packed, None)
        )

    def gather_object(
        self, obj: object, object_gather_list: list[Any] | None = None, dst: int = 0
    ) -> None:
        """Puts a copy of rank r's object in `object_gather_list[r]` on rank `dst`."""
        root, name = (
            self._checked("gather", arguments.rank, "dst", dst, self.size()),
            "object_gather_list",
        )
        if root == self.rank():
            self._checked("gather", arguments.destination, name, object_gather_list, self.size())
        else:
            self._checked("gather", arguments.only_at_root, name, object_gather_list)
        received = self._exchange(
            objects.gather, self._checked("gather", _pickling.pack, obj), root
        )
        if object_gather_list:
            object_gather_list[: self.size()] = map(_pickling.unpack, received)

    def broadcast_object_list(self, object_list: list[Any], src: int = 0) -> None:
        """Fills the list, on every other rank, with copies of rank `src`'s objects."""
        root = self._checked("broadcast", arguments.rank, "src", src, self.size())
        self._checked("broadcast", arguments.destination, "object_list", object_list)
        own = (
            self._checked("broadcast", _pickling.pack, object_list) if root == self.rank() else None
        )
        for packed in self._exchange(objects.broadcast, own, root):
            objects.fill(object_list, packed, self._ranks[root], self._ranks[self.rank()])

    def _pack_for_scatter(self, outputs: object, inputs: object, root: int) -> list[objects.Packed]:
        if not arguments.destination("scatter_object_output_list", outputs):
            raise ValueError("scatter_object_output_list needs a place for the object; pass [None]")
        if root != self.rank():
            return []
        return list(
            map(
                _pickling.pack, arguments.sequence("scatter_object_input_list", inputs, self.size())
            )
        )

    def scatter_object_list(
        self,
        scatter_object_output_list: list[Any],
        scatter_object_input_list: Sequence[object] | None = None,
        src: int = 0,
    ) -> None:
        """Puts a copy of rank `src`'s r-th object first in the output list of rank r."""
        root = self._checked("scatter", arguments.rank, "src", src, self.size())
        outgoing = self._checked(
            "scatter",
            self._pack_for_scatter,
            scatter_object_output_list,
            scatter_object_input_list,
            root,
        )
        (packed,) = self._exchange(objects.scatter, outgoing, root)
        scatter_object_output_list[0] = _pickling.unpack(packed)

    def send_object_list(self, object_list: Sequence[object], dst: int) -> None:
        """Sends copies of the objects to rank `dst`."""
        peer = arguments.rank("dst", dst, self.size())
        packed = _pickling.pack(list(arguments.sequence("object_list", object_list)))
        before_blocking()
        objects.send(self._core, packed, peer)

    def recv_object_list(self, object_list: list[Any], src: int | None = None) -> int:
        """Fills the list from `src`'s `send_object_list`, or anybody's. Returns the sender."""
        arguments.destination("object_list", object_list)
        before_blocking()
        sender, packed = objects.receive(self._core, self._source(src))
        objects.fill(object_list, packed, self._ranks[sender], self._ranks[self.rank()])
        return sender
