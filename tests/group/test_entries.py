"""Plain calls take an entry's fast path in C, and others go through cffi. The two must agree."""

import array
import copy
import inspect
import pickle
import random
import sys
import threading
import warnings
import weakref
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import pyc10d
from pyc10d._native import CALLS
from pyc10d.group.communicator import Communicator
from pyc10d.group.process_group import communicator_of
from support.jobs import await_file, run
from support.torch_ranks import use_torch


def read_only(array):
    array.flags.writeable = False
    return array


def numpy_kinds():
    return [
        lambda a: a,
        lambda a: a.astype(ml_dtypes.bfloat16),
        lambda a: a.astype(">f4"),
        lambda a: a.astype(np.int32),
        lambda a: np.repeat(a, 2)[::2],
        lambda a: a.reshape(1, -1),
        lambda a: a[1:],
        lambda a: a[:0],
        lambda a: a[0:1].reshape(()),
        read_only,
    ]


def torch_kinds():
    import torch

    def freed(a):
        whole = torch.tensor(np.concatenate([a, a]))
        view = whole[len(a) :]
        whole.untyped_storage().resize_(0)
        return view

    warnings.simplefilter("ignore")
    return [
        torch.tensor,
        lambda a: torch.tensor(a).bfloat16(),
        lambda a: torch.tensor(a, requires_grad=True),
        lambda a: torch.tensor(-a)._neg_view(),
        lambda a: (torch.tensor(a) * 1j).conj(),
        lambda a: torch.tensor(a).repeat_interleave(2)[::2],
        lambda a: torch.tensor(a).reshape(1, -1),
        lambda a: torch.tensor(a[0]),
        lambda a: torch.tensor(a).to_sparse(),
        lambda a: torch.tensor(a).reshape(1, -1).to_sparse_csr(),
        lambda a: torch.tensor(a).to("meta"),
        lambda a: torch.nested.nested_tensor([torch.tensor(a)]),
        lambda a: torch.quantize_per_tensor(torch.tensor(a), 1, 0, torch.qint8),
        freed,
    ]


def through_cffi(function):
    """Without the entries, which would also count a refused call."""

    def call(*given, **named):
        with (
            communicator_of(pyc10d.group.WORLD).counting(CALLS[function.__name__].collective),
            mock.patch.object(Communicator, "call", Communicator.call.__wrapped__),
        ):
            return function.__wrapped__(*given, **named)

    return call


def outcome(rank, size, kinds, seed, async_op, uses_cffi):
    """Ranks must all refuse a call or all make it, so only a lone one mixes kinds."""
    draws, made = random.Random(seed), []
    usual, count = draws.choice([kinds[0], *kinds]), draws.choice([1, 4, 3000])

    if usual is read_only and size > 1:  # a root would refuse what the others do not
        usual = kinds[0]

    def array(blocks=1):
        kind = draws.choice(kinds) if size == 1 and draws.random() < 0.2 else usual
        made.append(kind(np.arange(blocks * count, dtype=np.float32) % 8 + rank + len(made)))
        return made[-1]

    def arrays():
        return [array()] * size if draws.random() < 0.1 else [array() for _ in range(size)]

    def in_place(gathers):
        whole = np.arange(size * count, dtype=np.float32) + rank
        made.append(whole)
        block = whole[(rank + draws.randrange(2)) % size * count :][:count]
        return (whole, block) if gathers else (block, whole)

    def at_root():
        blocks = [usual(np.full(count, float(r), np.float32)) for r in range(size)]
        made.extend(blocks)
        return blocks if rank == size - 1 else None

    def own():
        made.append(usual(np.full(count, rank + 5, np.float32)))
        return made[-1]

    function, arguments = draws.choice(
        [
            lambda: (pyc10d.all_reduce, [array()]),
            lambda: (pyc10d.all_gather_into_tensor, [array(size), array()]),
            lambda: (pyc10d.all_gather_into_tensor, in_place(True)),
            lambda: (pyc10d.reduce_scatter_tensor, [array(), array(size)]),
            lambda: (pyc10d.reduce_scatter_tensor, in_place(False)),
            lambda: (pyc10d.all_to_all_single, [array(size), array(size)]),
            lambda: (pyc10d.all_to_all_single, [array(size)] * 2),
            lambda: (pyc10d.scan, [array(), array()]),
            lambda: (pyc10d.exscan, [array()] * 2),
            lambda: (pyc10d.all_gather, [arrays(), array()]),
            lambda: (pyc10d.reduce_scatter, [array(), arrays()]),
            lambda: (pyc10d.all_to_all, [arrays(), arrays()]),
            lambda: (pyc10d.reduce, [own(), size - 1]),
            lambda: (pyc10d.gather, [own(), at_root(), size - 1]),
            lambda: (pyc10d.scatter, [own(), at_root(), size - 1]),
        ]
    )()
    try:
        if work := (through_cffi(function) if uses_cffi else function)(
            *arguments, async_op=async_op
        ):
            work.wait()
    except (TypeError, ValueError) as error:
        return repr(error)
    return [each.tolist() for each in made]


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    "make_kinds", [numpy_kinds, pytest.param(torch_kinds, marks=pytest.mark.torch)]
)
def test_both_paths_give_the_same_results_and_errors(make_kinds, size, monkeypatch):
    if make_kinds is torch_kinds:
        use_torch(monkeypatch)

    def body(rank, size):
        kinds, refused = make_kinds(), 0
        for seed in range(250):
            expected = outcome(rank, size, kinds, seed, seed % 2 == 0, True)
            assert outcome(rank, size, kinds, seed, False, False) == expected, seed
            assert outcome(rank, size, kinds, seed, True, False) == expected, seed
            refused += isinstance(expected, str)
        assert 5 < refused < 200

    run(body, size, timeout=20)


@pytest.mark.parametrize("kind", ["array", pytest.param("torch", marks=pytest.mark.torch)])
def test_transfers_and_rows_of_each_kind_on_both_paths(kind, monkeypatch):
    if kind == "torch":
        use_torch(monkeypatch)

    def check(make, path, rank):
        def filled(*values):
            return make(np.array(values, np.float32))

        other, room = 1 - rank, filled(9, 9, 9)
        assert (
            path(pyc10d.sendrecv)(filled(rank, 1, 2), room, other, send_tag=4, recv_tag=None).tag
            == 4
        )
        assert room.tolist() == [other, 1, 2]
        path(pyc10d.sendrecv)(room, room, other, other)
        assert room.tolist() == [rank, 1, 2]
        for values in [(5,), (6, 7), (1, 2, 3, 4)]:
            pyc10d.send(filled(*values), other, tag=3)
        assert path(pyc10d.probe)(other) == path(pyc10d.recv_into)(room, tag=None)
        assert room.tolist() == [5, 1, 2]
        assert path(pyc10d.irecv_into)(room, other, tag=3).status().size == 2
        assert room.tolist() == [6, 7, 2]
        with pytest.raises(pyc10d.TruncationError):
            path(pyc10d.recv_into)(room, other, tag=3)

        path(pyc10d.scan)(room, filled(1, 2, rank))
        assert room.tolist() == [1 + rank, 2 + 2 * rank, rank]
        pyc10d.send_object([room], other, tag=8)
        [copy], status = pyc10d.recv_object(tag=None)
        assert (copy.tolist()[2], copy.dtype, status.tag) == (other, room.dtype, 8)
        rows = filled(0, 0, 0, 0).reshape(2, 2)
        path(pyc10d.all_gather)(rows, filled(rank, 5))
        assert rows.tolist() == [[0, 5], [1, 5]]
        path(pyc10d.gather)(filled(7, rank), None if rank else rows, 0)
        assert rank or rows.tolist() == [[7, 0], [7, 1]]

    def body(rank, size):
        kinds = torch_kinds() if kind == "torch" else numpy_kinds()
        for make in [*kinds[:4], kinds[5 if kind == "torch" else 4]]:  # the last is strided
            for path in (lambda function: function, through_cffi):
                check(make, path, rank)

    run(body, 2, timeout=20)


def plain_arguments(make, rank):
    """For each row of the call table, on two ranks."""
    pair = [make(2), make(2)]
    return {
        "all_reduce": (make(2), pyc10d.ReduceOp.MAX),
        "all_reduce_coalesced": (pair,),
        "reduce": (make(2), 1),
        "reduce_scatter": (make(2), pair),
        "reduce_scatter_tensor": (make(2), make(4)),
        "broadcast": (make(2), 1),
        "all_gather": ([make(1), make(3)], make(1 + 2 * rank)),
        "all_gather_into_tensor": (make(4), make(2)),
        "gather": (make(2), None if rank else pair),
        "scatter": (make(2), None if rank else pair),
        "all_to_all": (pair, [make(2), make(2)]),
        "all_to_all_single": (make(2 + 4 * rank), make(4), [1 + 2 * rank] * 2, [1, 3]),
        "barrier": (),
        **dict.fromkeys(("scan", "exscan"), (make(2), make(2))),
        "send": (make(2), 1 - rank),
        "probe": (1 - rank,),
        "iprobe": (),
        **dict.fromkeys(("recv", "isend", "irecv"), (make(2), 1 - rank)),
        "sendrecv": (make(2), make(2), 1 - rank, 1 - rank),
        **dict.fromkeys(("recv_into", "irecv_into"), (make(3), rank)),
    }


def frames_entered(function, arguments, options):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        if isinstance(work := function(*arguments, **options), pyc10d.Work):
            work.wait()
    finally:
        sys.setprofile(None)
    return names


@pytest.mark.parametrize(
    "kind", ["array", "buffer", pytest.param("torch", marks=pytest.mark.torch)]
)
def test_plain_calls_enter_hardly_any_python(kind, monkeypatch):
    if kind == "torch":
        use_torch(monkeypatch)

    collectives = {name: spec.collective for name, spec in CALLS.items() if "bytes" not in name}

    def make(count):
        if kind == "torch":
            return sys.modules["torch"].zeros(count)
        return np.zeros(count) if kind == "array" else array.array("d", [0] * count)

    def body(rank, size):
        pyc10d.all_reduce(make(1))  # the entries learn of torch from the first tensor
        table = plain_arguments(make, rank)
        assert table.keys() == collectives.keys()
        for owner in (pyc10d, pyc10d.group.WORLD):
            for name, arguments in table.items():
                # A coalesced call in the background makes a future, which is Python's work.
                returns_work = collectives[name] and not name.endswith("coalesced")
                for options in [{}, {"async_op": True}][: 1 + bool(returns_work)]:
                    if name.endswith("recv_into"):
                        pyc10d.isend(make(2), rank)
                    names = frames_entered(getattr(owner, name), arguments, options)
                    assert len(names) <= 3, (owner, name, options, names)

    run(body, 2)


def test_objects_enter_python_only_to_be_pickled():
    def body(rank, size):
        for owner in (pyc10d, pyc10d.group.WORLD):
            for send, receive in [("send", "irecv"), ("isend", "recv")]:
                names = frames_entered(getattr(owner, f"{send}_object"), (1.5, rank), {"tag": 2})
                names += frames_entered(getattr(owner, f"{receive}_object"), (), {"tag": None})
                assert len(names) <= 7, names

    run(body, 1)


def test_a_function_with_an_entry_is_still_like_a_function():
    function = pyc10d.all_reduce
    assert pickle.loads(pickle.dumps(function)) is function is copy.deepcopy(function)
    assert weakref.ref(function)() is function
    assert inspect.isroutine(function) and "all_reduce" in repr(function)
    assert "algorithm" in inspect.signature(function).parameters and function.__doc__
    with pytest.raises(TypeError, match="missing 1 required"):
        function()


def test_a_mock_of_a_function_with_an_entry_knows_its_parameters():
    assert inspect.getfullargspec(pyc10d.all_reduce).kwonlyargs == ["algorithm"]
    with mock.patch("pyc10d.all_reduce", autospec=True) as mocked:
        pyc10d.all_reduce(1)
        mocked.assert_called_once_with(tensor=1)
        with pytest.raises(TypeError, match="asinc_op"):
            pyc10d.all_reduce(1, asinc_op=True)


def test_arguments_by_keyword():
    def body(rank, size):
        x, y, z = (np.full(2, rank + 1.0) for _ in range(3))
        pyc10d.all_reduce(x, op=pyc10d.ReduceOp.MAX)
        pyc10d.all_reduce(op=pyc10d.ReduceOp.MIN, tensor=y)
        pyc10d.broadcast(z, src=1)
        with pytest.raises(TypeError, match="multiple values"):
            pyc10d.broadcast(z, 1, src=1)
        assert (x[0], y[0], z[0]) == (3, 1, 2)
        pair = pyc10d.new_group([1, 2])
        if rank:
            x[:] = y[:] = rank
            pyc10d.all_reduce(x, group=pair, async_op=False, algorithm="ring")
            pyc10d.broadcast(y, 1, pair)
            assert (x[0], y[0]) == (3, 1)

    run(body, 3)


def test_a_small_call_that_has_to_wait_lets_other_threads_run(transport, tmp_path):
    def body(rank, size):
        if rank == 0:
            threading.Timer(0.2, (tmp_path / "ran").touch).start()
        else:
            await_file(tmp_path / "ran")
        pyc10d.barrier()

    run(body, 2, transport, timeout=10)
