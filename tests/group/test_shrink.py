import os
import signal
import threading
import time

import numpy as np
import pytest

import pyc10d
from pyc10d import DistError, PeerLostError
from support.jobs import attempt, await_file, die, run, sum_of_ranks, sums_of_ranks, values_of


def work_until_failure():
    with pytest.raises(DistError) as failure:
        while True:
            pyc10d.all_reduce(np.zeros(50_000))
    return failure.value


def survivors_of(outcomes, *lost):
    return values_of([outcome for rank, outcome in enumerate(outcomes) if rank not in lost])


@pytest.mark.parametrize(("size", "lost"), [(2, [0]), (4, [0]), (4, [2]), (5, [0, 1, 2, 4])])
def test_survivors_of_a_kill_go_on(size, lost, transport):
    def body(rank, size):
        pyc10d.barrier()
        if rank in lost:
            threading.Timer(0.1, die).start()
            if rank != lost[0]:
                time.sleep(1000)
        work_until_failure()
        group = pyc10d.shrink_group()
        assert group is pyc10d.group.WORLD
        return group.shrunk_from, sum_of_ranks()

    kept = [rank for rank in range(size) if rank not in lost]
    expected = [(kept, each) for each in sums_of_ranks(len(kept))]
    assert survivors_of(attempt(body, size, transport), *lost) == expected


@pytest.mark.parametrize("pause_s", [0, 0.002, 0.005, 0.01])
def test_another_rank_dies_during_the_shrink(pause_s, transport):
    def body(rank, size):
        if rank == 0:
            threading.Timer(0.1, die).start()
        work_until_failure()
        if rank == 1:
            threading.Timer(pause_s, die).start()
        memberships = []
        while True:
            memberships.append(pyc10d.shrink_group().shrunk_from)
            if pyc10d.get_world_size() == 3:
                return memberships, sum_of_ranks()
            work_until_failure()  # it died after the others had agreed

    results = survivors_of(attempt(body, 5, transport), 0, 1)
    assert results == [(results[0][0], each) for each in sums_of_ranks(3)]


@pytest.mark.parametrize("others_have_exited", [False, True])
def test_a_frozen_rank_is_excluded_and_told_when_it_wakes(others_have_exited, transport, tmp_path):
    def body(rank, size):
        if rank == 0:
            (tmp_path / "pid").write_text(str(os.getpid()))
            pyc10d.barrier()
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGSTOP)
            work_until_failure()
            with pytest.raises(PeerLostError, match="excluded"):
                pyc10d.shrink_group()
            return (tmp_path / "told").touch()
        pyc10d.barrier()
        assert work_until_failure().ranks == [0]
        pyc10d.shrink_group()
        result = sum_of_ranks()
        if others_have_exited:
            pyc10d.destroy_process_group()
        if rank == 1:
            os.kill(int((tmp_path / "pid").read_text()), signal.SIGCONT)
        await_file(tmp_path / "told")
        return result if others_have_exited else sum_of_ranks()

    assert run(body, 3, transport, timeout=2)[1:] == sums_of_ranks(2)


def test_errors_and_subgroups_use_the_new_ranks(transport):
    def body(rank, size):
        old_subgroup = pyc10d.new_group()
        pyc10d.barrier()
        if rank == 0:
            time.sleep(1000)
        pyc10d.shrink_group([0])
        with pytest.raises(DistError, match="destroyed"):
            old_subgroup.barrier()
        pair = pyc10d.new_group([0, 2])
        assert pyc10d.get_rank(pair) == [0, -1, 1][rank - 1]
        if rank == 3:
            threading.Timer(0.2, die).start()
        assert work_until_failure().ranks == [2]
        if rank == 1:
            assert pyc10d.get_process_group_ranks(pyc10d.shrink_group(group=pair)) == [0]
        return pyc10d.shrink_group().shrunk_from

    assert survivors_of(attempt(body, 4, transport, stuck=[0]), 0, 3) == [[0, 1]] * 2


@pytest.mark.slow
def test_a_survivor_that_is_busy_is_waited_for(transport):
    def body(rank, size):
        if rank == 0:
            threading.Timer(0.1, die).start()
        work_until_failure()
        time.sleep(5.5 * (rank == 2))
        return pyc10d.shrink_group().shrunk_from

    assert survivors_of(attempt(body, 3, transport), 0) == [[1, 2]] * 2


def test_a_minority_cannot_go_on_without_ranks_that_may_be_alive():
    def body(rank, size):
        pyc10d.barrier()
        time.sleep(1000 * (rank < 2))
        with pytest.raises(ValueError, match="only the ranks that go on"):
            pyc10d.shrink_group([2])
        pyc10d.shrink_group([0, 1])

    error = attempt(body, 3, timeout=2, stuck=[0, 1])[2].error
    assert isinstance(error, PeerLostError) and error.ranks == [0, 1], error


def test_a_mismatch_can_be_shrunk_away_with_nobody_lost(transport):
    def body(rank, size):
        with pytest.raises(pyc10d.MismatchError):
            pyc10d.all_reduce(np.ones(1 + rank))
        pyc10d.shrink_group()
        return sum_of_ranks()

    assert run(body, 3, transport) == sums_of_ranks(3)


def test_ctrl_c_ends_a_shrink():
    def body(rank, size):
        time.sleep(1000 * rank)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        pyc10d.shrink_group()

    assert isinstance(attempt(body, 2, stuck=[1])[0].error, KeyboardInterrupt)


def test_a_rank_that_was_probed_for_long_still_learns_that_it_is_excluded(tmp_path):
    def body(rank, size):
        if rank == 2:
            (tmp_path / "pid").write_text(str(os.getpid()))
        pyc10d.barrier()
        if rank == 2:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGSTOP)
            work_until_failure()
            with pytest.raises(PeerLostError, match="excluded"):
                pyc10d.shrink_group()
            return
        time.sleep(0.5)
        for _ in range(5000):  # what half an hour of waiting sends
            pyc10d.group.WORLD._communicator.ping(2)
        assert pyc10d.shrink_group().shrunk_from == [0, 1]
        pyc10d.destroy_process_group()
        (tmp_path / str(rank)).touch()
        if rank == 0:
            await_file(tmp_path / "1")
            time.sleep(0.3)
            os.kill(int((tmp_path / "pid").read_text()), signal.SIGCONT)

    run(body, 3, "shm", timeout=2)


@pytest.mark.parametrize("pause_s", [0.0002, 0.0005, 0.001, 0.002, 0.003, 0.005])
def test_a_rank_dies_while_the_new_group_is_created(pause_s):
    def body(rank, size):
        if rank == 3:
            home = pyc10d.group.world.world_of(pyc10d.group.WORLD)
            create = home.create_successor
            home.create_successor = lambda *given: (
                threading.Timer(pause_s, die).start(),
                create(*given),
            )[1]
        while pyc10d.shrink_group().size() > 3:
            work_until_failure()
        return sum_of_ranks()

    assert survivors_of(attempt(body, 4, "tcp"), 3) == sums_of_ranks(3)
