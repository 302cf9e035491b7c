"""What arrives of functions, classes, arrays and exceptions, through RPC and the object calls."""

import copy
import pickle
import threading
import weakref

import numpy as np
import pytest

from pyc10d import _pickling, rpc
from support.jobs import pyc10d_run, run_script
from support.workers import drive, echo


def test_a_scripts_names_are_the_receivers_own_beside_and_inside_a_lambda(tmp_path):
    program = """
        import dataclasses, enum, os, threading
        import numpy as np
        import pyc10d
        from pyc10d import _pickling, rpc

        rank, seen, lock, table = int(os.environ["RANK"]), [], threading.Lock(), np.ones(2**18)

        class Colour(enum.Enum):
            RED = 1

        @dataclasses.dataclass
        class Point:
            x: int

            class Inner:
                def owner(self):
                    return rank

        def record(value, *_):
            seen.append(value)
            return list(seen)

        def under_lock(function):
            with lock:
                return function(rank)

        def look_up(function):
            return function(table)

        class Refusal(Exception):
            pass

        def refuse():
            error = Refusal()
            error.hint, error.where = (lambda: 3), Point(rank)
            raise error

        pyc10d.init_process_group()
        pyc10d.all_gather_object(all := [None] * 2, (Point(rank), Colour.RED, lambda: Point(7)))
        assert all[1 - rank][:2] == (Point(1 - rank), Colour.RED) and all[1 - rank][2]() == Point(7)
        rpc.init_rpc(f"w{rank}")
        if rank == 0:
            offset = 100

            def is_even(n):
                return n == 0 or is_odd(n - 1)

            def is_odd(n):
                return n != 0 and is_even(n - 1)

            class Scaled(Point):
                def value(self):
                    return record(self.x + offset)

            assert rpc.rpc_sync(1, record, (1, lambda: 0)) == [1]
            assert rpc.rpc_sync(1, lambda: record(2)) == [1, 2]
            assert rpc.rpc_sync(1, lambda: Scaled(3).value()) == [1, 2, 103]
            assert rpc.rpc_sync(1, lambda: (is_even(10), Point.Inner().owner())) == (True, 1)
            assert rpc.rpc_sync(1, under_lock, (lambda r: r + offset,)) == 101
            assert rpc.rpc_sync(1, lambda: under_lock(str)) == "1"
            point, scaled, add = rpc.rpc_sync(1, lambda: (Point(1), Scaled(2), lambda: record(9)))
            assert (type(point), type(scaled), add(), seen) == (Point, Scaled, [9], [9])
            parts = _pickling.pack_buffers((look_up, lambda t: t[0]))
            assert sum(map(len, parts)) < table.nbytes / 100
            try:
                rpc.rpc_sync(1, refuse)
            except Refusal as error:
                seen.append((error.hint(), error.where))
            assert seen[-1] == (3, Point(1))
        rpc.shutdown()
    """
    done = run_script(tmp_path, program, pyc10d_run(2))
    assert done.returncode == 0, done.stderr


def copied(value):
    return _pickling.unpack([bytearray(part) for part in _pickling.pack_buffers(value)])


@pytest.mark.parametrize("length", [2, 3000])
@pytest.mark.parametrize("order", [(0, 3, 1, 2), (2, 0, 3, 1), (3, 2, 1, 0)])
def test_a_dense_array_keeps_its_order_in_memory(length, order):
    array = np.arange(length * 60.0).reshape(length, 3, 4, 5).transpose(order)
    array.flags.writeable = False
    arrived = copied(array)
    assert np.array_equal(arrived, array) and arrived.strides == array.strides
    assert arrived.flags.writeable


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3), (200, 200)])
def test_an_array_keeps_its_dtype_and_is_its_receivers_own(shape):
    noted = np.dtype("f4", metadata={"unit": "m"})
    for dtype in [*"?bBhHiIlLqQefdgFD", ">f4", "M8[s]", "U2", "i2,f4", noted]:
        array = np.ones(shape, dtype)
        first, second = copied([array, array])
        assert first is second and np.array_equal(first, array) and first.shape == shape
        assert first.dtype == array.dtype
        # NumPy 1 unpickles a datetime with empty metadata in place of none.
        assert (first.dtype.metadata or None) == array.dtype.metadata
        assert first.flags.writeable and first.flags.aligned


class Nested:
    def __init__(self, inside):
        self.inside = inside

    def __reduce__(self):
        return _pickling.unpack, (_pickling.pack_buffers(self.inside),)


def test_one_pickle_leaves_nothing_to_the_next():
    large = np.ones(10_000)
    with pytest.raises(TypeError):
        _pickling.pack_buffers([large, "text", threading.Lock()])
    assert len(_pickling.pack_buffers("text")) == 1
    assert copied(["text", Nested(["text", 1]), "text"]) == ["text", ["text", 1], "text"]
    assert copied(large).sum() == 10_000
    witness = weakref.ref(large)
    del large
    assert witness() is None


@pytest.mark.torch
def test_a_tensor_keeps_its_memory_format():
    import torch

    for shape, layout in [
        ((2, 3, 4, 5), torch.channels_last),
        ((1, 30, 40, 50), torch.channels_last),
        ((2, 3, 4, 5, 6), torch.channels_last_3d),
    ]:
        for dtype in (torch.float32, torch.bfloat16):
            tensor = torch.rand(shape).to(dtype, memory_format=layout).requires_grad_()
            for arrived in (copied(tensor), copied(torch.nn.Parameter(tensor))):
                assert torch.equal(arrived, tensor) and arrived.stride() == tensor.stride()
                assert arrived.requires_grad and arrived.is_leaf


class Tagged(np.ndarray):
    pass


@pytest.mark.parametrize("length", [4, 40_000])
def test_subclasses_of_arrays_keep_their_type_and_mask(length):
    masked = np.ma.masked_greater(np.arange(float(length)), 2)[::-1]
    for beside in (None, lambda: 0):
        arrived, tagged, _ = copied((masked, np.arange(length).view(Tagged), beside))
        assert arrived.tolist() == masked.tolist() and arrived.sum() == 3
        assert type(tagged) is Tagged and tagged[-1] == length - 1


class PickyError(Exception):
    def __init__(self, left, right):
        super().__init__(f"{left} and {right}")
        self.right = right


def throw(error_or_kind, *arguments):
    raise error_or_kind(*arguments) if arguments else error_or_kind


def test_a_remote_exception_can_be_pickled_and_raised_again():
    def caught(function, *arguments):
        with pytest.raises(Exception, match="'w1'") as raised:
            function(*arguments)
        return raised.value

    def body():
        for kind, *arguments in [
            (ValueError, "cause"),
            (KeyError, "cause"),
            (PickyError, "cause", 2),
            (UnicodeDecodeError, "ascii", b"x", 0, 1, "cause"),
            (FileNotFoundError, 2, "cause", "name"),
        ]:
            request = "w1", throw, (kind, *arguments)
            chained = rpc.rpc_async(*request).then(lambda done: done.value())
            for error in (caught(rpc.rpc_sync, *request), caught(chained.wait)):
                passed = rpc.rpc_sync("w1", echo, (error,))
                for twin in (pickle.loads(pickle.dumps(error)), copy.copy(error), passed):
                    assert type(twin) is type(error) and str(twin) == str(error)
                    assert getattr(twin, "right", 2) == getattr(twin, "errno", 2) == 2
                again = caught(rpc.rpc_sync, "w0", throw, (error,))
                assert isinstance(again, kind) and "cause" in str(again)

    drive(body)
