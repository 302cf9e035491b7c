"""DLPack producers, masked arrays and pyc10d's tensors, in every call that takes an array."""

import contextlib
import ctypes
import weakref

import ml_dtypes
import numpy as np
import pytest

import pyc10d
from pyc10d import ReduceOp, parallel
from pyc10d._native import dlpack
from pyc10d.tensor import Tensor
from support.jobs import await_file, run


def receive(x, source, **options):
    other = 1 - pyc10d.get_rank()
    sent = pyc10d.isend(source, other)
    work = (pyc10d.irecv if options.get("async_op") else pyc10d.recv)(x, other)
    sent.wait()
    return work


def if_root(blocks):
    return blocks if pyc10d.get_rank() == 1 else None


# On rank 1 of two, each writes four elements to `x`. Some read four from `source`.
IN_PLACE = {
    "all_reduce": lambda x, source, **options: pyc10d.all_reduce(x, **options),
    "custom": lambda x, source, **options: pyc10d.all_reduce(x, ReduceOp.custom(np.add), **options),
    "coalesced": lambda x, source, **options: pyc10d.all_reduce_coalesced([x, source], **options),
    "planned": lambda x, source, **options: pyc10d.plan_all_reduce(x)(**options),
    "reduce": lambda x, source, **options: pyc10d.reduce(x, 1, **options),
    "broadcast": lambda x, source, **options: pyc10d.broadcast(x, 0, **options),
}
FROM_SOURCE = {
    "all_gather": lambda x, source, **options: pyc10d.all_gather(
        [x, np.zeros(4)], source, **options
    ),
    "all_gather_into_tensor": lambda x, source, **options: pyc10d.all_gather_into_tensor(
        x, source[:2], **options
    ),
    "gather": lambda x, source, **options: pyc10d.gather(
        source, if_root([x, np.zeros(4)]), 1, **options
    ),
    "scatter": lambda x, source, **options: pyc10d.scatter(x, if_root([source] * 2), 1, **options),
    "reduce_scatter": lambda x, source, **options: pyc10d.reduce_scatter(
        x, [source] * 2, **options
    ),
    "all_to_all": lambda x, source, **options: pyc10d.all_to_all(
        [x, np.zeros(4)], [source] * 2, **options
    ),
    "all_to_all_single": pyc10d.all_to_all_single,
    "recv": receive,
}
PYTREES = {
    "average": lambda x, source: parallel.average({"a": [x]}),
    "parallel.broadcast": lambda x, source: parallel.broadcast({"a": [x]}),
}
CALLS = IN_PLACE | FROM_SOURCE | PYTREES


def values(rank):
    return np.arange(4.0) + 10 * (rank + 1)


class Producer:
    """Has nothing but DLPack, in the newest form that this NumPy exports."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()


class FlaggedProducer(Producer):
    """Exports DLPack 1 whatever NumPy can, with no strides and with an offset."""

    def __init__(self, array, flags=0, code=2, major=1):
        super().__init__(array)
        shape = (ctypes.c_int64 * array.ndim)(*array.shape)
        tensor = dlpack.DLTensor(
            array.ctypes.data - 64, (1, 0), array.ndim, code, 8 * array.itemsize, 1, shape, None, 64
        )
        self._managed = dlpack.DLManagedTensorVersioned(major, 0, None, None, flags, tensor)

    def __dlpack__(self, *, max_version):
        kind = ctypes.PYFUNCTYPE(
            ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
        )
        make = kind(("PyCapsule_New", ctypes.pythonapi))
        return make(ctypes.addressof(self._managed), b"dltensor_versioned", None)


@pytest.mark.parametrize("wrap", [Producer, OldProducer, FlaggedProducer, Tensor])
def test_a_destination_gets_what_a_plain_array_gets(wrap):
    def body(rank, size):
        for name, call in CALLS.items():
            plain, wrapped = values(rank), values(rank)
            call(plain, -values(rank))
            call(wrap(wrapped), -values(rank))
            assert wrapped.tolist() == plain.tolist(), name
            assert rank == 0 or plain.tolist() != values(rank).tolist(), name

    run(body, 2)


@pytest.mark.parametrize("wrap", [Producer, OldProducer])
def test_dlpack_keeps_layout_and_dtype_and_frees_the_export(wrap):
    for dtype in ("?", "i1", "u2", "i8", "f2", "f4", "c16"):
        whole = np.arange(24).reshape(4, 6).astype(dtype)
        for part in (whole, whole.T, whole[::-1, 1::2], whole[2, 3, ...], whole[:0]):
            view = dlpack.view_of(wrap(part))
            assert view.dtype == dtype and view.shape == part.shape and (view == part).all()
            assert view.flags.writeable and np.shares_memory(view, whole) == bool(part.size)
    array = np.ones(3)
    view, alive = dlpack.view_of(wrap(array)), weakref.ref(array)
    del array
    assert alive() is not None
    del view
    assert alive() is None


def test_dlpack_flags_and_types_are_honoured():
    def body(rank, size):
        for flag in (1, 2):  # read-only, and a copy
            source, gathered = FlaggedProducer(values(rank), flag), np.zeros(8)
            pyc10d.all_gather_into_tensor(gathered, source)
            assert gathered.tolist() == [*values(0), *values(1)]
            with pytest.raises(ValueError, match="read-only"):
                pyc10d.all_reduce(source)
        halves = values(rank).astype(ml_dtypes.bfloat16)
        pyc10d.all_reduce(FlaggedProducer(halves, code=4))
        assert halves.astype(float).tolist() == [30, 32, 34, 36]
        for odd in ({"code": 3}, {"major": 2}):
            with pytest.raises(TypeError, match="DLPack"):
                pyc10d.all_reduce(FlaggedProducer(values(rank), **odd))

    run(body, 2)


def test_a_masked_array_is_refused_on_either_side():
    def body(rank, size):
        masked = np.ma.array(values(rank), mask=[False, True, False, False])
        for name in CALLS.keys() - {"recv", "gather", "scatter"}:
            with pytest.raises(TypeError, match="mask"):
                CALLS[name](masked, values(rank))
            if name in FROM_SOURCE:
                with pytest.raises(TypeError, match="mask"):
                    CALLS[name](values(rank), masked)
        for call in (pyc10d.send, pyc10d.isend, pyc10d.recv, pyc10d.irecv):
            with pytest.raises(TypeError, match="mask"):
                call(masked, 1 - rank)
        with pytest.raises(TypeError, match="mask"):
            pyc10d.gather(masked, if_root([values(0), values(0)]), 1)
        with pytest.raises(TypeError, match="mask"):
            pyc10d.scatter(masked, if_root([values(0), values(0)]), 1)
        pyc10d.broadcast_object_list(carried := [masked], 0)
        assert carried[0].tolist() == [10, None, 12, 13]

    run(body, 2)


def loss_that_saves(x):
    return (Tensor(np.ones(4), requires_grad=True) * x).sum()


def expecting_a_change(rank):
    """Rank 0 is not written to by every call."""
    if rank == 0:
        return contextlib.suppress(RuntimeError)
    return pytest.raises(RuntimeError, match="changed in place")


def test_a_call_changes_the_tensors_that_it_writes_and_no_others():
    def body(rank, size):
        for name, call in CALLS.items():
            x, source = Tensor(values(rank)), Tensor(values(rank))
            written, read = loss_that_saves(x), loss_that_saves(source)
            call(x[:], source)
            with expecting_a_change(rank):
                written.backward()
            if name != "coalesced":
                read.backward()

    run(body, 2)


def test_a_tensor_that_is_saved_during_a_call_is_changed_by_it(tmp_path):
    def body(rank, size):
        for name, call in (IN_PLACE | FROM_SOURCE).items():
            if name == "scatter":  # its root waits for nobody
                continue
            if rank == 0:
                await_file(tmp_path / name)
            x = Tensor(values(rank))
            work = call(x, values(rank), async_op=True)
            loss = loss_that_saves(x)
            (tmp_path / name).touch()
            work.wait()
            with expecting_a_change(rank):
                loss.backward()

    run(body, 2)
