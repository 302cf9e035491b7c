import functools
import pickle

import numpy as np
import pytest

import pyc10d
from pyc10d import MismatchError, ReduceOp
from support.jobs import run, sum_of_ranks, sums_of_ranks
from support.samples import assert_same, sample


def digits(left, right):
    """Neither commutative nor associative."""
    return 10 * left + right


def test_a_custom_op_is_a_reduce_op():
    op = ReduceOp.custom(digits)
    assert type(op) is ReduceOp and not op.is_data_parallel and ReduceOp(op) is op
    assert pickle.loads(pickle.dumps(op)) == op != ReduceOp.custom(digits, data_parallel=True)
    assert len({op, ReduceOp.custom(digits), ReduceOp.custom(np.add)}) == 2
    with pytest.raises(TypeError, match="function"):
        ReduceOp.custom("sum")


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("data_parallel", [False, True])
def test_every_reducing_call_folds_in_rank_order(data_parallel, size, transport):
    def body(rank, size):
        op = ReduceOp.custom(digits, data_parallel)
        for count in (0, 1, 150_001):
            inputs = [sample(r, size * count, "i8").reshape(size, count) for r in range(size)]
            expected = functools.reduce(digits, inputs)
            everywhere, at_root, fused = (inputs[rank].copy() for _ in range(3))
            stacked, listed = np.zeros((2, count), "i8")
            pyc10d.all_reduce(everywhere, op)
            pyc10d.reduce(at_root, size - 1, op)
            pyc10d.all_reduce_coalesced(list(fused), op)
            pyc10d.reduce_scatter_tensor(stacked, inputs[rank], op)
            pyc10d.reduce_scatter(listed, list(inputs[rank]), op)
            assert_same(everywhere, expected)
            assert_same(fused, expected)
            assert_same(at_root, expected if rank == size - 1 else inputs[rank])
            assert_same(stacked, expected[rank])
            assert_same(listed, expected[rank])

    run(body, size, transport)


def test_the_flag_decides_what_the_function_sees():
    def body(rank, size):
        seen = {False: [], True: []}
        for flag, shapes in seen.items():

            def add(left, right, shapes=shapes):
                shapes.append(left.shape)
                return left + right

            pyc10d.all_reduce(np.ones((30, 4)), ReduceOp.custom(add, flag))
        matrices = [sample(r, 9, "i8").reshape(3, 3) for r in range(size)]
        product = matrices[rank].copy()
        pyc10d.all_reduce(product, ReduceOp.custom(np.matmul))
        assert_same(product, functools.reduce(np.matmul, matrices))
        return seen

    seen = run(body, 3)
    assert [shape for each in seen for shape in each[False]] == [(30, 4)] * 2
    assert [each[True] for each in seen] == [[(40,)] * 2] * 3


def fails_at_seven(left, right):
    if (left == 7).any():
        raise KeyError("seven")
    return left


@pytest.mark.parametrize("data_parallel", [False, True])
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (fails_at_seven, "KeyError: 'seven'"),
        (lambda *_: None, "not None"),
        (lambda a, b: a / 2, "Cannot cast"),
    ],
)
def test_an_exception_reaches_every_rank(function, words, data_parallel, transport):
    def body(rank, size):
        op = ReduceOp.custom(function, data_parallel)
        for call in (pyc10d.all_reduce, functools.partial(pyc10d.reduce, dst=1)):
            with pytest.raises(pyc10d.DistError, match=words) as failure:
                call(np.arange(9), op=op)
            assert f"rank {failure.value.ranks[0]}" in str(failure.value)
        return sum_of_ranks()

    assert run(body, 3, transport) == sums_of_ranks(3)


@pytest.mark.parametrize(
    ("odd_op", "odd_shape", "words"),
    [
        (ReduceOp.SUM, (2, 3), "custom op"),
        (ReduceOp.custom(digits, True), (2, 3), "data_parallel=True"),
        (ReduceOp.custom(np.add), (2, 3), "digits"),
        (ReduceOp.custom(digits), (3, 2), "3, 2"),
    ],
)
def test_custom_ops_that_disagree(odd_op, odd_shape, words, transport):
    def body(rank, size):
        shape, op = (odd_shape, odd_op) if rank == 1 else ((2, 3), ReduceOp.custom(digits))
        with pytest.raises(MismatchError, match=words):
            pyc10d.all_reduce(np.ones(shape), op)

    run(body, 3, transport)
