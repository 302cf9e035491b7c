"""Whatever the layout of an array, elements pair up by index."""

import array as standard_array
import tracemalloc

import numpy as np
import pytest

import pyc10d
from pyc10d import ReduceOp
from support.jobs import run
from support.samples import assert_same

SHAPE = (6, 4)


def values(rank):
    return np.arange(24.0).reshape(SHAPE) * (rank + 1) + 100 * rank


class DLPackOnly:
    def __init__(self, array, device=1):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, lambda: (device, 0)


# Each gives a view, of SHAPE, into a flat array of 200 float64.
LAYOUTS = {
    "plain": lambda base: base[3:27].reshape(SHAPE),
    "columns": lambda base: base[:192].reshape(6, 32)[:, 1::8],
    "reversed": lambda base: base[3:27].reshape(SHAPE)[::-1, ::-1],
    "fortran": lambda base: base[3:27].reshape(4, 6).T,
    "unaligned": lambda base: base.view("u1")[3:195].view("f8").reshape(SHAPE),
    "swapped": lambda base: base[3:27].view(base.dtype.newbyteorder()).reshape(SHAPE),
    "field": lambda base: base.view("u1")[: 24 * 9].view("u1,f8")["f1"].reshape(SHAPE),
    "subclass": lambda base: base[3:27].reshape(SHAPE).view(np.recarray),
}


def exchange(rank, x, make, async_op):
    """Every kind of call, with `x` as an output and a view like it as the input."""
    total, other = values(0) + values(1), 1 - rank
    halves = [values(r)[3 * rank : 3 * rank + 3] for r in range(2)]
    options = {"async_op": async_op}
    yield pyc10d.all_reduce(x, **options), total
    yield pyc10d.broadcast(x, 1, **options), values(1)
    yield pyc10d.reduce(x, 1, **options), total if rank else values(0)
    yield pyc10d.all_reduce(x, ReduceOp.custom(np.add, True), **options), total
    yield (
        pyc10d.all_gather_into_tensor(x, make()[:3], **options),
        np.vstack([values(0)[:3], values(1)[:3]]),
    )
    yield (
        pyc10d.all_gather([x[:2], x[2:]], make()[: 2 + 2 * rank], **options),
        np.vstack([values(0)[:2], values(1)[:4]]),
    )
    yield pyc10d.reduce_scatter(x, [make(), make()], **options), total
    yield pyc10d.scatter(x, [make(), make()] if rank else None, 1, **options), values(1)
    yield pyc10d.all_to_all_single(x, make(), **options), np.vstack(halves)
    sent = pyc10d.isend(make(), other)
    yield pyc10d.irecv(x, other), values(other)
    sent.wait()


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("everywhere", [False, True])
def test_any_layout(everywhere, async_op, transport):
    def body(rank, size):
        for name in LAYOUTS:
            layout = LAYOUTS[name if everywhere or rank else "plain"]

            def make(base=None, layout=layout):
                view = layout(np.full(200, -1.0) if base is None else base)
                view[...] = values(rank)
                return view

            base = np.full(200, -1.0)
            x = make(base)
            pristine = base.copy()
            for step, (work, expected) in enumerate(exchange(rank, x, make, async_op)):
                assert work is None or work.wait()
                assert np.array_equal(x, expected), (name, step)
                x[...] = values(rank)
                assert base.tobytes() == pristine.tobytes(), "memory outside the view changed"

    run(body, 2, transport)


@pytest.mark.parametrize("count", [4, 200_000])
def test_inputs_and_outputs_may_overlap(count, transport):
    def body(rank, size):
        def fresh(r=rank):
            return np.arange((size + 1) * count) * (r + 1)

        whole = slice(size * count)
        for starts in ([0] * size, [1] * size, [r * count for r in range(size)], [count] * size):
            part, x = slice(starts[rank], starts[rank] + count), fresh()
            pyc10d.all_gather_into_tensor(x[whole], x[part])
            assert_same(
                x[whole], np.concatenate([fresh(r)[s : s + count] for r, s in enumerate(starts)])
            )
            x = fresh()
            pyc10d.reduce_scatter_tensor(x[part], x[whole])
            assert_same(x[part], sum(fresh(r)[whole] for r in range(size)).reshape(size, -1)[rank])
        for shift in (0, 1):
            x = fresh()
            pyc10d.all_to_all_single(x[shift:][whole], x[whole])
            expected = [fresh(r)[whole].reshape(size, -1)[rank] for r in range(size)]
            assert_same(x[shift:][whole], np.concatenate(expected))
        # A rank that passes one array for all blocks must not spoil those that it passes on.
        blocks = [np.zeros(count, int)] * size if rank == 1 else list(np.zeros((size, count), int))
        pyc10d.all_gather(blocks, fresh()[:count], algorithm="ring")
        assert rank == 1 or all((blocks[r] == fresh(r)[:count]).all() for r in range(size))

    run(body, 3, transport)


def test_other_kinds_of_array():
    def body(rank, size):
        scalar, numbers, lent = (
            np.array(rank + 1),
            standard_array.array("d", [rank + 1]),
            np.full(2, rank + 1),
        )
        for tensor in (scalar, numbers, DLPackOnly(lent)):
            pyc10d.all_reduce(tensor)
        text = bytearray(5) if rank else b"hello"
        pyc10d.broadcast(text, 0)
        assert (scalar, numbers[0], lent[1], text) == (3, 3, 3, b"hello")

        records = np.zeros(2, "U3,M8[s]")
        pyc10d.all_gather_into_tensor(records, np.array([(f"r{rank}", rank)], records.dtype))
        assert records["f0"].tolist() == ["r0", "r1"]
        rows = np.zeros((2, 3))
        pyc10d.all_gather_into_tensor(rows, np.broadcast_to(float(rank), 3))
        assert rows.tolist() == [[0] * 3, [1] * 3]

        repeated = np.lib.stride_tricks.as_strided(np.ones(1), (3,), (0,))
        for tensor, kind, words in [
            (DLPackOnly(lent, device=2), TypeError, "CPU"),
            ({"a": 1}, TypeError, "all_gather_object"),
            (np.array([{}]), TypeError, "all_gather_object"),
            (b"abc", ValueError, "read-only"),
            (repeated, ValueError, "repeats"),
        ]:
            with pytest.raises(kind, match=words):
                pyc10d.all_reduce(tensor)

    run(body, 2)


def test_contiguous_arrays_are_not_copied():
    def body(rank, size):
        whole, part = np.ones(2**21), np.ones(2**20)
        tracemalloc.start()
        pyc10d.all_reduce(whole, async_op=True).wait()
        pyc10d.all_gather_into_tensor(whole, whole.reshape(2, -1)[rank])
        pyc10d.reduce_scatter(part, list(whole.reshape(2, -1)))
        pyc10d.all_reduce_coalesced([whole, part])
        pyc10d.recv(part, 0) if rank else pyc10d.send(part, 1)
        return tracemalloc.get_traced_memory()[1]

    assert max(run(body, 2)) < 2**20
