import numpy as np
import pytest

import pyc10d
from pyc10d import ReduceOp
from support.jobs import run, sum_of_ranks, sums_of_ranks


def read_only():
    array = np.ones(3)
    array.flags.writeable = False
    return array


def test_a_bad_argument_is_refused_and_the_group_stays_usable(transport):
    def body(rank, size):
        x = np.ones(3)
        for call, kind, words in [
            (lambda: pyc10d.all_reduce([1.0]), TypeError, "np.array"),
            (lambda: pyc10d.all_reduce([x, x]), TypeError, "all_reduce_coalesced"),
            (lambda: pyc10d.send({}, 1 - rank), TypeError, "send_object"),
            (lambda: pyc10d.all_reduce(x.astype(np.longdouble)), TypeError, "float64"),
            (lambda: pyc10d.all_reduce(1.0), TypeError, "np.array"),
            (lambda: pyc10d.all_reduce(np.float32(1)), TypeError, "np.array"),
            (lambda: pyc10d.all_reduce(np.array([None])), TypeError, "object"),
            (lambda: pyc10d.all_reduce(read_only()), ValueError, "read-only"),
            (lambda: pyc10d.all_reduce(x, "sum"), TypeError, "ReduceOp.SUM"),
            (lambda: pyc10d.all_reduce(x, ReduceOp.PREMUL_SUM), TypeError, "factor"),
            (lambda: pyc10d.all_reduce(x, algorithm="tree"), ValueError, "auto, ring"),
            (lambda: pyc10d.broadcast(x, 2), ValueError, "0 to 1"),
            (lambda: pyc10d.broadcast(x, -1), ValueError, "0 to 1"),
            (lambda: pyc10d.broadcast(x, 2**32), ValueError, "0 to 1"),
            (lambda: pyc10d.broadcast(x, 0.0), TypeError, "0 to 1"),
            (lambda: pyc10d.broadcast(x), TypeError, "src"),
            (lambda: pyc10d.all_reduce(x, group="world"), TypeError, "ProcessGroup"),
        ]:
            with pytest.raises(kind, match=words):
                call()
            assert (x == 1).all()
        return sum_of_ranks()

    assert run(body, 2, transport) == sums_of_ranks(2)


def test_calls_before_init_say_what_to_do():
    assert not pyc10d.is_initialized()
    for call in (pyc10d.get_rank, pyc10d.barrier, pyc10d.destroy_process_group):
        with pytest.raises(ValueError, match="init_process_group"):
            call()


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"backend": "nccl"}, ValueError, "nccl"),
        ({"transport": "udp"}, ValueError, "auto, shm, tcp"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"timeout": "5"}, TypeError, "timedelta"),
        ({"rank": 2, "world_size": 2}, ValueError, "less than"),
        ({"rank": "0", "world_size": 2}, TypeError, "integer"),
        ({"rank": 0, "world_size": 2}, ValueError, "MASTER_ADDR"),
        ({"rank": 1}, ValueError, "WORLD_SIZE"),
        ({"init_method": "tcp://localhost", "rank": 0, "world_size": 2}, ValueError, "HOST:PORT"),
    ],
)
def test_bad_arguments_to_init(arguments, kind, words):
    with pytest.raises(kind, match=words):
        pyc10d.init_process_group(**arguments)
    assert not pyc10d.is_initialized()
