"""Inputs that every rank derives from one seed, and what NumPy makes of them."""

import functools

import ml_dtypes
import numpy as np

from pyc10d import ReduceOp

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
INTEGERS = [np.dtype(f"{kind}{width}") for kind in "iu" for width in (1, 2, 4, 8)]
HALVES = [np.dtype("f2"), BFLOAT16]
REALS = [*HALVES, np.dtype("f4"), np.dtype("f8")]
COMPLEXES = [np.dtype("c8"), np.dtype("c16")]
DTYPES = [np.dtype(bool), *INTEGERS, *REALS, *COMPLEXES]

UFUNCS = {
    ReduceOp.SUM: np.add,
    ReduceOp.AVG: np.add,
    ReduceOp.PRODUCT: np.multiply,
    ReduceOp.MIN: np.minimum,
    ReduceOp.MAX: np.maximum,
    ReduceOp.BAND: np.bitwise_and,
    ReduceOp.BOR: np.bitwise_or,
    ReduceOp.BXOR: np.bitwise_xor,
}
ALL_REDUCE_ALGORITHMS = ["auto", "ring", "recursive_doubling", "direct", "ordered"]
BROADCAST_ALGORITHMS = ["auto", "ring", "tree"]


def ops_of(dtype):
    if dtype in COMPLEXES:
        return [ReduceOp.SUM, ReduceOp.AVG, ReduceOp.PRODUCT]
    if dtype in REALS:
        return [ReduceOp.SUM, ReduceOp.AVG, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
    return [op for op in UFUNCS if op is not ReduceOp.AVG]


def sample(rank, count, dtype):
    """Integers cover their whole range; floats need rounding."""
    random, dtype = np.random.default_rng([rank, count]), np.dtype(dtype)
    if dtype == np.dtype(bool):
        return random.random(count) < 0.6
    if dtype in INTEGERS:
        return np.frombuffer(random.bytes(count * dtype.itemsize), dtype).copy()
    if dtype in COMPLEXES:
        return random.normal(size=2 * count).view("c16").astype(dtype)
    return random.normal(size=count).astype(dtype)


def exact_sample(rank, count, dtype):
    """The same, but floats are so few bits long that no order of the ranks rounds."""
    values = sample(rank, count, dtype)
    if values.dtype in COMPLEXES:
        return np.round(values * 2)
    return (
        np.clip(np.round(values.astype("f8") * 2), -3, 3).astype(dtype)
        if dtype in REALS
        else values
    )


def left_fold(op, arrays):
    result = functools.reduce(UFUNCS[op], arrays)
    if op is not ReduceOp.AVG:
        return result
    parts = result.view(result.real.dtype) if result.dtype in COMPLEXES else result
    return (parts / parts.dtype.type(len(arrays))).view(result.dtype)


def assert_same(actual, expected, *context):
    assert actual.dtype == expected.dtype and actual.shape == expected.shape, context
    if not np.array_equal(actual, expected):
        np.testing.assert_array_equal(actual, expected, err_msg=str(context))
