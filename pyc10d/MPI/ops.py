"""Reduction ops, on objects and on buffers."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from pyc10d._native import Array, label_for, mpi
from pyc10d.MPI import messages
from pyc10d.MPI.constants import ERR_OP
from pyc10d.MPI.datatypes import Datatype
from pyc10d.MPI.exceptions import MPIError
from pyc10d.MPI.handles import Handle
from pyc10d.reduce_op import ReduceOp

Combine = Callable[[Any, Any], Any]
_NO_KERNEL = 127


class _Definition(NamedTuple):
    name: str | None  # None for a user's
    on_objects: Combine
    kinds: str = ""  # NumPy's kinds of dtype, for which it is defined
    on_arrays: Any = None  # for a user's, the function with MPI's three parameters
    kernel: ReduceOp | None = None
    is_commutative: bool = True

    def kernel_for(self, dtype: np.dtype[Any]) -> ReduceOp | None:
        fits = dtype.kind == "b" if "b" in self.kinds else dtype.kind in self.kinds
        return self.kernel if fits else None

    def kernel_on_truth_values(self, dtype: np.dtype[Any]) -> ReduceOp | None:
        """A logical op on integers is a bitwise one, once they are all 0 or 1."""
        return self.kernel if "b" in self.kinds and dtype.kind in "iu" else None

    def code_for(self, dtype: np.dtype[Any] | None) -> int:
        if dtype is not None and (kernel := self.kernel_on_truth_values(dtype)):
            return kernel.value | mpi.ON_TRUTH_VALUES
        return (
            kernel.value if dtype is not None and (kernel := self.kernel_for(dtype)) else _NO_KERNEL
        )


class Op(Handle):
    """A reduction. Calling it combines two objects."""

    _kernels = b""  # for the fast path: the core's op, by the core's dtype

    @property
    def _definition(self) -> _Definition:
        if self._target is None:
            raise MPIError(ERR_OP, "the op is OP_NULL, or has been freed")
        definition: _Definition = self._target
        return definition

    def _constant_name(self) -> str | None:
        return self._definition.name if self else "OP_NULL"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.is_predefined:
            return super().__reduce__()
        return Op.Create, (self._definition.on_arrays, self.Is_commutative())

    def __call__(self, x: Any, y: Any) -> Any:
        if self._target is None:
            raise ValueError("OP_NULL cannot be called")
        return self._target.on_objects(x, y)

    @classmethod
    def Create(cls, function: Callable[[Any, Any, Any], Any], commute: bool = False) -> Self:
        """`function(left, right, datatype)` puts its result in the buffer `right`. For objects it
        gets no datatype, and returns the result. Ranks are always combined in their order.
        """
        if not callable(function):
            raise TypeError(f"function must be callable, not {function!r}")
        return cls._of(
            _Definition(None, lambda x, y: function(x, y, None), "", function, None, bool(commute))
        )

    def Free(self) -> None:
        if self.is_predefined:
            raise MPIError(ERR_OP, f"{self!r} is predefined, and cannot be freed")
        super().Free()

    def Is_commutative(self) -> bool:
        return self._definition.is_commutative

    def Reduce_local(self, inbuf: Any, inoutbuf: Any) -> None:
        left, right, datatype = operands(inbuf, inoutbuf)
        right[...] = self._function_for(datatype)(left, right)

    is_commutative = property(Is_commutative)

    @property
    def is_predefined(self) -> bool:
        return self._constant_name() is not None

    def _function_for(self, datatype: Datatype) -> Combine:
        name, _, kinds, function, *_ = self._definition
        values = datatype._layout.values
        if name is not None and values.kind not in kinds:
            raise MPIError(ERR_OP, f"{self!r} is not defined for {datatype!r}")

        def combine(left: Array, right: Array) -> Array:
            if name is not None:
                with np.errstate(all="ignore"):
                    result = function(left.view(values), right.view(values))
                return np.asarray(result, values).view(left.dtype)
            function(messages.buffer(left), messages.buffer(right), datatype)
            return right

        combine.__name__ = name or "Op.Create"  # ranks must agree on it
        return combine

    def _native(self, datatype: Datatype) -> ReduceOp:
        if (kernel := self._definition.kernel_for(datatype._layout.dtype)) is not None:
            return kernel
        return ReduceOp.custom(self._function_for(datatype), data_parallel=self.is_predefined)


def label(op: object, root: int | None, datatype: Datatype | None = None) -> bytes:
    """What the ranks must agree on, in a reduction that gathers its operands."""
    text = (op._target.name if isinstance(op, Op) else None) or "function"
    if root is not None:
        text += f" {root}"
    return label_for(text if datatype is None else f"{text} {datatype._layout.name}")


def check_operands(sent: Datatype, received: Datatype, count: int, expected: int) -> None:
    if sent != received:
        raise ValueError(f"a reduction needs one datatype, but has {sent!r} and {received!r}")
    if count != expected:
        raise ValueError(f"the send buffer has {count} elements, where {expected} are needed")


def operands(sendbuf: Any, recvbuf: Any) -> tuple[Array, Array, Datatype]:
    """The input, which in place is the very output, then the output and the datatype."""
    output, datatype = messages.read(recvbuf, True)
    if messages.is_in_place(sendbuf):
        return output, output, datatype
    source, sent = messages.read(sendbuf, False)
    check_operands(sent, datatype, source.size, output.size)
    return source, output, datatype


def _define(*fields: Any, **named: Any) -> Op:
    made = Op._of(definition := _Definition(*fields, **named))
    made._kernels = bytes(map(definition.code_for, mpi.DTYPES))
    return made


def _logical(name: str, on_bools: Combine, on_arrays: Any, kernel: ReduceOp) -> Op:
    return _define(name, lambda x, y: on_bools(bool(x), bool(y)), "biu", on_arrays, kernel)


def _location(name: str, beats: Combine) -> Op:
    """Among equal values the lowest index wins."""

    def on_objects(left: Any, right: Any) -> tuple[Any, Any]:
        (x, i), (y, j) = left, right
        return (y, j) if not beats(x, y) and (beats(y, x) or j < i) else (x, i)

    def on_arrays(left: Array, right: Array) -> Array:
        x, y = left["value"], right["value"]
        stays = ~(beats(y, x) | ((x == y) & (right["index"] < left["index"])))
        for field in ("value", "index"):  # NumPy takes long to match two structured dtypes
            np.copyto(right[field], left[field], where=stays)
        return right

    return _define(name, on_objects, "V", on_arrays)


OP_NULL = Op()
SUM = _define("SUM", operator.add, "iufc", np.add, ReduceOp.SUM)
PROD = _define("PROD", operator.mul, "iufc", np.multiply, ReduceOp.PRODUCT)
MIN = _define("MIN", min, "iuf", np.minimum, ReduceOp.MIN)
MAX = _define("MAX", max, "iuf", np.maximum, ReduceOp.MAX)
BAND = _define("BAND", operator.and_, "iu", np.bitwise_and, ReduceOp.BAND)
BOR = _define("BOR", operator.or_, "iu", np.bitwise_or, ReduceOp.BOR)
BXOR = _define("BXOR", operator.xor, "iu", np.bitwise_xor, ReduceOp.BXOR)
LAND = _logical("LAND", operator.and_, np.logical_and, ReduceOp.BAND)
LOR = _logical("LOR", operator.or_, np.logical_or, ReduceOp.BOR)
LXOR = _logical("LXOR", operator.xor, np.logical_xor, ReduceOp.BXOR)
MINLOC = _location("MINLOC", operator.lt)
MAXLOC = _location("MAXLOC", operator.gt)
REPLACE = _define("REPLACE", lambda _, y: y, is_commutative=False)
NO_OP = _define("NO_OP", lambda x, _: x, is_commutative=False)
