"""A group of the core, and the checked path into its collectives."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from pyc10d._native._core import ffi, lib
from pyc10d._native.arrays import Operand
from pyc10d._native.node import Node
from pyc10d._native.status import check
from pyc10d.reduce_op import ReduceOp


def _names(name_of: Callable[[int], object], count: int) -> dict[str, int]:
    return {ffi.string(name_of(code)).decode(): code for code in range(count)}


_COLLECTIVES = _names(lib.pyc_collective_name, lib.PYC_COLLECTIVE_COUNT)
_ALGORITHMS = {
    collective: {
        name: algorithm
        for name, algorithm in _names(lib.pyc_algorithm_name, lib.PYC_ALGORITHM_COUNT).items()
        if lib.pyc_collective_has_algorithm(code, algorithm)
    }
    for collective, code in _COLLECTIVES.items()
}


def _algorithm_code(collective: str, algorithm: object) -> int:
    choices = _ALGORITHMS[collective]
    if not isinstance(algorithm, str) or algorithm not in choices:
        raise ValueError(
            f"{collective} has no algorithm {algorithm!r}; choose one of {', '.join(choices)}"
        )
    return choices[algorithm]


def _set_op(call: Any, op: object, operand: Operand) -> None:
    op = ReduceOp(op)
    if op is ReduceOp.PREMUL_SUM:
        raise TypeError("ReduceOp.PREMUL_SUM needs a factor: pass ReduceOp.PREMUL_SUM(factor)")
    if operand.is_opaque:
        raise TypeError(f"{op!r} is not defined for {operand.dtype}; convert to a numeric dtype")
    call.op, call.factor = op.value, op.factor or 0.0


class Group:
    def __init__(
        self, node: Node, group_id: int, members: Sequence[int], timeout_s: float, crowded: bool
    ) -> None:
        self.size = len(members)
        listed = ffi.new("int32_t[]", list(members))
        options = ffi.new("pyc_group_options *")
        options.id, options.members, options.size = group_id, listed, self.size
        options.timeout_ns, options.crowded = max(1, int(timeout_s * 1e9)), crowded
        created = ffi.new("pyc_group **")
        check(lib.pyc_group_create(node.pointer, options, created))
        self._pointer = ffi.gc(created[0], lib.pyc_group_free)
        self.address = int(ffi.cast("uintptr_t", self._pointer))
        self.uses_shared_memory = bool(lib.pyc_group_uses_shared_memory(self._pointer))

    def close(self) -> None:
        check(lib.pyc_group_close(self._pointer))

    def refuse(self, collective: str) -> None:
        """Counts a call that failed its checks, so that ranks which went ahead with it are told."""
        check(lib.pyc_group_refuse(self._pointer, _COLLECTIVES[collective]))

    def checked_root(self, root: Any) -> int:
        if isinstance(root, bool) or not hasattr(root, "__index__"):
            raise TypeError(f"src must be a rank from 0 to {self.size - 1}, not {root!r}")
        if not 0 <= operator.index(root) < self.size:
            raise ValueError(f"src must be a rank from 0 to {self.size - 1}, not {root}")
        return operator.index(root)

    def call(
        self, collective: str, operand: Operand, algorithm: object, op: object = None, root: int = 0
    ) -> Any:
        """Checks the arguments, and returns what `run` takes."""
        call = ffi.new("pyc_call *")
        call.collective, call.root = _COLLECTIVES[collective], root
        call.algorithm = _algorithm_code(collective, algorithm)
        call.data, call.count = operand.pointer, operand.count
        call.dtype, call.type_label = operand.code, operand.label
        if collective == "all_reduce":
            _set_op(call, op, operand)
        return call

    def run(self, call: Any) -> None:
        check(lib.pyc_group_call(self._pointer, call))
