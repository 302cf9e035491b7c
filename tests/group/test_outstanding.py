"""Many transfers, tags and works at once."""

import time
import weakref

import numpy as np
import pytest

import pyc10d
from support.jobs import run


@pytest.mark.parametrize("count", [2000, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("receives_first", [False, True])
def test_many_tags_match_in_the_opposite_order(count, receives_first):
    def body(rank, size):
        cells, start = np.arange(count).reshape(-1, 1) * rank, time.process_time()
        if receives_first == (rank == 1):
            pyc10d.barrier()
        if rank:
            works = [pyc10d.isend(cells[tag], 0, tag=tag) for tag in range(count)]
        else:
            works = [pyc10d.irecv(cells[tag], 1, tag=tag) for tag in reversed(range(count))]
        if receives_first != (rank == 1):
            pyc10d.barrier()
        for work in works:
            work.wait()
        assert np.array_equal(cells[:, 0], range(count))
        assert time.process_time() - start < 20  # a search per transfer would take minutes

    run(body, 2)


def test_dropped_works_let_go_of_their_arrays_behind_one_that_is_pending():
    def body(rank, size):
        pending, arrays = pyc10d.irecv(np.zeros(1), 0), []
        for _ in range(3000):
            pyc10d.all_reduce(x := np.ones(1), async_op=True)
            arrays.append(weakref.ref(x))
            pyc10d.barrier()
        assert sum(each() is not None for each in arrays) < 20 and not pending.is_completed()

    run(body, 1)
