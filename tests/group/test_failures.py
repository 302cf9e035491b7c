import os
import signal
import threading
import time

import numpy as np
import pytest

import pyc10d
from pyc10d import DistTimeoutError, PeerLostError
from support.jobs import attempt, die, run


def assert_all_name(outcomes, guilty, kind, words=""):
    for rank, outcome in enumerate(outcomes):
        if rank != guilty:
            assert isinstance(outcome.error, kind), outcome.trace
            assert outcome.error.ranks == [guilty], outcome.trace
            assert f"rank {guilty}" in str(outcome.error) and words in str(outcome.error)


@pytest.mark.parametrize("guilty", [0, 3])
@pytest.mark.parametrize(("count", "algorithm"), [(3, "auto"), (10**6, "auto"), (10**6, "ring")])
def test_a_rank_killed_in_mid_call_is_named_by_every_survivor(guilty, count, algorithm, transport):
    def body(rank, size):
        if rank == guilty:
            threading.Timer(0.05, die).start()
        array = np.zeros(count)
        while True:
            pyc10d.all_reduce(array, algorithm=algorithm)

    assert_all_name(attempt(body, 5, transport), guilty, PeerLostError)


def test_a_rank_that_died_between_calls(transport):
    def body(rank, size):
        pyc10d.barrier()
        time.sleep(0.1 if rank == 1 else 0.3)
        if rank == 1:
            die()
        pyc10d.barrier()

    assert_all_name(attempt(body, 3, transport), 1, PeerLostError, "died")


def test_a_rank_that_exits_early(transport):
    def body(rank, size):
        if rank != 2:
            pyc10d.all_reduce(np.ones(3))

    assert_all_name(attempt(body, 4, transport), 2, PeerLostError, "exited")


def test_a_frozen_rank_is_named_at_the_timeout(transport):
    def body(rank, size):
        if rank == 2:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGSTOP)
        pyc10d.all_reduce(np.ones(3))

    outcomes = attempt(body, 4, transport, timeout=2, stuck=[2])
    assert_all_name(outcomes, 2, DistTimeoutError, "frozen")
    assert isinstance(outcomes[0].error, TimeoutError)


def test_a_late_rank_is_told_apart_from_a_frozen_one(transport):
    def body(rank, size):
        if rank == 2:
            time.sleep(1000)
        pyc10d.all_reduce(np.ones(3))

    outcomes = attempt(body, 4, transport, timeout=2, stuck=[2])
    assert_all_name(outcomes, 2, DistTimeoutError, "had not reached")


@pytest.mark.parametrize("algorithm", ["auto", "ring"])
def test_ctrl_c_ends_a_wait_and_breaks_the_group(algorithm, transport, tmp_path):
    def body(rank, size):
        if rank == 0:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                pyc10d.all_reduce(np.ones(3), algorithm=algorithm)
            (tmp_path / "interrupted").touch()
        while not (tmp_path / "interrupted").exists():
            time.sleep(0.01)
        with pytest.raises(PeerLostError, match=r"rank 0.*interrupted"):
            for _ in range(2):
                pyc10d.all_reduce(np.ones(3), algorithm=algorithm)

    run(body, 2, transport)


def test_other_signals_are_handled_and_do_not_disturb_a_call(transport):
    def body(rank, size):
        handled, array = [], np.ones(3)
        signal.signal(signal.SIGALRM, lambda *_: handled.append(1))
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        time.sleep(0.3 * rank)
        pyc10d.all_reduce(array)
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert handled and (array == 2).all()

    run(body, 2, transport)


def test_a_signal_handler_that_destroys_the_group_in_mid_call(transport, tmp_path):
    def leave(*_):
        pyc10d.destroy_process_group()
        (tmp_path / "left").touch()
        time.sleep(1000)

    def body(rank, size):
        if rank == 0:
            signal.signal(signal.SIGALRM, leave)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        while rank == 1 and not (tmp_path / "left").exists():
            time.sleep(0.01)
        pyc10d.all_reduce(np.ones(10**6), algorithm="ring")

    assert_all_name(attempt(body, 2, transport, stuck=[0]), 0, PeerLostError, "destroyed")


def test_a_rank_that_leaves_after_a_death_in_another_group_passes_the_cause_on(transport):
    def body(rank, size):
        groups = pyc10d.new_group([0, 1]), pyc10d.new_group([1, 2])
        pyc10d.barrier()
        if rank == 2:
            time.sleep(0.2)
            die()
        groups[rank].barrier()

    assert_all_name(attempt(body, 3, transport), 2, PeerLostError, "died")


def test_a_chain_of_receives_names_the_rank_at_its_end(transport):
    def body(rank, size):
        pyc10d.barrier()
        time.sleep([0, 0.5, 1000][rank])
        pyc10d.recv(np.ones(1), rank + 1)

    assert_all_name(attempt(body, 3, transport, timeout=2, stuck=[2]), 2, DistTimeoutError)
