import numpy as np
import pytest

import pyc10d
from pyc10d import DistError, MismatchError, ReduceOp
from support.jobs import attempt, run
from support.samples import assert_same, sample

SCANS = {"scan": 1, "exscan": 0}  # whether a rank's own input counts


@pytest.mark.parametrize("size", [1, 2, 5])
def test_each_rank_gets_its_prefix(size, transport):
    def body(rank, size):
        for name, own in SCANS.items():
            scan = getattr(pyc10d, name)
            for count in (0, 1, 500, 150_001):
                inputs = [sample(each, count, "i4") for each in range(size)]
                for op, ufunc in [(ReduceOp.SUM, np.add), (ReduceOp.MAX, np.maximum)]:
                    prefixes = [np.full(count, 7, "i4"), *ufunc.accumulate(inputs, dtype="i4")]
                    for algorithm in ("auto", "recursive_doubling", "direct"):
                        x, y = inputs[rank].copy(), np.full(count, 7, "i4")
                        strided = np.full(2 * count, 7, "i4")[::2]
                        work = scan(strided, x, op, async_op=True, algorithm=algorithm)
                        scan(y, x, op, algorithm=algorithm)
                        assert_same(x, inputs[rank])
                        scan(x, x, op, algorithm=algorithm)
                        assert_same(y, prefixes[rank + own])
                        assert_same(work.result()[0], y)
                        assert_same(x, y if rank + own else inputs[0])

            # A half type is rounded once, and under "ordered" as NumPy would.
            halves = np.array([2048] + [1] * (size - 1), "f2")
            for algorithm, kept in [("auto", "f4"), ("ordered", "f2")]:
                scan(y := np.zeros(1, "f2"), halves[rank : rank + 1], algorithm=algorithm)
                assert y[0] == [0, *np.cumsum(halves, dtype=kept).astype("f2")][rank + own]

            with pytest.raises(ValueError, match="output must have 2 elements"):
                scan(np.zeros(3), np.zeros(2))
            with pytest.raises(ValueError, match=f"{name} has no ReduceOp.AVG"):
                scan(np.zeros(2), np.zeros(2), ReduceOp.AVG)

    run(body, size, transport)


def test_a_custom_op_goes_from_left_to_right(transport):
    def body(rank, size):
        matrices = [np.array([[1, each + 1], [each, 1]]) for each in range(size)]
        products = [np.eye(2, dtype=int)]
        for matrix in matrices:
            products.append(products[-1] @ matrix)
        for name, own in SCANS.items():
            scan, y = getattr(pyc10d.group.WORLD, name), np.eye(2, dtype=int)
            scan(y, matrices[rank], ReduceOp.custom(np.matmul), async_op=True).wait()
            assert_same(y, products[rank + own])
            x = np.full(300_000, rank + 1)
            scan(x, x, ReduceOp.custom(lambda a, b: 10 * a + b, data_parallel=True))
            assert (x == int("123"[: rank + own] or 1)).all()
            with pytest.raises(DistError, match="failed on rank 1: ZeroDivisionError"):
                scan(y, y, ReduceOp.custom(lambda a, b: 1 / 0))

    run(body, 3, transport)


def test_every_rank_hears_of_a_mismatch(transport):
    def body(rank, size):
        (pyc10d.exscan if rank == 2 else pyc10d.scan)(np.zeros(3), np.ones(3))

    for outcome in attempt(body, 3, transport):
        assert isinstance(outcome.error, MismatchError) and "exscan(op=SUM" in str(outcome.error)
