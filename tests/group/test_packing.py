"""The core packs arrays of any strides and byte order. NumPy says what must come out."""

import numpy as np
import pytest

import pyc10d
from support.jobs import run
from support.torch_ranks import use_torch

NUMBERS = ["u1", "i2", "i4", "u8", "f2", "f4", "f8", "c8", "c16"]
OPAQUE = [
    "S3",
    "U2",
    "M8[s]",
    [("a", "i2"), ("b", "f8", (2, 3)), ("c", [("d", "U1"), ("e", "c8")])],
]


def values(rank, shape, dtype):
    """Small whole numbers, whose sums are exact."""
    dtype = np.dtype(dtype)
    if dtype.names:
        made = np.empty(shape, dtype)
        for name in dtype.names:
            made[name] = values(rank, made[name].shape, dtype[name].base)
        return made
    plain = np.random.default_rng(rank).integers(0, 50, shape)
    return np.asarray(plain * (1 + 2j) if dtype.kind == "c" else plain).astype(dtype)


def stored(draws, plain):
    """The same elements in a random layout, and a check that the gaps are left alone."""
    dtype = plain.dtype.newbyteorder(draws.choice(["<", ">"]))
    steps, order = draws.choice([1, 1, 2, -1, -3], plain.ndim), draws.permutation(plain.ndim)
    shape, offset = (np.array(plain.shape, int) * abs(steps))[order], draws.integers(2)
    memory = np.full(int(shape.prod()) * dtype.itemsize + 1, 0xA5, np.uint8)
    whole = np.ndarray(shape, dtype, memory, offset).transpose(np.argsort(order))
    view = whole[(*(slice(None, None, step) for step in steps), ...)]
    view[...] = plain
    before = memory.copy()

    def holds(expected):
        is_right = np.array_equal(view, expected)
        view[...] = plain
        return is_right and np.array_equal(memory, before)

    return view, holds


def random_shape(draws):
    return tuple(draws.choice([0, 1, 2, 3, 3, 5, 17], draws.integers(4)))


def test_strides_and_byte_order(transport):
    def body(rank, size):
        common, own = np.random.default_rng(0), np.random.default_rng(rank + 1)
        for case, dtype in enumerate([*NUMBERS, *OPAQUE] * 10):
            shape = random_shape(common)
            plain = [values(each, shape, dtype) for each in range(size)]
            x, holds = stored(own, plain[rank])
            pyc10d.broadcast(x, 1)
            assert holds(plain[1]), case
            outputs = [stored(own, plain[rank]) for _ in range(size)]
            pyc10d.all_gather([view for view, _ in outputs], x, async_op=True).wait()
            assert all(check(plain[r]) for r, (_, check) in enumerate(outputs)), case
            (pyc10d.recv if rank else pyc10d.send)(x, 1 - rank)
            assert holds(plain[0]), case
            if dtype in NUMBERS:
                pyc10d.all_reduce(x)
                assert holds(sum(plain)), case

    run(body, 2, transport)


def test_overlapping_arrays_act_as_separate_ones():
    def body(rank, size):
        draws, n = np.random.default_rng(2), 6

        def window(count):
            step = draws.choice([1, 1, 2, -1])
            start = draws.integers(8) + (count if step < 0 else 0)
            return start + step * np.arange(count), slice(start, start + step * count, step)

        for case in range(200):
            memories = [values(each, 40, "f8") for each in range(size)]
            call, written, read = [
                (pyc10d.all_gather_into_tensor, size * n, n),
                (pyc10d.reduce_scatter_tensor, n, size * n),
                (pyc10d.all_to_all_single, size * n, size * n),
            ][case % 3]
            (places, output), (_, source) = window(written), window(read)
            inputs, expected = [each[source] for each in memories], memories[rank].copy()
            blocks = [np.split(each, size)[rank] for each in inputs]
            expected[places] = [np.concatenate(inputs), sum(blocks), np.concatenate(blocks)][
                case % 3
            ]
            call(memories[rank][output], inputs[rank])
            assert np.array_equal(memories[rank], expected), case

    run(body, 2)


def test_coalesced_lists_of_mixed_dtypes_and_many_buckets():
    def body(rank, size):
        common, own = np.random.default_rng(3), np.random.default_rng(rank)
        kinds = [(random_shape(common), common.choice(NUMBERS)) for _ in range(60)]
        kinds += [((7000,), "f8")] * 45 + [((100_000,), "f4")]
        kinds = [kinds[index] for index in common.permutation(len(kinds))]
        made = [stored(own, values(rank, *kind)) for kind in kinds]
        arrays = [view for view, _ in made]
        for listed in (arrays, arrays + arrays[:9]):  # one that is listed twice is reduced once
            pyc10d.all_reduce_coalesced(listed)
            for kind, (_, holds) in zip(kinds, made, strict=True):
                assert holds(values(0, *kind) + values(1, *kind)), kind

    run(body, 2)


@pytest.mark.torch
def test_lazily_conjugated_and_negated_tensors(monkeypatch):
    use_torch(monkeypatch)

    def body(rank, size):
        import torch

        views = [torch.conj, torch._neg_view, lambda x: x.conj()._neg_view().T, lambda x: x]
        for dtype in ("c8", "c16", "f2", "f4"):
            for index in range(len(views)):
                x, y = (
                    views[(index + each) % len(views)](torch.tensor(values(each, (3, 3), dtype)))
                    for each in (rank, 1 - rank)
                )
                expected = (x + y).tolist()
                pyc10d.all_reduce(x)
                assert x.tolist() == expected

    run(body, 2)


@pytest.mark.torch
def test_a_thread_that_flushes_denormals_gets_the_same_bits(monkeypatch, transport):
    use_torch(monkeypatch)

    def body(rank, size):
        import torch

        torch.set_flush_denormal(rank == 0)
        for count in (1, 100_000):
            for algorithm in ("auto", "ring", "recursive_doubling", "direct"):
                for op, bits in ((pyc10d.ReduceOp.SUM, 8), (pyc10d.ReduceOp.AVG, 4)):
                    tiny = np.full(count, 4, "u4")
                    pyc10d.all_reduce(tiny.view("f4"), op, algorithm=algorithm)
                    assert (tiny == bits).all()

    run(body, 2, transport)
