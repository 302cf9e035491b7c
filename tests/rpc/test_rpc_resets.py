"""The network resets connections between workers that are alive."""

import collections
import contextlib
import ctypes
import gc
import operator
import os
import signal
import socket
import subprocess
import threading
import time

import numpy as np
import pytest

from pyc10d import DistNetworkError, PeerLostError, autograd, rpc
from pyc10d.futures import wait_all
from pyc10d.tensor import Tensor
from support.jobs import die, values_of
from support.workers import attempt, await_no_references, drive, echo

_runs = collections.Counter()


def reset_own_connections():
    """Connecting to no address aborts a TCP connection, and both ends see a reset."""
    libc, count = ctypes.CDLL(None), 0
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), socket.fromfd(fd, socket.AF_INET, 0) as own:
            if own.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP:
                own.getpeername()  # raises for a listener
                count += libc.connect(own.fileno(), bytes(16), 16) == 0
    return count


def run_once(number, *_):
    _runs[number] += 1
    return number


def runs():
    return _runs


def test_small_calls_run_once_and_the_server_keeps_serving():
    def body():
        futures, resets = [], 0
        for number in range(600):
            futures.append(rpc.rpc_async("w1", run_once, (number, rpc.RRef(number))))
            if number % 200 == 50:
                futures[-20].wait()
                resets += reset_own_connections()
            elif number % 200 == 150:
                resets += rpc.rpc_sync("w1", reset_own_connections)
        assert resets >= 6 and wait_all(futures) == list(range(600))
        assert rpc.rpc_sync("w1", runs) == dict.fromkeys(range(600), 1)
        await_no_references("w0", "w1")

    drive(body, 2, "tcp")


@pytest.mark.parametrize("how", ["rpc_async", "remote"])
def test_a_large_request_that_is_cut_fails_alone_and_leaks_nothing(how):
    def body():
        pid, kept = rpc.rpc_sync("w1", os.getpid), rpc.remote("w1", int, (7,))
        leaf, large = Tensor(np.ones(3), requires_grad=True), np.ones(2**23)
        with autograd.context() as context:
            doubled = rpc.rpc_sync("w1", operator.add, (leaf, leaf))
            os.kill(pid, signal.SIGSTOP)
            small = rpc.rpc_async("w1", run_once, (3,))
            cut = getattr(rpc, how)("w1", run_once, (1, large, kept, rpc.RRef(1), leaf))
            reset_own_connections()
            os.kill(pid, signal.SIGCONT)
            with pytest.raises(DistNetworkError, match="has not run"):
                cut.to_here() if how == "remote" else cut.wait()
            autograd.backward(context, [doubled.sum()])
            assert autograd.get_gradients(context)[leaf].tolist() == [2, 2, 2]
        assert (small.wait(), kept.to_here(), rpc.rpc_sync("w1", runs)) == (3, 7, {3: 1})
        assert rpc.rpc_sync("w1", np.sum, (large,)) == large.size

    def body_and_check():
        body()
        gc.collect()  # what pytest keeps of an exception is in a cycle
        await_no_references("w0", "w1")

    drive(body_and_check, 2, "tcp")


def stop_the_caller_and_return_much(pid):
    def reset_midway():
        reset_own_connections()
        os.kill(pid, signal.SIGCONT)

    class Last:
        def __reduce__(self):
            threading.Timer(0.5, reset_midway).start()
            return int, ()

    os.kill(pid, signal.SIGSTOP)
    return np.zeros(2**23), rpc.RRef(run_once(1)), Last()


def test_a_large_result_that_is_cut_fails_its_call_and_leaks_nothing():
    def body():
        with pytest.raises(DistNetworkError, match="has run"):
            rpc.rpc_sync("w1", stop_the_caller_and_return_much, (os.getpid(),))
        assert rpc.rpc_sync("w1", runs) == {1: 1}
        gc.collect()
        await_no_references("w0", "w1")

    drive(body, 2, "tcp")


def test_a_death_after_a_reset_is_still_reported_at_once():
    def reset_and_die():
        reset_own_connections()
        die()

    def body():
        start = time.monotonic()
        with pytest.raises(PeerLostError, match="'w1'"):
            rpc.rpc_sync("w1", reset_and_die)
        assert time.monotonic() - start < 5

    drive(body, 2, "tcp", lost=[1])


def test_a_server_in_shutdown_outlasts_a_reset(tmp_path):
    def body(rank):
        if rank == 1:
            rpc.shutdown()
            return (tmp_path / "finished").exists()
        assert rpc.rpc_sync("w1", echo, (1,)) == 1 and reset_own_connections()
        time.sleep(0.6)
        assert rpc.rpc_sync("w1", echo, (2,)) == 2
        return (tmp_path / "finished").touch()

    assert values_of(attempt(body, 2, "tcp"))[1]


@pytest.mark.parametrize("resetter", [0, 1])
def test_a_reset_that_only_one_end_sees(network, resetter):
    def reset_in_silence():
        rules = """add table inet mute
            add chain inet mute out { type filter hook output priority 0; }
            add rule inet mute out tcp flags rst drop"""
        subprocess.run(["nft", rules], check=True)
        count = reset_own_connections()
        subprocess.run(["nft", "delete table inet mute"], check=True)
        return count

    def body(rank):
        rpc.init_rpc(f"w{rank}")
        if rank == 0:
            assert rpc.rpc_sync("w1", echo, (1,)) == 1
            assert rpc.rpc_sync(resetter, reset_in_silence) > 0
            assert rpc.rpc_sync("w1", echo, (2,)) == 2
        rpc.shutdown()

    values_of(network.launch(body, [0, 1]))
