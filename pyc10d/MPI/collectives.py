"""A communicator's collectives on buffers.

The methods' bodies run only for what the fast path leaves to Python. Ranks may take different
paths in one call, so both use the same row of the call table and the same dtype. That is bytes for
uneven or empty blocks, since MPI lets a rank with nothing to give name any datatype.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pyc10d._native import FOR_CUSTOM_OP, Array, mpi
from pyc10d.group.work import Work
from pyc10d.MPI import messages, ops
from pyc10d.MPI.base import CommBase
from pyc10d.MPI.constants import ERR_BUFFER, ERR_COUNT, ERR_TRUNCATE, ERR_TYPE
from pyc10d.MPI.datatypes import Datatype
from pyc10d.MPI.exceptions import MPIError, check_type
from pyc10d.MPI.messages import as_bytes, is_in_place, read, read_blocks, read_typed_blocks
from pyc10d.MPI.ops import SUM, Op
from pyc10d.MPI.requests import Request
from pyc10d.reduce_op import ReduceOp

_BYTE = np.dtype(np.uint8)
_MOST_GATHERED_BYTES = 64 << 10
_request = Request._started


def _moved_as(block: Array) -> np.dtype[Any]:
    return block.dtype if block.size else _BYTE


def _check_own_block(sent: Array, received: Array) -> None:
    if sent.size and not messages.types_match(sent.dtype, received.dtype):
        raise MPIError(
            ERR_TYPE,
            f"the send buffer has {sent.dtype}, but the receive buffer has {received.dtype}. Give "
            "both the same datatype.",
        )
    if sent.nbytes != received.nbytes:
        raise MPIError(
            ERR_TRUNCATE if sent.nbytes > received.nbytes else ERR_COUNT,
            f"this rank's block has {sent.size} elements in the send buffer, but {received.size} "
            "in the receive buffer. Make them equal.",
        )


class CollectivesBase(CommBase):
    # ---- Moving data. Each returns a work if it is in the background. ----

    def _blocks(self, spec: Any, is_written: bool, is_uneven: bool) -> list[Array]:
        if is_uneven:
            return read_blocks(spec, is_written, self.size)
        return list(read(spec, is_written, self.size)[0].reshape(self.size, -1))

    def _bcast(self, buf: Any, root: int, later: bool = False) -> Any:
        root = self._root(root)
        array = read(buf, root != self.rank)[0]
        return self._core.call(
            "broadcast", array.view(_moved_as(array)), None, root, async_op=later
        )

    def _rooted(
        self, name: str, lone: Any, spread: Any, root: int, is_uneven: bool, later: bool = False
    ) -> Any:
        """A gather or a scatter: `spread` has a block per rank."""
        root, gathers, blocks = self._root(root), name == "gather", None
        if root != self.rank:
            own = read(lone, not gathers)[0]
        elif is_in_place(lone):
            blocks = self._blocks(spread, gathers, is_uneven)
            own = blocks[root] if blocks[root].flags.writeable else np.empty_like(blocks[root])
        else:
            blocks, own = self._blocks(spread, gathers, is_uneven), read(lone, not gathers)[0]
            _check_own_block(*((own, blocks[root]) if gathers else (blocks[root], own)))
        dtype = _BYTE if is_uneven else _moved_as(own)
        sides = blocks and [block.view(dtype) for block in blocks], own.view(dtype)
        output, source = sides if gathers else sides[::-1]
        return self._core.call(name, output, source, root, async_op=later)

    def _allgather(self, sendbuf: Any, recvbuf: Any, later: bool = False) -> Any:
        output = read(recvbuf, True, self.size)[0]
        place = output.reshape(self.size, -1)[self.rank]
        own = place if is_in_place(sendbuf) else read(sendbuf, False)[0]
        _check_own_block(own, place)
        dtype = _moved_as(own)
        return self._core.call(
            "all_gather_into_tensor", output.view(dtype), own.view(dtype), async_op=later
        )

    def _allgatherv(self, sendbuf: Any, recvbuf: Any, later: bool = False) -> Any:
        blocks = read_blocks(recvbuf, True, self.size)
        own = blocks[self.rank] if is_in_place(sendbuf) else read(sendbuf, False)[0]
        _check_own_block(own, blocks[self.rank])
        return self._core.call("all_gather", as_bytes(blocks), own.view(_BYTE), async_op=later)

    def _alltoall(self, sendbuf: Any, recvbuf: Any, later: bool = False) -> Any:
        output = read(recvbuf, True, self.size)[0]
        source = output if is_in_place(sendbuf) else read(sendbuf, False, self.size)[0]
        _check_own_block(source[: source.size // self.size], output[: output.size // self.size])
        dtype = _moved_as(source)
        return self._core.call(
            "all_to_all_single", output.view(dtype), source.view(dtype), async_op=later
        )

    def _alltoallv(self, sendbuf: Any, recvbuf: Any, cut: Any, later: bool = False) -> Any:
        outputs = cut(recvbuf, True, self.size)
        inputs = outputs if is_in_place(sendbuf) else cut(sendbuf, False, self.size)
        _check_own_block(inputs[self.rank], outputs[self.rank])
        return self._core.call("all_to_all", as_bytes(outputs), as_bytes(inputs), async_op=later)

    # ---- Reductions ----

    def _prepare(self, op: Op, datatype: Datatype, source: Array) -> tuple[ReduceOp, Array]:
        """The op, and the input to give it."""
        check_type("op", op, Op)
        if self.size > 1 and (bitwise := op._definition.kernel_on_truth_values(source.dtype)):
            return bitwise, (source != 0).astype(source.dtype)
        return op._native(datatype), source

    def _reduce(
        self, sendbuf: Any, recvbuf: Any, op: Op, root: int | None, later: bool = False
    ) -> Work | None:
        """To the root, or with none to all ranks."""
        if root in (None, self.rank):
            source, output, datatype = ops.operands(sendbuf, recvbuf)
            if source is not output and source.size > 1 and np.may_share_memory(source, output):
                raise MPIError(ERR_BUFFER, "the buffers overlap; pass MPI.IN_PLACE as the first")
            native, source = self._prepare(op, datatype, source)
            output[...] = source
        else:
            source, datatype = read(sendbuf, False)
            native, output = self._prepare(op, datatype, source)
        if native.function and not later and output.nbytes * self.size <= _MOST_GATHERED_BYTES:
            self._gather_and_combine(output, native.function, ops.label(op, root, datatype), root)
            return None
        if root is None:
            return self._group.all_reduce(output, native, later)
        return self._group.reduce(output, root, native, later)

    def _gather_and_combine(
        self, array: Array, combine: ops.Combine, label: bytes, root: int | None
    ) -> None:
        """One call, where a custom op makes several."""
        rows = np.empty((self.size, array.size), array.dtype)
        self._core.call(
            "all_gather_into_tensor",
            rows.view(_BYTE),
            array.view(_BYTE),
            intent=FOR_CUSTOM_OP,
            label=label,
        )
        if array.size and root in (None, self.rank):
            array[...] = functools.reduce(combine, rows)

    def _reduce_scatter(
        self, sendbuf: Any, recvbuf: Any, counts: Sequence[int] | None, op: Op, later: bool = False
    ) -> Work | None:
        output, datatype = read(recvbuf, True)
        if counts is None and not is_in_place(sendbuf):
            self._group.all_gather_into_tensor(
                table := np.empty(self.size, int), np.array([output.size])
            )
            counts = table.tolist()
        if counts is None:
            raise TypeError("in place, Reduce_scatter needs recvcounts")
        counts = messages.integers("recvcounts", counts, self.size)
        if min(counts) < 0:
            raise MPIError(ERR_COUNT, f"recvcounts must be 0 or more, but are {counts}")
        if is_in_place(sendbuf):
            source, sent, output = output.copy(), datatype, output[: counts[self.rank]]
        else:
            source, sent = read(sendbuf, False)
        ops.check_operands(sent, datatype, source.size, sum(counts))
        if output.size != counts[self.rank]:
            raise ValueError(f"recvbuf has {output.size} elements, but recvcounts are {counts}")
        native, source = self._prepare(op, datatype, source)
        blocks = np.split(source, list(itertools.accumulate(counts))[:-1])
        return self._group.reduce_scatter(output, blocks, native, later)

    def _reduce_scatter_block(
        self, sendbuf: Any, recvbuf: Any, op: Op, later: bool = False
    ) -> Work | None:
        if is_in_place(sendbuf):
            whole, datatype = read(recvbuf, True, self.size)
            source, output = whole.copy(), whole[: whole.size // self.size]
        else:
            (output, datatype), (source, sent) = (
                read(recvbuf, True),
                read(sendbuf, False, self.size),
            )
            ops.check_operands(sent, datatype, source.size, output.size * self.size)
        native, source = self._prepare(op, datatype, source)
        return self._group.reduce_scatter_tensor(output, source, native, later)

    def _scan(self, scan: Any, sendbuf: Any, recvbuf: Any, op: Op, later: bool = False) -> Any:
        check_type("op", op, Op)
        source, output, datatype = ops.operands(sendbuf, recvbuf)
        return scan(output, source, op._native(datatype), later)

    # ---- Blocking ----

    @mpi.collective("barrier")
    def Barrier(self) -> None:
        self._core.call("barrier")

    @mpi.collective("broadcast")
    def Bcast(self, buf: Any, root: int = 0) -> None:
        self._bcast(buf, root)

    @mpi.collective("gather")
    def Gather(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        self._rooted("gather", sendbuf, recvbuf, root, is_uneven=False)

    @mpi.collective("gather", mpi.UNEVEN)
    def Gatherv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        self._rooted("gather", sendbuf, recvbuf, root, is_uneven=True)

    @mpi.collective("scatter")
    def Scatter(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        self._rooted("scatter", recvbuf, sendbuf, root, is_uneven=False)

    @mpi.collective("scatter", mpi.UNEVEN)
    def Scatterv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        self._rooted("scatter", recvbuf, sendbuf, root, is_uneven=True)

    @mpi.collective("all_gather_into_tensor")
    def Allgather(self, sendbuf: Any, recvbuf: Any) -> None:
        self._allgather(sendbuf, recvbuf)

    @mpi.collective("all_gather", mpi.UNEVEN)
    def Allgatherv(self, sendbuf: Any, recvbuf: Any) -> None:
        self._allgatherv(sendbuf, recvbuf)

    @mpi.collective("all_to_all_single")
    def Alltoall(self, sendbuf: Any, recvbuf: Any) -> None:
        self._alltoall(sendbuf, recvbuf)

    @mpi.collective("all_to_all", mpi.UNEVEN)
    def Alltoallv(self, sendbuf: Any, recvbuf: Any) -> None:
        self._alltoallv(sendbuf, recvbuf, read_blocks)

    @mpi.method("all_to_all")
    def Alltoallw(self, sendbuf: Any, recvbuf: Any) -> None:
        self._alltoallv(sendbuf, recvbuf, read_typed_blocks)

    @mpi.collective("reduce")
    def Reduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0) -> None:
        self._reduce(sendbuf, recvbuf, op, self._root(root))

    @mpi.collective("all_reduce")
    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        self._reduce(sendbuf, recvbuf, op, None)

    @mpi.collective("reduce_scatter_tensor")
    def Reduce_scatter_block(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        self._reduce_scatter_block(sendbuf, recvbuf, op)

    @mpi.method("reduce_scatter")
    def Reduce_scatter(
        self, sendbuf: Any, recvbuf: Any, recvcounts: Sequence[int] | None = None, op: Op = SUM
    ) -> None:
        self._reduce_scatter(sendbuf, recvbuf, recvcounts, op)

    @mpi.collective("scan")
    def Scan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        self._scan(self._group.scan, sendbuf, recvbuf, op)

    @mpi.collective("exscan")
    def Exscan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> None:
        self._scan(self._group.exscan, sendbuf, recvbuf, op)

    # ---- In the background ----

    @mpi.collective("barrier", mpi.BACKGROUND)
    def Ibarrier(self) -> Request:
        return _request(self._core.call("barrier", async_op=True))

    @mpi.collective("broadcast", mpi.BACKGROUND)
    def Ibcast(self, buf: Any, root: int = 0) -> Request:
        return _request(self._bcast(buf, root, later=True))

    @mpi.collective("gather", mpi.BACKGROUND)
    def Igather(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Request:
        return _request(self._rooted("gather", sendbuf, recvbuf, root, is_uneven=False, later=True))

    @mpi.collective("gather", mpi.UNEVEN | mpi.BACKGROUND)
    def Igatherv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Request:
        return _request(self._rooted("gather", sendbuf, recvbuf, root, is_uneven=True, later=True))

    @mpi.collective("scatter", mpi.BACKGROUND)
    def Iscatter(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Request:
        return _request(
            self._rooted("scatter", recvbuf, sendbuf, root, is_uneven=False, later=True)
        )

    @mpi.collective("scatter", mpi.UNEVEN | mpi.BACKGROUND)
    def Iscatterv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> Request:
        return _request(self._rooted("scatter", recvbuf, sendbuf, root, is_uneven=True, later=True))

    @mpi.collective("all_gather_into_tensor", mpi.BACKGROUND)
    def Iallgather(self, sendbuf: Any, recvbuf: Any) -> Request:
        return _request(self._allgather(sendbuf, recvbuf, later=True))

    @mpi.collective("all_gather", mpi.UNEVEN | mpi.BACKGROUND)
    def Iallgatherv(self, sendbuf: Any, recvbuf: Any) -> Request:
        return _request(self._allgatherv(sendbuf, recvbuf, later=True))

    @mpi.collective("all_to_all_single", mpi.BACKGROUND)
    def Ialltoall(self, sendbuf: Any, recvbuf: Any) -> Request:
        return _request(self._alltoall(sendbuf, recvbuf, later=True))

    @mpi.collective("all_to_all", mpi.UNEVEN | mpi.BACKGROUND)
    def Ialltoallv(self, sendbuf: Any, recvbuf: Any) -> Request:
        return _request(self._alltoallv(sendbuf, recvbuf, read_blocks, later=True))

    @mpi.method("all_to_all")
    def Ialltoallw(self, sendbuf: Any, recvbuf: Any) -> Request:
        return _request(self._alltoallv(sendbuf, recvbuf, read_typed_blocks, later=True))

    @mpi.collective("reduce", mpi.BACKGROUND)
    def Ireduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0) -> Request:
        return _request(self._reduce(sendbuf, recvbuf, op, self._root(root), later=True))

    @mpi.collective("all_reduce", mpi.BACKGROUND)
    def Iallreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Request:
        return _request(self._reduce(sendbuf, recvbuf, op, None, later=True))

    @mpi.collective("reduce_scatter_tensor", mpi.BACKGROUND)
    def Ireduce_scatter_block(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Request:
        return _request(self._reduce_scatter_block(sendbuf, recvbuf, op, later=True))

    @mpi.method("reduce_scatter")
    def Ireduce_scatter(
        self, sendbuf: Any, recvbuf: Any, recvcounts: Sequence[int] | None = None, op: Op = SUM
    ) -> Request:
        return _request(self._reduce_scatter(sendbuf, recvbuf, recvcounts, op, later=True))

    @mpi.collective("scan", mpi.BACKGROUND)
    def Iscan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Request:
        return _request(self._scan(self._group.scan, sendbuf, recvbuf, op, later=True))

    @mpi.collective("exscan", mpi.BACKGROUND)
    def Iexscan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM) -> Request:
        return _request(self._scan(self._group.exscan, sendbuf, recvbuf, op, later=True))

    barrier = Barrier
