import numpy as np
import pytest

import pyc10d
from pyc10d import ReduceOp
from support.jobs import run
from support.samples import (
    ALL_REDUCE_ALGORITHMS,
    BFLOAT16,
    COMPLEXES,
    DTYPES,
    HALVES,
    REALS,
    UFUNCS,
    assert_same,
    exact_sample,
    left_fold,
    ops_of,
    sample,
)


def reduced(array, op=ReduceOp.SUM, algorithm="auto"):
    pyc10d.all_reduce(array, op, algorithm=algorithm)
    return array


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_every_dtype_and_op_equals_numpy(size, transport):
    def body(rank, size):
        for dtype in DTYPES:
            for count in (1, 131, 9001):
                inputs = [exact_sample(r, count, dtype) for r in range(size)]
                for op in ops_of(dtype):
                    for algorithm in ALL_REDUCE_ALGORITHMS:
                        divides_first = algorithm in ("ring", "recursive_doubling") and size == 3
                        if op is ReduceOp.AVG and dtype in HALVES and divides_first:
                            continue
                        result = reduced(inputs[rank].copy(), op, algorithm)
                        assert_same(result, left_fold(op, inputs), dtype, count, op, algorithm)

    run(body, size, transport)


@pytest.mark.parametrize("size", [2, 3, pytest.param(5, marks=pytest.mark.slow)])
def test_ordered_has_the_bits_of_numpys_left_fold(size, transport):
    def body(rank, size):
        for dtype in REALS + COMPLEXES:
            for count in (3, 200_003):
                inputs = [sample(r, count, dtype) for r in range(size)]
                for op in ops_of(dtype):
                    result, expected = (
                        reduced(inputs[rank].copy(), op, "ordered"),
                        left_fold(op, inputs),
                    )
                    if op is ReduceOp.PRODUCT and dtype in COMPLEXES:
                        # NumPy's own bits depend on whether its CPU fuses multiply and add.
                        np.testing.assert_allclose(result, expected, rtol=16 * np.finfo(dtype).eps)
                    else:
                        assert_same(result, expected, dtype, count, op)

    run(body, size, transport)


@pytest.mark.parametrize("size", [1, 2, 3, 5, pytest.param(8, marks=pytest.mark.slow)])
def test_any_count(size, transport):
    def body(rank, size):
        near_powers = [
            2**power + offset for power in (4, 9, 10, 14, 16, 17, 20) for offset in (-1, 0, 1)
        ]
        for count in [*range(size + 2), *near_powers]:
            base = np.arange(count, dtype=np.int32)
            for algorithm in ALL_REDUCE_ALGORITHMS:
                result = reduced(base * (rank + 1), algorithm=algorithm)
                assert_same(result, base * (size * (size + 1) // 2), count, algorithm)

    run(body, size, transport)


def test_an_op_that_the_dtype_lacks_is_refused_and_the_group_lives_on():
    def body(rank, size):
        for dtype in DTYPES:
            for op in set(UFUNCS) - set(ops_of(dtype)):
                with pytest.raises(TypeError, match=f"{op.name}.*{dtype.name}"):
                    pyc10d.all_reduce(np.ones(3, dtype), op)
        for dtype in ("U3", "M8[s]", "i4,f4"):
            with pytest.raises(TypeError, match="SUM") as refusal:
                pyc10d.all_reduce(np.zeros(3, dtype))
            assert str(np.dtype(dtype)) in str(refusal.value)
        return reduced(np.array([rank + 1])).item()

    assert run(body, 2) == [3, 3]


def test_a_nan_on_any_rank_wins_min_and_max(transport):
    def body(rank, size):
        for dtype in REALS:
            for count in (5, 20_003):
                for op in (ReduceOp.MIN, ReduceOp.MAX):
                    for algorithm in ALL_REDUCE_ALGORITHMS:
                        array = sample(rank, count, dtype)
                        array[rank :: size + 1] = np.nan
                        is_nan = np.isnan(reduced(array, op, algorithm))
                        assert_same(is_nan, np.arange(count) % (size + 1) < size, dtype, op)

    run(body, 3, transport)


@pytest.mark.parametrize("count", [1, 300_001])
def test_half_types_accumulate_in_float32(count, transport):
    def body(rank, size):
        assert (reduced(np.full(count, 60000, np.float16), ReduceOp.AVG) == 60000).all()
        ring = reduced(np.full(count, 60000, np.float16), ReduceOp.AVG, "ring")
        np.testing.assert_allclose(ring, 60000, rtol=2e-3)
        for large in range(size):
            assert (reduced(np.full(count, 256 if rank == large else 1, BFLOAT16)) == 258).all()

    run(body, 3, transport)


def test_all_ranks_get_the_same_bits_run_after_run(transport):
    def body(rank, size):
        arrays = [np.full(7, [1e8, 1, -1e8, 1][rank], np.float32), sample(rank, 70_001, "f4")]
        zeros = np.full(33, [0.0, -0.0, 0.0, -0.0][rank])
        return [
            reduced(array.copy(), op, algorithm).tobytes()
            for array, op in [*((array, ReduceOp.SUM) for array in arrays), (zeros, ReduceOp.MAX)]
            for algorithm in ALL_REDUCE_ALGORITHMS
        ]

    first, *others = run(body, 4, transport) + run(body, 4, transport)
    assert all(other == first for other in others)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_premul_sum_scales_each_input_once(size, transport):
    def body(rank, size):
        for dtype in REALS + COMPLEXES:
            for count in (5, 40_001):
                inputs = [exact_sample(r, count, dtype) for r in range(size)]
                expected = left_fold(ReduceOp.SUM, [(x * 0.25).astype(dtype) for x in inputs])
                for algorithm in ALL_REDUCE_ALGORITHMS:
                    result = reduced(inputs[rank].copy(), ReduceOp.PREMUL_SUM(0.25), algorithm)
                    assert_same(result, expected, dtype, count, algorithm)

    run(body, size, transport)


@pytest.mark.parametrize("transport", ["shm", pytest.param("tcp", marks=pytest.mark.deep)])
@pytest.mark.slow
def test_more_than_two_billion_elements(transport):
    def body(rank, size):
        array = np.zeros(2**31 + 11, np.uint8)
        places = [0, 2**30, 2**31 - 1, 2**31, 2**31 + 10]
        array[places] = np.arange(1, 6) * (rank + 1)
        pyc10d.all_reduce(array)
        assert array[places].tolist() == [3, 6, 9, 12, 15] and np.count_nonzero(array) == 5
        array[places] = np.arange(1, 6) + 100 * rank
        pyc10d.broadcast(array, 1)
        assert array[places].tolist() == [101, 102, 103, 104, 105]

    run(body, 2, transport)
