"""A communicator's collectives on objects, made of the group's own.

A reduction gathers the objects and combines them locally. It brackets them as mpi4py's tree does,
so sums of floats round in the same way.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pyc10d import _pickling
from pyc10d._native import FOR_OBJECTS, Array, mpi
from pyc10d.group.communicator import Caller
from pyc10d.MPI.base import CommBase
from pyc10d.MPI.ops import PROD, SUM, Combine, Op, label
from pyc10d.MPI.requests import pickled, unpickle

_IMMUTABLE = frozenset([type(None), bool, int, float, complex, str, bytes])
# Below 2**53, a float64 holds any of these exactly.
_NUMBERS = (None, float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_)
_NUMBER_CODES = {kind: float(code) for code, kind in enumerate(_NUMBERS)}
_NO_NUMBER = np.zeros(2)
# From here on, gathering every rank's array would cost more than a second call does.
_LARGE_ARRAY_BYTES = 16 << 10


class _LargeArray(NamedTuple):
    """Stands in for an array that may be reduced as a buffer."""

    shape: tuple[int, ...]
    dtype: str


def _stand_in(obj: Any, op: object) -> _LargeArray | None:
    if obj.nbytes < _LARGE_ARRAY_BYTES or obj.dtype.char not in "ilfdFD" or not obj.dtype.isnative:
        return None
    return _LargeArray(obj.shape, obj.dtype.str) if op in (SUM, PROD) else None


def _copy(obj: Any) -> Any:
    if type(obj) in _IMMUTABLE:
        return obj
    pickled, *arrays = _pickling.pack_buffers(obj)
    return _pickling.unpack([pickled, *map(bytearray, arrays)])


def _fold(combine: Combine, items: list[Any]) -> Any:
    """Neighbours in pairs, then the pairs in pairs, and so on."""
    while len(items) > 2:
        items = [*map(combine, items[::2], items[1::2]), *items[len(items) & ~1 :]]
    return combine(*items) if len(items) == 2 else items[0]


def _fold_before(combine: Combine, items: list[Any], rank: int, *own: Any) -> Any:
    """Combines the lower ranks in runs of 1, 2, 4, ..., from the nearest outwards."""
    result = list(own)
    while rank:
        start = rank & (rank - 1)
        result = [_fold(combine, [_fold(combine, items[start:rank]), *result])]
        rank = start
    return result[0] if result else None


def _function_of(op: Any) -> Combine:
    function: Combine = op._definition.on_objects if isinstance(op, Op) else op
    if not callable(function):
        raise TypeError(f"op must be an MPI.Op or a function of two objects, not {op!r}")
    return function


def one_each(objects: Iterable[Any] | None, count: int) -> list[Any]:
    listed = [None] * count if objects is None else list(objects)
    if len(listed) != count:
        raise ValueError(f"sendobj must have {count} items, one for each rank, not {len(listed)}")
    return listed


class ObjectsBase(CommBase):
    def _collect(self, obj: object) -> list[Any]:
        objects = [None] * self.size
        self._group.all_gather_object(objects, obj)
        return objects

    def _collect_numbers(self, obj: Any, op: Any, root: int | None = None) -> list[Any] | None:
        """Most operands are numbers, which need no pickle. None unless every rank has one.

        The call also checks that the ranks agree on the op and the root.
        """
        code = _NUMBER_CODES.get(type(obj))
        own = np.array((code, float(obj))) if code and -(2.0**53) < obj < 2.0**53 else _NO_NUMBER
        table = np.empty((self.size, 2))
        self._core.call(
            "all_gather_into_tensor", table, own, intent=FOR_OBJECTS, label=label(op, root)
        )
        numbers = []
        for code, value in table.tolist():
            if (kind := _NUMBERS[int(code)]) is None:
                return None
            numbers.append(kind(value))
        return numbers

    def _reduce_objects(self, obj: Any, op: Any, root: int | None) -> Any:
        combine = _function_of(op)
        objects = self._collect_numbers(obj, op, root) or self._collect_operands(obj, op, root)
        return _fold(combine, objects) if root is None or root == self.rank else None

    def _collect_operands(self, obj: Any, op: Any, root: int | None) -> list[Any]:
        """Large arrays of one shape come back as their reduction alone."""
        if root is not None and op not in (SUM, PROD):
            return self.gather(obj, root) or []
        large = _stand_in(obj, op) if type(obj) is np.ndarray else None
        objects = self._collect(large or obj)
        if _LargeArray not in map(type, objects):
            return objects
        if any(type(each) is not _LargeArray or each != large for each in objects):
            return self._collect(obj)
        total, native = obj.copy(), op._definition.kernel
        if root is None:
            self._group.all_reduce(total, native)
        else:
            self._group.reduce(total, root, native)
        return [total]

    @mpi.method("broadcast")
    def bcast(self, obj: Any, root: int = 0) -> Any:
        """The root gets a copy too."""
        root, box = self._root(root), [obj]
        self._group.broadcast_object_list(box, root)
        return _copy(obj) if root == self.rank else box[0]

    @mpi.method("gather")
    def gather(self, sendobj: Any, root: int = 0) -> list[Any] | None:
        root = self._root(root)
        objects = [None] * self.size if root == self.rank else None
        self._group.gather_object(sendobj, objects, root)
        return objects

    @mpi.method("scatter")
    def scatter(self, sendobj: Sequence[Any] | None, root: int = 0) -> Any:
        root, box = self._root(root), [None]
        objects = one_each(sendobj, self.size) if root == self.rank else None
        self._group.scatter_object_list(box, objects, root)
        return box[0]

    @mpi.method("all_gather")
    def allgather(self, sendobj: Any) -> list[Any]:
        return self._collect(sendobj)

    @mpi.method("all_to_all")
    def alltoall(self, sendobj: Sequence[Any] | None) -> list[Any]:
        outgoing = [pickled(each) for each in one_each(sendobj, self.size)]

        def routine(call: Caller) -> list[Array]:
            sizes = np.empty(self.size, np.int64)
            call("all_to_all_single", sizes, np.array(list(map(len, outgoing)), np.int64))
            incoming = [np.empty(size, np.uint8) for size in sizes]
            call("all_to_all", incoming, outgoing)
            return incoming

        return list(map(unpickle, self._core.run("all_to_all", routine, FOR_OBJECTS)))

    @mpi.method("all_gather")
    def reduce(self, sendobj: Any, op: Op | Combine = SUM, root: int = 0) -> Any:
        return self._reduce_objects(sendobj, op, self._root(root))

    @mpi.method("all_gather")
    def allreduce(self, sendobj: Any, op: Op | Combine = SUM) -> Any:
        return self._reduce_objects(sendobj, op, None)

    @mpi.method("all_gather")
    def scan(self, sendobj: Any, op: Op | Combine = SUM) -> Any:
        combine = _function_of(op)
        objects = self._collect_numbers(sendobj, op) or self._collect(sendobj)
        return _fold_before(combine, objects, self.rank, objects[self.rank])

    @mpi.method("all_gather")
    def exscan(self, sendobj: Any, op: Op | Combine = SUM) -> Any:
        combine = _function_of(op)
        objects = self._collect_numbers(sendobj, op) or self._collect(sendobj)
        return _fold_before(combine, objects, self.rank)
