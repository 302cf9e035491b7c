"""The collectives that take a block a rank, and reduce."""

import numpy as np
import pytest

import pyc10d
from pyc10d import MismatchError, ReduceOp
from support.jobs import attempt, run
from support.samples import BFLOAT16, DTYPES, assert_same, exact_sample, left_fold, ops_of, sample

SIZES = [1, 2, 3, pytest.param(5, marks=pytest.mark.slow)]
COUNTS = [0, 1, 7, 3001, 300_001]


def block(source, target, count, dtype="i4"):
    return sample(100 * source + target, count, dtype)


def uneven(count, source, target=0):
    return count * ((source + 2 * target) % 3)


@pytest.mark.parametrize("size", SIZES)
def test_reduce_leaves_the_others_unchanged(size, transport):
    def body(rank, size):
        for count in COUNTS:
            inputs = [sample(r, count, "i4") for r in range(size)]
            for root in {0, size // 2, size - 1}:
                for algorithm in ("auto", "tree", "ring", "direct", "ordered"):
                    array = inputs[rank].copy()
                    array.flags.writeable = rank == root
                    pyc10d.reduce(array, root, algorithm=algorithm)
                    expected = left_fold(ReduceOp.SUM, inputs) if rank == root else inputs[rank]
                    assert_same(array, expected, count, root, algorithm)

    run(body, size, transport)


@pytest.mark.parametrize("size", SIZES)
def test_all_gather(size, transport):
    def body(rank, size):
        for count in COUNTS:
            for algorithm in ("auto", "ring", "bruck"):
                expected = [block(r, 0, uneven(count, r + 1)) for r in range(size)]
                blocks = [np.zeros_like(each) for each in expected]
                pyc10d.all_gather(blocks, expected[rank], algorithm=algorithm)
                assert_same(np.concatenate(blocks), np.concatenate(expected), count, algorithm)

                stacked = np.zeros((size, count), "i4")
                pyc10d.all_gather_into_tensor(stacked, block(rank, 0, count), algorithm=algorithm)
                assert_same(stacked, np.stack([block(r, 0, count) for r in range(size)]))

    run(body, size, transport)


@pytest.mark.parametrize("size", SIZES)
def test_gather_and_scatter(size, transport):
    def body(rank, size):
        for count in COUNTS:
            expected = [block(r, 0, uneven(count, r + 1)) for r in range(size)]
            for root in {0, size - 1}:
                blocks = [np.zeros_like(each) for each in expected] if rank == root else None
                pyc10d.gather(expected[rank], blocks, dst=root)
                own = np.zeros_like(expected[rank])
                pyc10d.scatter(own, blocks, src=root)
                assert_same(own, expected[rank], count, root)
                if rank == root:
                    assert_same(np.concatenate(blocks), np.concatenate(expected), count)

    run(body, size, transport)


@pytest.mark.parametrize("size", SIZES)
def test_reduce_scatter(size, transport):
    def body(rank, size):
        for count in COUNTS:
            for algorithm in ("auto", "ring", "direct", "ordered"):
                blocks = [block(rank, r, uneven(count, r + 1)) for r in range(size)]
                own = np.zeros_like(blocks[rank])
                pyc10d.reduce_scatter(own, blocks, algorithm=algorithm)
                assert_same(
                    own, left_fold(ReduceOp.SUM, [block(r, rank, own.size) for r in range(size)])
                )

                stacked, own = (
                    np.stack([block(rank, r, count) for r in range(size)]),
                    np.zeros(count, "i4"),
                )
                before = stacked.copy()
                pyc10d.reduce_scatter_tensor(own, stacked, ReduceOp.MAX, algorithm=algorithm)
                assert_same(
                    own, left_fold(ReduceOp.MAX, [block(r, rank, count) for r in range(size)])
                )
                assert_same(stacked, before)

    run(body, size, transport)


@pytest.mark.parametrize("size", SIZES)
def test_all_to_all(size, transport):
    def body(rank, size):
        for count in [*COUNTS[:-1], 50_001]:
            outgoing = [
                block(rank, r, 2 * uneven(count, rank, r)).reshape(-1, 2) for r in range(size)
            ]
            expected = [
                block(r, rank, 2 * uneven(count, r, rank)).reshape(-1, 2) for r in range(size)
            ]
            incoming = [np.zeros_like(each) for each in expected]
            pyc10d.all_to_all(incoming, outgoing)
            assert_same(np.concatenate(incoming), np.concatenate(expected), count)

            output = np.zeros_like(np.concatenate(expected))
            splits = [list(map(len, side)) for side in (expected, outgoing)]
            pyc10d.all_to_all_single(output, np.concatenate(outgoing), *splits)
            assert_same(output, np.concatenate(expected), count)

            output = np.zeros(size * count, "i4")
            pyc10d.all_to_all_single(
                output, np.concatenate([block(rank, r, count) for r in range(size)])
            )
            assert_same(output, np.concatenate([block(r, rank, count) for r in range(size)]))

    run(body, size, transport)


def test_every_reducing_call_has_every_op_and_rounds_halves_once(transport):
    def body(rank, size):
        for dtype in DTYPES:
            inputs = [exact_sample(r, 33 * size, dtype) for r in range(size)]
            for op in ops_of(dtype):
                whole, own = inputs[rank].copy(), np.zeros(33, dtype)
                pyc10d.reduce_scatter_single(own, whole, op)
                assert_same(own, left_fold(op, inputs).reshape(size, -1)[rank], dtype, op)
                pyc10d.reduce(whole, 1, op)
                assert_same(whole, left_fold(op, inputs) if rank == 1 else inputs[rank], dtype, op)
        for count in (1, 200_000):
            whole, own = (
                np.full(size * count, [256, 1, 1][rank], BFLOAT16),
                np.zeros(count, BFLOAT16),
            )
            pyc10d.reduce_scatter_tensor(own, whole)
            pyc10d.reduce(whole, 2)
            assert (own == 258).all() and (rank != 2 or (whole == 258).all())
        x = np.ones(size)
        for call in (
            lambda: pyc10d.reduce(x, 0, ReduceOp.BXOR),
            lambda: pyc10d.reduce_scatter_tensor(x[:1], x, ReduceOp.BXOR),
            lambda: pyc10d.reduce_scatter(x[:1], [x[:1]] * size, ReduceOp.BXOR),
            lambda: pyc10d.all_reduce_coalesced([x], ReduceOp.BXOR),
        ):
            with pytest.raises(TypeError, match=r"BXOR.*float64"):
                call()

    run(body, 3, transport)


@pytest.mark.parametrize("async_op", [False, True])
def test_coalesced_calls(async_op, transport):
    def body(rank, size):
        shapes = [(n % 7 * 900, ["i4", "f8", BFLOAT16][n % 3]) for n in range(300)] + [
            (300_000, "i4")
        ]
        arrays = [exact_sample(rank, *shape) for shape in shapes]
        arrays[1] = np.repeat(arrays[1], 2)[::2]
        gathered = [[np.zeros(3), np.zeros(2, "i4")] for _ in range(size)]
        works = [
            pyc10d.all_reduce_coalesced(arrays, async_op=async_op),
            pyc10d.all_gather_coalesced(
                gathered, [np.full(3, rank, "f8"), np.full(2, -rank, "i4")], async_op=async_op
            ),
        ]
        assert all(work.wait() if async_op else work is None for work in works)
        for array, shape in zip(arrays, shapes, strict=True):
            assert_same(
                array, left_fold(ReduceOp.SUM, [exact_sample(r, *shape) for r in range(size)])
            )
        assert not async_op or works[0].then(lambda done: done.value()[0]).wait() is arrays[0]
        for x in ones(3, 30_000):
            pyc10d.all_reduce_coalesced([x, x[::-1]])
            assert (x == size).all()
        assert [[x[0] for x in row] for row in gathered] == [[r, -r] for r in range(size)]

    run(body, 2, transport)


def ones(*counts):
    return [np.ones(count) for count in counts]


# What rank 1 gets as `odd`, the others as False; and what the error must show.
UNEQUAL_PIECES = {
    "all_gather": (
        lambda odd, rank: pyc10d.all_gather_into_tensor(*ones(39 + 3 * odd, 13 + odd)),
        ["13", "14"],
    ),
    "all_gather list": (
        lambda odd, rank: pyc10d.all_gather(ones(4 + odd, 3, 5 - odd), np.ones([4, 3, 5][rank])),
        ["uneven"],
    ),
    "gather": (
        lambda odd, rank: pyc10d.gather(
            np.ones(3000001 if odd else 13), None if rank else ones(13, 13, 13)
        ),
        ["13", "3000001"],
    ),
    "scatter": (
        lambda odd, rank: pyc10d.scatter(
            np.ones(3000001 if odd else 13), None if rank else ones(13, 13, 13)
        ),
        ["13", "3000001"],
    ),
    "all_to_all": (
        lambda odd, rank: pyc10d.all_to_all(ones(13, 13, 13), ones(13, 13, 13 + odd)),
        ["13", "14"],
    ),
    "coalesced": (
        lambda odd, rank: pyc10d.all_reduce_coalesced(ones(3 + odd, 5 - odd)),
        ["all_reduce"],
    ),
}


@pytest.mark.parametrize("kind", UNEQUAL_PIECES)
def test_blocks_that_disagree(kind, transport):
    call, words = UNEQUAL_PIECES[kind]
    for outcome in attempt(lambda rank, _: (call(rank == 1, rank), pyc10d.barrier()), 3, transport):
        assert isinstance(outcome.error, MismatchError) and 1 in outcome.error.ranks, outcome.trace
        assert all(word in str(outcome.error) for word in words), outcome.error


def test_bad_blocks_are_refused_and_the_group_lives_on():
    def body(rank, size):
        x = np.ones(4)
        for call, kind, words in [
            (lambda: pyc10d.all_gather(ones(4), x), ValueError, "2 in all"),
            (lambda: pyc10d.all_gather(np.ones((3, 4)), x), ValueError, "2 in all"),
            (lambda: pyc10d.all_gather(ones(3, 3), x), ValueError, "own block"),
            (lambda: pyc10d.all_gather([x, np.ones(4, "f4")], x), TypeError, "one dtype"),
            (lambda: pyc10d.all_gather_into_tensor(np.ones(7), x), ValueError, "2 blocks of 4"),
            (lambda: pyc10d.reduce_scatter_tensor(x, np.ones(7)), ValueError, "2 blocks of 4"),
            (lambda: pyc10d.gather(x, ones(4, 4), dst=1 - rank), ValueError, "root alone"),
            (lambda: pyc10d.scatter(x, None, src=rank), TypeError, "scatter_list"),
            (lambda: pyc10d.reduce(x), TypeError, "dst"),
            (lambda: pyc10d.reduce(x, 0, group_dst=0), ValueError, "not both"),
            (lambda: pyc10d.all_to_all_single(*ones(3, 3)), ValueError, "split_sizes"),
            (
                lambda: pyc10d.all_to_all_single(x, np.ones(4), [1, 2], [2, 2]),
                ValueError,
                "add up to 4",
            ),
            (lambda: pyc10d.all_to_all_single(x, np.ones(4), [1, 3], [2, 2]), ValueError, "own"),
        ]:
            with pytest.raises(kind, match=words):
                call()
        pyc10d.all_reduce(x)
        return x.tolist()

    assert run(body, 2) == [[2] * 4] * 2
