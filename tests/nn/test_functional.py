"""Collectives with gradients, against the same computation on all ranks' inputs in one process."""

import numpy as np
import pytest

import pyc10d
from pyc10d import ReduceOp
from pyc10d.tensor import Tensor, cat
from support.jobs import run
from support.torch_ranks import use_torch

SIZE = 3


def sizes(rank):
    """Of what the rank sends to each."""
    return [(rank + other) % SIZE + 1 for other in range(SIZE)]


def block(x, sender, receiver):
    start = sum(sizes(sender)[:receiver])
    return x[start : start + sizes(sender)[receiver]]


def cases(rank, blank):
    """Each is the call on this rank's input, and any rank's results from all ranks' inputs."""
    nn, ranks = pyc10d.nn.functional, range(SIZE)

    def thirds(x):
        return [x[2 * each : 2 * each + 2] for each in ranks]

    def uneven(x):
        blocks = [block(x, rank, other) for other in ranks]
        return nn.all_to_all([blank(length) for length in sizes(rank)], blocks)

    return [
        (lambda x: [nn.all_reduce(x)], lambda xs, r: [sum(xs)]),
        (lambda x: [nn.all_reduce(x.sum(), ReduceOp.AVG)], lambda xs, r: [sum(xs).sum() / SIZE]),
        (lambda x: [nn.all_reduce(x, ReduceOp.PREMUL_SUM(2))], lambda xs, r: [2 * sum(xs)]),
        (lambda x: [nn.reduce(x, 1)], lambda xs, r: [sum(xs) if r == 1 else xs[r].detach()]),
        (lambda x: [nn.broadcast(x, 2)], lambda xs, r: [xs[2]]),
        (nn.all_gather, lambda xs, r: xs),
        (lambda x: nn.all_gather(x)[rank : rank + 1], lambda xs, r: [xs[r]]),
        (lambda x: nn.gather(x, 1), lambda xs, r: [x * (r == 1) for x in xs]),
        (lambda x: [nn.scatter(thirds(x), 1)], lambda xs, r: [thirds(xs[1])[r]]),
        (lambda x: [nn.reduce_scatter(blank(2), thirds(x))], lambda xs, r: [thirds(sum(xs))[r]]),
        (uneven, lambda xs, r: [block(xs[other], other, r) for other in ranks]),
        (
            lambda x: [nn.all_to_all_single(blank(6), x, sizes(rank), sizes(rank))],
            lambda xs, r: [cat([block(xs[other], other, r) for other in ranks])],
        ),
    ]


def loss_of(results, rank):
    return sum((each * each).sum() * (rank + 1 + 10 * index) for index, each in enumerate(results))


def values(rank):
    return np.arange(6.0) + 7 * rank


@pytest.mark.parametrize("kind", ["ours", pytest.param("torch", marks=pytest.mark.torch)])
def test_results_and_gradients(kind, monkeypatch):
    def body(rank, size):
        make = Tensor if kind == "ours" else __import__("torch").from_numpy
        for call, expected in cases(rank, lambda length: make(np.zeros(length))):
            xs = [Tensor(values(each), requires_grad=True) for each in range(size)]
            sum(loss_of(expected(xs, each), each) for each in range(size)).backward()
            results = call(x := make(values(rank)).requires_grad_())
            for result, right in zip(results, expected(xs, rank), strict=True):
                np.testing.assert_allclose(result.tolist(), right.tolist())
            loss_of(results, rank).backward()
            np.testing.assert_allclose(
                x.grad.tolist(), 0 if xs[rank].grad is None else xs[rank].grad.tolist()
            )
            assert x.tolist() == values(rank).tolist()

        # The ranks' graphs differ, and the calls still pair up.
        x, y = (make(np.ones(2)).requires_grad_() for _ in range(2))
        first, second = pyc10d.nn.all_reduce(x).sum(), 5 * pyc10d.nn.all_reduce(y).sum()
        (first + second if rank else second + first).backward()
        assert (x.grad.tolist(), y.grad.tolist()) == ([3, 3], [15, 15])

        # Roots are ranks of the default group.
        if (pair := pyc10d.new_group([1, 2])) != pyc10d.GroupMember.NON_GROUP_MEMBER:
            x = make(values(rank)).requires_grad_()
            pyc10d.nn.broadcast(x, 1, pair).sum().backward()
            assert x.grad.tolist() == [2 * (rank == 1)] * 6

        if kind == "torch":
            grad, x = __import__("torch").autograd.grad, make(np.ones(1)).requires_grad_()
            (slope,) = grad((pyc10d.nn.all_gather(x)[0] ** 3).sum(), x, create_graph=True)
            assert grad(slope.sum(), x)[0].item() == 6 * size * (rank == 0)

        x = make(values(rank)).requires_grad_()
        highest = pyc10d.nn.all_reduce(x, ReduceOp.MAX)
        assert highest.tolist() == values(2).tolist()
        with pytest.raises(RuntimeError, match="MAX has no gradient"):
            highest.sum().backward()
        with pytest.raises(TypeError, match=r"numpy\.ndarray"):
            pyc10d.nn.all_reduce(np.ones(2))
        with pytest.raises(TypeError, match="on every rank"):
            pyc10d.nn.scatter(None)

        both = [pyc10d.nn.all_reduce(x) for _ in range(2)]
        with pytest.raises(pyc10d.MismatchError, match="grad"):
            both[rank % 2].sum().backward()

    if kind == "torch":
        use_torch(monkeypatch)
    run(body, SIZE)
