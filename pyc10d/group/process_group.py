"""A set of ranks that make collective calls together."""

from pyc10d._native import Group, hot
from pyc10d._native.arrays import Operand
from pyc10d.reduce_op import ReduceOp


class ProcessGroup:
    """A set of ranks that make the same calls in the same order.

    `init_process_group` makes the default one. Ranks here count within the group.
    """

    def __init__(self, core: Group, rank: int) -> None:
        self._core, self._address, self._rank = core, core.address, rank

    def __repr__(self) -> str:
        return f"<ProcessGroup: rank {self._rank} of {self.size()}>"

    def rank(self) -> int:
        """This process's rank in the group."""
        return self._rank

    def size(self) -> int:
        """The number of ranks."""
        return self._core.size

    def all_reduce(
        self, tensor: object, op: ReduceOp = ReduceOp.SUM, *, algorithm: str = "auto"
    ) -> None:
        """Replaces the tensor, on every rank, with the reduction of all ranks' tensors."""
        if hot.all_reduce(self._address, tensor, op, algorithm):
            return
        try:
            operand = Operand(tensor, is_written=True)
            call = self._core.call("all_reduce", operand, algorithm, op=op)
        except Exception:
            self._core.refuse("all_reduce")
            raise
        self._core.run(call)
        operand.write_back()

    def broadcast(self, tensor: object, src: int | None, *, algorithm: str = "auto") -> None:
        """Copies rank `src`'s tensor into the tensor of every other rank."""
        if hot.broadcast(self._address, tensor, src, algorithm):
            return
        try:
            root = self._core.checked_root(src)
            operand = Operand(tensor, is_written=root != self._rank)
            call = self._core.call("broadcast", operand, algorithm, root=root)
        except Exception:
            self._core.refuse("broadcast")
            raise
        self._core.run(call)
        operand.write_back()

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        hot.barrier(self._address)
