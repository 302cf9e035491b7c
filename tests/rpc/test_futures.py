import asyncio
import concurrent.futures
import gc
import importlib.util
import os
import pickle
import signal
import threading
import traceback
import weakref
from datetime import timedelta

import pytest

from pyc10d import DistTimeoutError, _blocking
from pyc10d.futures import Future, collect_all, wait_all
from support.jobs import PATIENCE_S, require, run_script, spawn, values_of


def soon(function, *arguments):
    threading.Timer(0.02, function, arguments).start()


def test_a_result_reaches_every_waiter():
    future = Future[int]()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        waits = [pool.submit(future.wait) for _ in range(4)]
        assert not future.done()
        soon(future.set_result, 7)
        assert [future.wait(), future.value(), *wait_all(waits)] == [7] * 6


def test_an_exception_is_raised_each_time_with_the_same_traceback():
    future, depths = Future(), set()
    future.set_exception(KeyError("lost"))
    for _ in range(3):
        with pytest.raises(KeyError, match="lost") as raised:
            future.wait()
        depths.add(len(traceback.extract_tb(raised.tb)))
    assert len(depths) == 1


@pytest.mark.parametrize("timeout", [0, 0.01, timedelta(milliseconds=10)])
def test_a_timeout_leaves_the_future_pending(timeout):
    future = Future()
    with pytest.raises(DistTimeoutError, match="still pending"):
        future.wait(timeout)
    future.set_result(1)
    assert future.wait(timeout) == 1


@pytest.mark.parametrize(
    ("misuse", "kind", "words"),
    [
        (lambda f: f.value(), RuntimeError, "call wait"),
        (lambda f: (f.set_result(1), f.set_result(2)), RuntimeError, "only once"),
        (lambda f: (f.set_result(1), f.set_exception(OSError())), RuntimeError, "only once"),
        (lambda f: f.set_exception(OSError), TypeError, "instance"),
        (lambda f: f.then(3), TypeError, "callback"),
        (lambda f: f.wait("1"), TypeError, "timeout"),
        (lambda f: f.wait(-1), ValueError, "timeout"),
        (lambda f: collect_all([f, None]), TypeError, "NoneType"),
        (lambda f: Future(devices=["cuda:0"]), ValueError, "CPUs only"),
        (pickle.dumps, TypeError, "pickled"),
    ],
)
def test_misuse(misuse, kind, words):
    with pytest.raises(kind, match=words):
        misuse(Future())


def test_a_failing_callback_stops_no_other(caplog):
    future, seen = Future(), []
    future.add_done_callback(lambda f: seen.append(1))
    future.add_done_callback(lambda f: 1 / 0)
    failed = future.then(lambda f: [][0]).then(Future.value)
    future.then(Future.value).set_result("taken")
    future.add_done_callback(lambda f: seen.append(2))
    future.set_result(None)
    future.add_done_callback(lambda f: seen.append(3))
    assert seen == [1, 2, 3]
    assert "ZeroDivisionError" in caplog.text
    with pytest.raises(IndexError):
        failed.wait()


def test_ctrl_c_in_a_callback_is_raised_after_the_others():
    def interrupted(_):
        raise KeyboardInterrupt

    future = Future()
    future.add_done_callback(interrupted)
    later = future.then(Future.value)
    with pytest.raises(KeyboardInterrupt):
        future.set_result(1)
    assert later.value() == 1


def test_a_stored_ctrl_c_interrupts_only_those_who_wait():
    first, second = Future(), Future()
    last = collect_all([first.then(Future.value), second])
    first.set_exception(KeyboardInterrupt())
    second.set_result(None)
    with pytest.raises(KeyboardInterrupt):
        last.wait()


def test_a_callback_may_complete_and_wait_for_other_futures():
    def nested(outer):
        inner = Future()
        doubled = inner.then(lambda f: 2 * f.value())
        inner.set_result(outer.value())
        return doubled.wait(0)

    future = Future()
    result = future.then(nested)
    future.set_result(4)
    assert result.value() == 8


@pytest.mark.parametrize("link", [lambda f: f, lambda f: collect_all([f, f])])
def test_a_long_chain_is_driven_and_finished_without_recursion(link):
    first = last = Future()
    first._driver = lambda seconds: first.set_result(0)
    steps = []
    for _ in range(10_000):
        last = link(last).then(steps.append)
    last.wait()
    assert len(steps) == 10_000


def test_each_driver_is_called_once_with_the_time_left():
    left, right, calls = Future(), Future(), []
    left._driver = right._driver = calls.append
    with pytest.raises(DistTimeoutError):
        collect_all([left, left.then(id), right]).wait(0.01)
    assert len(calls) == 2
    assert 0.01 >= calls[0] >= calls[1] >= 0


def test_a_finished_future_holds_neither_parents_nor_driver():
    def driver(seconds):
        pass

    parent = Future()
    child = parent.then(id)
    child._driver = driver
    parent.set_result(0)
    references = [weakref.ref(parent), weakref.ref(driver)]
    del parent, driver
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_before_blocking_is_called_only_by_a_wait_that_blocks(monkeypatch):
    driven, blocked = Future(), Future()
    driven._driver = driven.set_result
    monkeypatch.setattr(_blocking.this_thread, "hook", lambda: blocked.set_result(1))
    assert driven.wait() is None
    assert not blocked.done()
    assert blocked.wait() == blocked.wait() == 1


def test_collect_all_fails_as_soon_as_a_member_does():
    members = [Future() for _ in range(3)]
    collected = collect_all(iter(members))
    members[2].set_exception(KeyError())
    assert collected.done()
    members[1].set_exception(IndexError())
    members[0].set_result(0)
    with pytest.raises(KeyError):
        collected.wait()
    assert collect_all(members[:1]).wait() == members[:1]
    assert wait_all([]) == []


def test_racing_threads_complete_once_and_run_each_callback_once():
    members, seen = [Future() for _ in range(2000)], []

    def race():
        wins = 0
        for member in members:
            member.add_done_callback(seen.append)
            try:
                member.set_result(None)
                wins += 1
            except RuntimeError:
                pass
        return wins

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert sum(wait_all([pool.submit(race) for _ in range(4)])) == len(members)
    assert len(seen) == 4 * len(members)


def test_awaiting_on_one_loop_after_another(caplog):
    future = Future()

    async def awaited(seconds):
        return await asyncio.wait_for(future, seconds)

    with pytest.raises(TimeoutError):
        asyncio.run(awaited(0.01))
    soon(future.set_result, 5)
    assert asyncio.run(awaited(PATIENCE_S)) == asyncio.run(awaited(PATIENCE_S)) == 5
    assert not caplog.text


def test_a_cancelled_concurrent_future_fails():
    foreign = concurrent.futures.Future()
    foreign.cancel()
    with pytest.raises(concurrent.futures.CancelledError):
        wait_all([foreign])


def test_ctrl_c():
    def interrupted(_):
        _blocking.this_thread.hook = lambda: soon(os.kill, os.getpid(), signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            Future().wait()

    values_of(spawn(interrupted, 1))


@pytest.mark.torch
def test_futures_of_torch(tmp_path):
    require(importlib.util.find_spec("torch"), "torch is not installed")
    source = """
        import sys
        from pyc10d.futures import collect_all
        assert not {"torch", "asyncio"} & set(sys.modules)
        import torch

        good, bad = torch.futures.Future(), torch.futures.Future()
        fine, failed = collect_all([good, good.then(lambda f: 2)]), collect_all([bad])
        good.set_result(1)
        bad.set_exception(KeyError("lost"))
        print([future.value() for future in fine.wait()], failed)
    """
    done = run_script(tmp_path, source)
    assert done.stdout == "[1, 2] <Future failed with KeyError('lost')>\n", done.stderr
