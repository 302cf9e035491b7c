import time

import numpy as np
import pytest

import pyc10d
from support.jobs import run
from support.samples import BROADCAST_ALGORITHMS, DTYPES, assert_same, sample


@pytest.mark.parametrize("size", [1, 2, 3, pytest.param(5, marks=pytest.mark.slow)])
def test_broadcast_from_every_root(size, transport):
    def body(rank, size):
        for count in (0, 1, 63, 4096, 4097, 70_001, 2**18, 2**18 + 1, 3_000_001):
            for root in range(size):
                for algorithm in BROADCAST_ALGORITHMS:
                    array = sample(rank, count, "u1")
                    pyc10d.broadcast(array, root, algorithm=algorithm)
                    assert_same(array, sample(root, count, "u1"), count, root, algorithm)

    run(body, size, transport)


def test_broadcast_of_every_dtype(transport):
    def body(rank, size):
        for dtype in DTYPES:
            array = sample(rank, 37, dtype)
            pyc10d.broadcast(array, src=1)
            assert_same(array, sample(1, 37, dtype), dtype)
        for dtype in ("U5", "S3", "M8[s]", "m8[ms]", "g", [("a", "i2"), ("b", ">f8")]):
            array = (np.arange(9) + 10 * rank).astype(dtype)
            pyc10d.broadcast(array, src=1)
            assert_same(array, (np.arange(9) + 10).astype(dtype), dtype)

    run(body, 2, transport)


def test_a_root_may_overwrite_its_array_as_soon_as_the_call_returns(transport):
    def body(rank, size):
        for count in (2, 50_000):
            array = np.zeros(count, np.int64)
            for turn in range(300):
                root = turn // 40 % size
                array[:] = turn if rank == root else -1
                pyc10d.broadcast(array, root)
                assert (array == turn).all()

    run(body, 3, transport)


@pytest.mark.parametrize("size", [1, 2, 5])
def test_nobody_leaves_a_barrier_before_all_have_come(size, transport, tmp_path):
    def body(rank, size):
        for late in range(size):
            if rank == late:
                time.sleep(0.03)
            (tmp_path / f"{late}-{rank}").touch()
            pyc10d.barrier()
            assert len(list(tmp_path.glob(f"{late}-*"))) == size

    run(body, size, transport)
