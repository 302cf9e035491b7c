"""What an error says of the peer and of its group, and what a failed call leaves behind."""

import pickle
import time

import numpy as np
import pytest

import pyc10d
from pyc10d.tensor import Tensor
from support.calls import Wire
from support.jobs import run

BLOCKING = {
    "send": (lambda rank: pyc10d.send(np.ones(1 << 17), 1 - rank, tag=70 + rank), "tag=7{}"),
    "recv": (lambda rank: pyc10d.recv(np.ones(1), 1 - rank, tag=80 + rank), "tag=8{}"),
    "all_reduce": (lambda rank: pyc10d.all_reduce(np.ones(5)), "all_reduce"),
}


@pytest.mark.parametrize(
    "names", [("send", "send"), ("send", "recv"), ("recv", "all_reduce")], ids="-".join
)
def test_a_timeout_says_what_the_peer_is_blocked_in(names):
    def body(rank, size):
        with pytest.raises(pyc10d.DistTimeoutError, match="is blocked in") as caught:
            BLOCKING[names[rank]][0](rank)
        assert not caught.value.group_survived
        for each, name in enumerate(names):
            assert BLOCKING[name][1].format(each) in str(caught.value)

    run(body, 2, timeout=1)


def future_times_out(rank):
    pyc10d.irecv(np.ones(1), 1 - rank).get_future().wait(0.01)


def peer_leaves(rank):
    group = pyc10d.group.WORLD
    if rank:
        pyc10d.destroy_process_group()
    group.barrier()


def barrier_times_out(rank):
    time.sleep(0.6 * rank)
    pyc10d.barrier(timeout=0.1)


FAILURES = {
    "counts differ": (lambda rank: pyc10d.all_reduce(np.ones(1 + rank)), False),
    "peer leaves": (peer_leaves, False),
    "barrier times out": (barrier_times_out, False),
    "groups differ": (lambda rank: pyc10d.new_group([rank]), True),
    "op raises": (lambda rank: pyc10d.all_reduce(np.ones(1), pyc10d.ReduceOp.custom(int)), True),
    "future times out": (future_times_out, True),
}


@pytest.mark.parametrize("name", FAILURES)
def test_group_survived_says_whether_the_next_call_works(name):
    def body(rank, size):
        (fail, survives), group = FAILURES[name], pyc10d.group.WORLD
        with pytest.raises(pyc10d.DistError) as caught:
            fail(rank)
        copy = pickle.loads(pickle.dumps(error := caught.value))
        assert (type(copy), str(copy), copy.ranks) == (type(error), str(error), error.ranks)
        assert error.group_survived is copy.group_survived is survives
        if survives:
            group.barrier()
        else:
            with pytest.raises(pyc10d.DistError):
                group.barrier()

    run(body, 2)


def test_every_kind_of_error_pickles_with_its_attributes():
    kinds = [kind for kind in vars(pyc10d.errors).values() if isinstance(kind, type)]
    for kind in (kind for kind in kinds if issubclass(kind, pyc10d.DistError)):
        for survived in (False, True):
            copy = pickle.loads(pickle.dumps(kind("text", [3], group_survived=survived)))
            assert (type(copy), str(copy), copy.ranks) == (kind, "text", [3])
            assert copy.group_survived is survived


@pytest.mark.parametrize("op", [pyc10d.ReduceOp.SUM, pyc10d.ReduceOp.custom(np.add)], ids=repr)
def test_a_background_call_that_fails_has_changed_its_tensor(op, tmp_path):
    def body(rank, size):
        wire, x = Wire(tmp_path, rank), Tensor(np.ones(1 + rank))
        if rank:
            wire.hear()
        work = pyc10d.all_reduce(x, op, async_op=True)
        loss = (Tensor(np.ones(1), requires_grad=True) * x).sum()
        wire.tell()
        with pytest.raises(pyc10d.MismatchError):
            work.wait()
        if rank == 0:
            with pytest.raises(RuntimeError, match="changed in place"):
                loss.backward()

    run(body, 2)
