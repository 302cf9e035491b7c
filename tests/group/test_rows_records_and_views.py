"""One array in place of a list, custom ops on records, and views of the neighbours' arrays."""

import gc

import numpy as np
import pytest

import pyc10d
from pyc10d import DistError, MismatchError, ReduceOp
from support.jobs import held, run
from support.samples import assert_same


def test_an_array_stands_for_its_rows(transport):
    def body(rank, size):
        for shape in [(), (0,), (5,), (2, 40_000)]:
            table = np.arange(size * np.prod(shape), dtype=float).reshape(size, *shape)
            for make in (np.zeros_like, lambda x: np.zeros(x.shape, ">f8", order="F")):
                whole, own = make(table), table[rank, ...]
                assert pyc10d.all_gather(whole, own, async_op=True).result()[0] is whole
                assert (whole == table).all()
                pyc10d.gather(own, (whole := make(table)) if rank == 1 else None, dst=1)
                assert rank != 1 or (whole == table).all()
                pyc10d.scatter(part := np.zeros(shape), whole if rank == 1 else None, src=1)
                assert (part == own).all()
        pyc10d.reduce_scatter(part := np.zeros(()), np.arange(3.0), ReduceOp.custom(np.add))
        assert part == 3 * rank
        for rows in (2, 10**6):
            with pytest.raises(ValueError, match=f"per rank, 3 in all, but has {rows}"):
                pyc10d.all_gather(np.zeros((rows, 2)), np.zeros(2))
        with pytest.raises(ValueError, match="own block has 2 elements"):
            pyc10d.all_gather(np.zeros((3, 4)), np.zeros(2))

    run(body, 3, transport)


def test_custom_ops_on_records(transport):
    def least(left, right):
        return np.where(right["value"] < left["value"], right, left)

    def body(rank, size):
        for layout in ([("value", "f8"), ("rank", "i2")], [("value", ">f4"), ("rank", ">i8")]):
            dtype = np.dtype(layout, align=True)
            table = np.zeros((size, 6), dtype)
            table["value"] = np.random.default_rng(1).random((size, 6))
            table["rank"] = np.arange(size)[:, None]
            best = table[table["value"].argmin(axis=0), np.arange(6)]
            for data_parallel in (False, True):
                op = ReduceOp.custom(least, data_parallel=data_parallel)
                pyc10d.all_reduce(x := table[rank].copy(), op)
                pyc10d.reduce(y := table[rank].copy(), 1, op)
                pyc10d.reduce_scatter_tensor(part := np.zeros(2, dtype), table[rank], op)
                pyc10d.scan(prefix := np.zeros(6, dtype), table[rank], op)
                assert x.tolist() == best.tolist() and (rank != 1 or y.tolist() == best.tolist())
                assert part.tolist() == best[2 * rank : 2 * rank + 2].tolist()
                assert (prefix["rank"] == table["value"][: rank + 1].argmin(axis=0)).all()
        with pytest.raises(MismatchError):
            pyc10d.all_reduce(np.zeros(1, [("value" if rank else "other", "f8")]), op)

    run(body, 3, transport)


def test_views_of_the_neighbours_outlast_their_arrays(transport):
    def body(rank, size):
        before = held()[2]
        own = pyc10d.shared_empty((2000 * rank, 3), "i4")
        views = pyc10d.shared_views(own)
        assert [view.shape for view in views] == [(0, 3), (2000, 3), (4000, 3)]
        views[2][rank] = rank + 1
        columns = pyc10d.shared_views(own[1:, 2])
        assert_same(columns[2][:2], np.array([2, 3], "i4"))
        table = views[2]
        del own, views, columns
        if rank == 2:
            table = None
        gc.collect()
        pyc10d.barrier()
        assert rank == 2 or table[:3, 0].tolist() == [1, 2, 3]
        del table
        assert held()[2] == before

        first, second = pyc10d.shared_empty(3), pyc10d.shared_empty(3)
        with pytest.raises(MismatchError, match="different calls of shared_empty"):
            pyc10d.shared_views(first if rank else second)
        with pytest.raises(DistError, match="rank 1 is not in this group's shared memory"):
            pyc10d.shared_views(np.zeros(3) if rank == 1 else first)
        pyc10d.barrier()

    run(body, 3, transport)


def test_a_group_across_hosts_has_views_of_each_hosts_ranks(network):
    def body(rank, size):
        own = pyc10d.shared_empty(rank + 1, int)
        own[:] = rank
        views = [None if each is None else each.tolist() for each in pyc10d.shared_views(own)]
        pyc10d.barrier()
        pyc10d.all_reduce(own[:1])
        assert own[0] == 3
        return views

    first, second = [[0], None, [2, 2, 2]], [None, [1, 1], None]
    assert network.run(body, [0, 1, 0]) == [first, second, first]
