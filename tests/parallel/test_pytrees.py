"""average and broadcast on pytrees of arrays."""

import collections
import dataclasses
import enum
import gc
import math
import sys
import weakref
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import pyc10d
from pyc10d.parallel import average, broadcast
from pyc10d.tensor import Tensor
from support.jobs import run
from support.torch_ranks import use_torch

Pair = collections.namedtuple("Pair", "left right")


def read_only(array):
    array.flags.writeable = False
    return array


def arrays_of(rank):
    """Small whole numbers times six, so that means on up to three ranks are exact."""
    rng = np.random.default_rng(rank)

    def draw(shape, dtype="f4"):
        return np.array(6 * rng.integers(0, 8, shape)).astype(dtype)

    return [
        *(draw(shape) for shape in [(), (0, 3), (5,), (300, 200)]),
        *(draw(4000) for _ in range(70)),
        *(draw((2, 3), dtype) for dtype in ["f2", "f8", "c8"]),
        draw((4, 6)).T,
        draw(100_000)[::2],
    ]


def mean_of(make, size):
    return [sum(each) / size for each in zip(*map(make, range(size)), strict=True)]


@pytest.mark.parametrize(("size", "transport"), [(1, "auto"), (2, "tcp"), (3, "auto")])
def test_writable_arrays_change_in_place(size, transport):
    def job(rank, size):
        def with_odd_dtypes(rank):
            odd = [(">f4", 3), (ml_dtypes.bfloat16, 3), (ml_dtypes.bfloat16, 70_000)]
            return arrays_of(rank) + [np.full(count, 6 * rank, dtype) for dtype, count in odd]

        for make in [arrays_of, with_odd_dtypes] * 2:
            for call, expected in [
                (average, mean_of(make, size)),
                (lambda tree: broadcast(tree, src=size - 1), make(size - 1)),
            ]:
                arrays = make(rank)
                named = list(enumerate(arrays[3:]))
                tree = [Pair(arrays[0], (arrays[1], None)), {"a": [arrays[2]], 7: {}}]
                tree.append(dict(reversed(named) if rank else named))
                assert call(tree) is tree
                for array, wanted in zip(arrays, expected, strict=True):
                    assert np.array_equal(array, wanted)

    run(job, size, transport)


def test_immutable_leaves_come_back_as_new_values():
    def job(rank, size):
        own, tensor = np.full(2, 2.0 * rank), Tensor(np.full(2, 2.0 * rank), requires_grad=True)
        small, large = (read_only(np.full(count, 2.0 * rank)) for count in (3, 50_000))
        numbers = [rank, rank == 0, 1j * rank, np.float32(rank), np.int8(rank), rank / 2 or 0]
        tree = collections.defaultdict(list, z=Pair(small, large), a=(own, tensor), n=numbers)
        mean = average(tree)
        assert list(mean) == ["z", "a", "n"] and mean.default_factory is list
        assert mean["a"][0] is own and mean["a"][1] is tensor
        assert own.tolist() == tensor.tolist() == [1, 1]
        assert (mean["z"].left == 1).all() and (mean["z"].right == 1).all()
        assert mean["n"] == [0.5, 0.5, 0.5j, 0.5, 0.5, 0.25]
        assert list(map(type, mean["n"])) == [float, float, complex, np.float32, np.float64, float]
        assert tree["n"][0] == rank and (small == 2 * rank).all() and (large == 2 * rank).all()
        average(tree | {"z": Pair(small * 0, large * 0)})
        assert (mean["z"].left == 1).all(), "a result must not be a view of a reused buffer"

        text = np.array([f"rank {rank}"])
        state = broadcast({"step": 2**62 + 1 + rank, "done": rank == 0, "text": text})
        assert state["step"] == 2**62 + 1 and state["done"] is True and text[0] == "rank 0"
        assert (average(float(rank)), average([]), broadcast(None)) == (0.5, [], None)

    run(job, 2)


def test_dataclasses():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Layer:
        weight: object
        rest: object = None
        doubled: object = dataclasses.field(init=False)

        def __post_init__(self):
            object.__setattr__(self, "doubled", 2 * self.weight)

    def job(rank, size):
        layer = Layer(np.full(2, 2.0 * rank), ["name", np.tanh, np.dtype("f4")])
        assert average(layer) is layer and layer.doubled.tolist() == [2, 2]
        for _ in range(3):
            assert average(Layer(2.0 * rank)) == Layer(1.0)
            assert average([Layer(2.0 * rank), rank]) == [Layer(1.0), 0.5]
        mixed = broadcast({"top": Layer(rank, {"act": np.tanh, "inner": Layer(rank)})}, src=1)
        assert mixed == {"top": Layer(1, {"act": np.tanh, "inner": Layer(1)})}
        with pytest.raises(TypeError, match=r"tree\[0\]\.weight is of int64"):
            average([Layer(np.arange(2))])
        for pair in [(Layer(1, "a"), Layer(1, "b")), (Layer(1), (1, None, 2))]:
            with pytest.raises(pyc10d.MismatchError):
                broadcast(pair[rank], group=pyc10d.new_group())
        assert "jax" not in sys.modules

    run(job, 2)


def test_many_arrays_take_one_call_and_many_layouts_take_turns():
    def job(rank, size):
        def latest_call():
            return max(record.sequence for record in pyc10d.group.WORLD._communicator.records())

        tree = [np.full(100, float(rank)) for _ in range(200)]
        average(tree)
        before = latest_call()
        average(tree)
        assert latest_call() == before + 1
        for count in [*range(1, 12)] * 2:
            tied = np.full(count, float(rank))
            assert (average([tied, tied])[0] == 0.5).all()

    run(job, 2)


def test_compression_divides_first_and_spares_numbers():
    def job(rank, size):
        for compression, error in [("float16", 2**-9), ("bfloat16", 2**-6)]:

            def make(rank):
                values = np.random.default_rng(rank).uniform(1, 2, 70_000)
                return [values, values[:9].astype("f4"), np.full(2, 60_000, "f4"), 1e-9 + rank]

            mean, expected = average(make(rank), compression=compression), mean_of(make, size)
            for got, wanted in zip(mean[:3], expected, strict=False):
                np.testing.assert_allclose(got, wanted, rtol=error)
                assert np.array_equal(got, got.astype(compression))
            assert mean[3] == pytest.approx(expected[3], abs=1e-14)
        return mean[0].tobytes()

    assert len(set(run(job, 3))) == 1


def test_kept_buffers_do_not_keep_a_group_alive():
    def job(rank, size):
        group = pyc10d.new_group()
        average([np.ones(3)], group)
        pyc10d.destroy_process_group(group)
        reference = weakref.ref(group)
        del group
        gc.collect()
        assert reference() is None

    run(job, 2)


def test_subgroups():
    def job(rank, size):
        group = pyc10d.new_group([1, 2])
        if rank == 0:
            with pytest.warns(UserWarning, match="not a member"):
                return average(7, group)
        sources = [{}, {"src": 2}, {"group_src": 1}]
        return average(rank, group), [broadcast(rank, group=group, **each) for each in sources]

    assert run(job, 3) == [7, (1.5, [1, 2, 2]), (1.5, [1, 2, 2])]


def test_differing_trees_raise_on_every_rank():
    def job(rank, size):
        x, y, large = np.zeros(2), np.zeros(4), np.zeros(60_000)
        pairs = [
            ([x, y], [y, x]),
            ([y], [y.reshape(2, 2)]),
            ([large], [large.reshape(2, -1)]),
            ([x], [y.astype("f4")]),
            ({"a": x}, {"b": x}),
            ({1: x}, {"1": x}),
            ([[x], y], [x, [y]]),
            ([x, y], (x, y)),
            ((x, y), Pair(x, y)),
            ([x, None], [None, x]),
            ([x, []], [x]),
            ([], [x]),
        ]
        for call in (average, broadcast):
            for pair in pairs:
                group = pyc10d.new_group()
                with pytest.raises(pyc10d.MismatchError, match="same structure, keys"):
                    call(pair[rank], group=group)
        with pytest.raises(pyc10d.MismatchError, match=r"tree\['w'\]: float64\[2\]"):
            average({"w": x}, compression=["float16", None][rank])

    run(job, 2)


def test_bad_input_is_refused_and_the_group_goes_on():
    def job(rank, size):
        for call, kind, message in [
            (lambda: average({"n": [np.arange(3)]}), TypeError, r"tree\['n'\]\[0\] is of int64"),
            (lambda: average(Pair(1, "text")), TypeError, r"tree\.right: str is not"),
            (lambda: broadcast([{1, 2}]), TypeError, r"tree\[0\]: expected an array"),
            (lambda: broadcast([np.array([None])]), TypeError, "hold pointers"),
            (lambda: average({object(): 1}), TypeError, "keys of type object"),
            (lambda: average(np.timedelta64(4, "ns")), TypeError, "cannot hold a mean"),
            (lambda: broadcast(2**63), ValueError, "64 bits"),
            (lambda: broadcast(1, src=2), ValueError, "src"),
            (lambda: average(1, compression=["fp16"]), ValueError, "compression must be"),
        ]:
            with pytest.raises(kind, match=message):
                call()
        assert average(rank) == 0.5

    run(job, 2)


@pytest.mark.torch
def test_torch_tensors_pair_with_numpy_arrays(monkeypatch):
    use_torch(monkeypatch)

    def job(rank, size):
        import torch

        if rank:
            tree = [
                np.full((2, 3), 3, "f4"),
                np.full(4, 3, ml_dtypes.bfloat16),
                np.full(2, 3j, "c8"),
            ]
        else:
            weight = torch.ones(3, 2, requires_grad=True)
            tree = [weight.T, torch.ones(4, dtype=torch.bfloat16), torch.full((2,), -1j).conj()]
        assert average(tree) is tree
        return [each.tolist() for each in tree]

    assert run(job, 2) == [[[[2] * 3] * 2, [2] * 4, [2j] * 2]] * 2


def test_a_call_that_raises_on_one_rank_is_not_paired_with_its_next():
    def job(rank, size):
        def average_strictly(value):
            with np.errstate(over="raise"):
                return average(np.full(2, value), compression="float16").tolist()

        with pytest.raises(FloatingPointError):
            average_strictly(1e9)
        assert average_strictly(2.0 * rank) == [1, 1]
        if rank:
            with pytest.raises(FloatingPointError):
                average_strictly(1e9)
        with pytest.raises(pyc10d.MismatchError):
            average_strictly(1.0)

    run(job, 2)


def test_keys_that_a_dict_takes_for_equal_pair_up():
    def job(rank, size):
        number, word = enum.IntEnum("Number", "one").one, enum.StrEnum("Word", "a").a
        pairs = [(1, True), (1, 1.0), (1, number), ("a", word), (0.5, Fraction(1, 2)), (2, 2 + 0j)]
        for count, pair in enumerate(pairs):
            key = pair[rank]
            assert average({key: np.full(count + 1, 2.0 * rank), math.inf: None})[key][0] == 1

    run(job, 2)


def test_numbers_again_and_again():
    """From its second call on, a kind of tree takes a shorter path, which ranks need not share."""

    def body(rank, size):
        for step in range(4):
            for kind, mean_kind in [
                *((kind, float) for kind in (float, int)),
                *((kind, kind) for kind in (complex, np.float16, np.float32, np.complex64)),
                (np.int8, np.float64),
            ]:
                for _ in range(3):
                    mean = average(kind(2 * rank + step))
                    assert type(mean) is mean_kind and mean == step + 1
            for value in (0.0, 0, False):
                assert [average(value) for _ in range(3)] == [0.0] * 3
            means = []
            for turn in range(6):
                loss = [float, int, np.array][turn * rank % 3](2.0 * rank + turn)
                items = [("loss", loss), ("more", (np.float32(4 * rank), None, [6 * rank]))]
                means.append(average(dict(items[:: -1 if rank and turn % 2 else 1])))
            assert means == [{"loss": turn + 1, "more": (2, None, [3])} for turn in range(6)]
            # Enough kinds to displace each other's buffers, some of which are shared.
            for length in (*range(1, 10), 600, 601):
                for twist in range(2):
                    numbers = [(int if rank and twist else float)(2 * rank)] * length
                    assert average(numbers) == [1.0] * length
        average({"a": 1.0})
        with pytest.raises(pyc10d.MismatchError, match="same structure"):
            average({"b" if rank else "a": 1.0})

    run(body, 2)
