import contextlib
import gc
import pickle
import time
import weakref

import numpy as np
import pytest

from pyc10d import PeerLostError, rpc
from support.jobs import die
from support.workers import await_no_references, drive, echo, let_objects_go, reference_counts

_kept = []
_watched = weakref.WeakSet()


class Thing:
    def __init__(self, number):
        self.number = number
        _watched.add(self)


def living():
    return len(_watched)


def keep(reference):
    _kept.append(reference)


def kept_numbers():
    return [reference.to_here().number for reference in _kept]


def let_go():
    _kept.clear()


def pass_on(reference, route):
    if route:
        rpc.rpc_async(route[0], pass_on, (reference, route[1:]))
    else:
        keep(reference)


def test_what_a_reference_says_about_itself():
    def body():
        value = [1]
        own, other = rpc.RRef(value), rpc.remote("w1", np.ones, (3,))
        assert own.is_owner() and own.local_value() is own.to_here() is value
        assert not other.is_owner() and other.owner() == rpc.get_worker_info("w1")
        assert (other.owner_name(), other._get_type(), own._get_type(blocking=False).wait()) == (
            "w1",
            np.ndarray,
            list,
        )
        other._get_future().wait()
        assert other.confirmed_by_owner() and rpc.rpc_sync(
            "w2", rpc.RRef.confirmed_by_owner, (other,)
        )
        assert rpc.rpc_sync("w1", echo, ({"nested": [own]},))["nested"][0].local_value() is value
        with pytest.raises(RuntimeError, match="to_here"):
            other.local_value()
        with pytest.raises(RuntimeError, match="only by RPC"):
            pickle.dumps(own)

    drive(body, 3)


def test_a_reference_that_is_passed_on_and_dropped_lives_as_long_as_it_is_held(transport):
    def body():
        random = np.random.default_rng(0)
        for number in range(100):
            route = [*random.integers(0, 4, random.integers(4)).tolist(), 3]
            pass_on(rpc.remote(number % 3, Thing, (number,)), route)
        while len(numbers := rpc.rpc_sync("w3", kept_numbers)) < 100:
            time.sleep(0.01)
        assert sorted(numbers) == list(range(100))
        rpc.rpc_sync("w3", let_go)
        await_no_references(0, 1, 2, 3)
        while any(rpc.rpc_sync(worker, living) for worker in range(3)):
            let_objects_go(0, 1, 2)

    drive(body, 4, transport)


def make_two_hand_one_on_and_die():
    keep(rpc.remote("w1", Thing, (1,)))
    keep(rpc.remote("w1", Thing, (2,)))
    _kept[0].to_here(), _kept[1].to_here(), rpc.rpc_sync("w0", int)
    rpc.rpc_async("w0", keep, (_kept[1],))
    die()


def test_a_holders_death_frees_only_what_nobody_else_holds(transport):
    def body():
        with pytest.raises(PeerLostError):
            rpc.rpc_sync("w2", make_two_hand_one_on_and_die)
        while rpc.rpc_sync("w1", reference_counts)["owned"] != 1:
            time.sleep(0.01)
        assert kept_numbers() == [2]
        let_go()
        await_no_references("w0", "w1")

    drive(body, 3, transport, lost=[2])


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


async def raise_later(reference):
    raise ValueError


def test_failed_calls_leak_no_reference():
    def body():
        for worker in ("w0", "w1"):
            rpc.rpc_sync(worker, gc.disable)
        for function in (raise_later, lambda reference: (reference, (n for n in ()))):
            with contextlib.suppress(ValueError, TypeError):
                rpc.rpc_sync("w1", function, (rpc.RRef(1),))
        await_no_references("w0", "w1")
        for worker in ("w0", "w1"):
            rpc.rpc_sync(worker, gc.enable)
        with pytest.raises(rpc.RemoteError, match="cannot unpickle"):
            rpc.rpc_sync("w1", echo, ([Unloadable(), rpc.RRef(1)],))
        with pytest.raises(rpc.RemoteError, match="cannot unpickle"):
            rpc.remote("w1", echo, (Unloadable(),)).to_here()
        with pytest.raises(ZeroDivisionError):
            rpc.rpc_sync("w0", rpc.RRef.to_here, (rpc.remote("w1", divmod, (1, 0)),))
        with pytest.raises(TypeError):
            rpc.remote("w1", echo, ([rpc.RRef(1), (n for n in ())],))
        for worker in ("w0", "w1"):
            rpc.rpc_sync(worker, gc.collect)  # what pytest keeps of an exception is in a cycle
        await_no_references("w0", "w1")

    drive(body)
