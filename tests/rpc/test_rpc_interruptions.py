"""Finalizers, signal handlers, Ctrl-C and shortages in the middle of RPC."""

import contextlib
import gc
import operator
import os
import random
import resource
import signal
import threading
import time

import numpy as np
import pytest

from pyc10d import DistBackendError, DistError, DistTimeoutError, autograd, rpc
from pyc10d.futures import Future, wait_all
from pyc10d.tensor import Tensor
from support.jobs import IS_FREE_THREADED, launch, values_of
from support.workers import attempt, await_no_references, drive, echo

# Tells "at once" from a wait that only a timeout of minutes would end.
SOON_S = 20


def call_back(value):
    return rpc.rpc_sync("w0", echo, (value,))


def fetch(reference):
    return reference.to_here()


def backward():
    leaf = Tensor(np.ones(2), requires_grad=True)
    with autograd.context() as context:
        autograd.backward(context, [rpc.rpc_async("w1", operator.mul, (leaf, 3)).wait().sum()])
        assert autograd.get_gradients(context)[leaf].tolist() == [3, 3]


def use_rpc(choice):
    if choice == 0:
        assert rpc.rpc_async("w1", call_back, (1,)).then(Future.value).wait() == 1
    elif choice == 1:
        assert rpc.rpc_sync("w0", fetch, (rpc.remote("w1", echo, (2,)),)) == 2
    elif choice == 2:
        assert wait_all([rpc.rpc_async(to, fetch, (rpc.RRef(3),)) for to in (0, 1)]) == [3, 3]
    elif choice == 3:
        assert rpc.rpc_sync("w1", echo, (4,)) == 4
    else:
        backward()


@pytest.mark.parametrize("by", ["finalizer", "handler"])
def test_a_call_from_inside_the_library_works_or_is_refused(by):
    if by == "finalizer" and IS_FREE_THREADED:
        pytest.skip("a low threshold does not make this Python's collector run")

    def body():
        outcomes, end = [], time.monotonic() + 1.5

        def break_in(*_):
            try:
                outcomes.append(use_rpc(random.randrange(5)))
            except Exception as error:
                outcomes.append(error)
            if time.monotonic() < end:
                arm()

        class Cycle:
            __del__ = break_in

        def arm():
            if by == "handler":
                signal.setitimer(signal.ITIMER_REAL, random.uniform(2e-4, 2e-3))
            else:
                gc.set_threshold(random.randint(1, 30), 1, 1)
                cycle = Cycle()
                cycle.itself = cycle

        backward()  # importing is not what is tested
        gc.freeze()
        signal.signal(signal.SIGALRM, break_in)
        arm()
        while time.monotonic() < end:
            use_rpc(random.randrange(5))
        errors = [each for each in outcomes if each is not None]
        assert None in outcomes and all(type(each) is RuntimeError for each in errors), errors
        del errors, outcomes[:]

    drive(body, rpc_timeout=SOON_S, num_worker_threads=1)


def test_a_finalizer_may_wait_for_an_older_call():
    def body():
        futures, late = [], []

        class Waiter:
            def __del__(self):
                try:
                    futures[-1].wait(SOON_S)
                except RuntimeError as error:
                    late.append(isinstance(error, TimeoutError))
                if len(futures) < 300:
                    arm()

        def arm():
            waiter = Waiter()
            waiter.itself = waiter

        futures.append(rpc.rpc_async("w1", list))
        arm()
        for number in range(300):
            gc.set_threshold(1 + number % 20)
            futures.append(rpc.rpc_async("w1", echo, ([[number]],)))
            assert futures[-1].wait() == [[number]]
        assert not any(late)

    drive(body)


def test_a_graceful_shutdown_follows_ctrl_c_at_any_moment():
    def body():
        backward()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for turn in range(600):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    use_rpc(turn % 5)
                time.sleep(0.001)
        gc.collect()
        for choice in range(5):
            use_rpc(choice)
        rpc.shutdown(timeout=SOON_S)

    drive(body)


@pytest.mark.parametrize("call", [rpc.rpc_sync, rpc.rpc_async])
def test_ctrl_c_while_a_call_waits_for_room_leaks_no_reference(call):
    def body():
        pid = rpc.rpc_sync("w1", os.getpid)
        os.kill(pid, signal.SIGSTOP)
        try:
            unread = rpc.rpc_async("w1", len, (np.zeros(48 << 20, np.uint8),))
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            with pytest.raises(KeyboardInterrupt):
                call("w1", fetch, (rpc.RRef(3),))
        finally:
            os.kill(pid, signal.SIGCONT)
        assert unread.wait() == 48 << 20
        gc.collect()
        await_no_references("w0", "w1")

    drive(body)


def test_shutdown_can_be_called_again_after_ctrl_c(tmp_path):
    def body(rank):
        if rank == 0:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                rpc.shutdown()
            rpc.rpc_sync("w1", (tmp_path / "interrupted").touch)
        while not (tmp_path / "interrupted").exists():
            time.sleep(0.01)
        rpc.shutdown(timeout=SOON_S)

    values_of(attempt(body))


def test_a_signal_handler_or_a_callback_may_shut_down():
    def body(rank):
        if rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: rpc.shutdown(timeout=SOON_S))
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            with pytest.raises(DistError, match="shut down") as raised:
                rpc.rpc_sync("w1", time.sleep, (1000,))
            assert not isinstance(raised.value, TimeoutError)
        else:
            call = rpc.rpc_async("w1", time.sleep, (0.1,))
            call.then(lambda _: rpc.shutdown(timeout=SOON_S)).wait()

    values_of(attempt(body))


def test_references_and_futures_outlive_a_shutdown_and_a_fork():
    def body():
        pending = rpc.rpc_async("w1", time.sleep, (0.5,)).then(id)
        cycle = [rpc.remote("w1", int), rpc.RRef(1)]
        if (child := os.fork()) == 0:
            try:
                del cycle
                pending.wait(SOON_S)
            except DistError as error:
                os._exit("forked" not in str(error))
            os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        cycle.append(cycle)
        rpc.shutdown()
        with pytest.raises(RuntimeError, match="init_rpc"):
            cycle[0].to_here()
        del cycle
        gc.collect()

    drive(body)


@pytest.mark.parametrize("owner", ["w0", "w1"])
def test_the_timeout_of_remote_ends_the_waits_for_its_value(owner):
    def body():
        for wait in (rpc.RRef.to_here, lambda reference: reference.rpc_sync().real()):
            permit = rpc.remote(owner, threading.Event)
            reference = rpc.remote(owner, lambda p: p.local_value().wait(), (permit,), timeout=0.2)
            with pytest.raises(DistTimeoutError, match=r"0\.2 s"):
                wait(reference)
            permit.rpc_sync().set()
        assert rpc.remote(owner, time.sleep, (0.05,), timeout=SOON_S).to_here() is None

    drive(body)


def leave_spare_memory(mib):
    with open("/proc/self/statm") as statm:
        used = int(statm.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (mib << 20), resource.RLIM_INFINITY))


def test_a_message_too_large_for_its_receiver_fails_its_call_and_leaks_nothing(transport):
    def fail_each_way():
        large = np.zeros(2**28, "u1")
        wait_all([rpc.rpc_async("w1", time.sleep, (0.05,)) for _ in range(3)])  # starts threads
        rpc.rpc_sync("w1", leave_spare_memory, (60,))
        for call in (
            lambda: rpc.remote("w1", len, (large, rpc.RRef(1))).to_here(),
            lambda: rpc.rpc_sync("w1", len, (large, rpc.RRef(1))),
            lambda: rpc.rpc_sync("w1", rpc.rpc_sync, ("w0", np.zeros, (large.size, "u1"))),
        ):
            with pytest.raises(MemoryError, match=r"'w1'.* has no memory"):
                call()

    def body():
        fail_each_way()
        gc.collect()
        await_no_references("w0", "w1")

    drive(body, 2, transport)


def test_a_function_that_cannot_be_relieved_raises_instead_of_waiting():
    def body():
        rpc.rpc_sync("w1", threading.stack_size, (1 << 50,))
        with pytest.raises(DistBackendError, match="cannot start a thread"):
            rpc.rpc_sync("w1", rpc.rpc_sync, ("w1", int))
        rpc.rpc_sync("w1", threading.stack_size, (0,))
        assert rpc.rpc_sync("w1", rpc.rpc_sync, ("w1", int)) == 0

    drive(body, num_worker_threads=1)


def test_init_rpc_without_threads_is_loud_and_can_be_repeated():
    def body(_):
        threading.stack_size(1 << 50)
        with pytest.raises(RuntimeError, match="thread"):
            rpc.init_rpc("alone")
        threading.stack_size(0)
        rpc.init_rpc("alone")
        assert rpc.rpc_sync("alone", int) == 0
        rpc.shutdown()

    values_of(launch(body, 1))


def test_init_rpc_times_out():
    def body(rank):
        if rank == 0:
            with pytest.raises(DistTimeoutError):
                rpc.init_rpc("w0", timeout=0.3)

    values_of(launch(body, 2))


def test_each_of_many_deadlines_is_kept():
    def body():
        gate = rpc.remote("w1", threading.Event)
        blocker = gate.rpc_async().wait()
        time.sleep(0.1)
        calls = [rpc.rpc_async("w1", int, timeout=0.3 / n if n % 2 else 0) for n in range(1, 3000)]
        for call in calls[::2]:
            with pytest.raises(DistTimeoutError):
                call.wait()
        assert not any(call.done() for call in [blocker, *calls[1::2]])
        rpc.shutdown(graceful=False)

    drive(body, num_worker_threads=1)
