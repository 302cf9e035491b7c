import os
import resource
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import pyc10d
from support.jobs import (
    attempt,
    die,
    held,
    launch,
    pyc10d_run,
    run,
    run_script,
    sum_of_ranks,
    sums_of_ranks,
    values_of,
)


def test_a_lone_process_is_a_world_of_one():
    pyc10d.init_process_group("gloo")
    try:
        assert pyc10d.is_initialized() and sum_of_ranks() == (0, 1, 1)
        with pytest.raises(ValueError, match="destroy_process_group"):
            pyc10d.init_process_group()
    finally:
        pyc10d.destroy_process_group()
    assert not pyc10d.is_initialized()


def test_init_and_destroy_leave_nothing_behind(transport):
    def body(rank):
        before = held()
        for _ in range(10):
            pyc10d.init_process_group(transport=transport)
            pyc10d.all_reduce(np.ones(100_000), algorithm="ring")
            result = sum_of_ranks()
            pyc10d.destroy_process_group()
        assert held() == before
        return result

    assert values_of(launch(body, 3)) == sums_of_ranks(3)


@pytest.mark.parametrize("count", [1, 500_000])
def test_exit_straight_after_a_broadcast(count, transport, tmp_path):
    program = f"""
        import time, numpy, pyc10d
        pyc10d.init_process_group(transport="{transport}")
        rank = pyc10d.get_rank()
        time.sleep(0.3 * rank)
        array = numpy.arange({count}) + rank
        pyc10d.broadcast(array, 0, algorithm="ring")
        assert (array == numpy.arange({count})).all()
    """
    done = run_script(tmp_path, program, pyc10d_run(3))
    assert (done.returncode, done.stderr) == (0, "")


def test_a_forked_child_holds_nothing_and_its_calls_raise(transport):
    def body(rank):
        before = held()
        pyc10d.init_process_group(transport=transport)
        sum_of_ranks()
        if (child := os.fork()) == 0:
            status = 1
            try:
                with pytest.raises(pyc10d.DistError, match="forked"):
                    pyc10d.barrier()
                # From Python 3.13, a child has one descriptor fewer than its parent before init.
                descriptors = before[0] - (sys.version_info >= (3, 13))
                assert held() == (descriptors, *before[1:]) and pyc10d.get_rank() == rank
                pyc10d.destroy_process_group()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        return sum_of_ranks()

    assert values_of(launch(body, 2)) == sums_of_ranks(2)


def test_a_waiting_call_releases_the_gil(transport, tmp_path):
    def body(rank, size):
        if rank == 0:
            threading.Timer(0.1, (tmp_path / "ran").touch).start()
        while rank == 1 and not (tmp_path / "ran").exists():
            time.sleep(0.01)
        return sum_of_ranks()

    assert run(body, 2, transport) == sums_of_ranks(2)


def test_threads_that_share_a_group_take_turns(transport):
    def body(rank, size):
        totals = []

        def work():
            totals.extend(sum_of_ranks()[2] for _ in range(200))

        threads = [threading.Thread(target=work) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return totals

    assert run(body, 2, transport) == [[3] * 600] * 2


@pytest.mark.parametrize("unable", [0, 2])
def test_without_shared_memory_all_ranks_fall_back_to_tcp(unable):
    def body(rank):
        if rank == unable:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))
        with pytest.raises(pyc10d.DistBackendError, match="shared memory"):
            pyc10d.init_process_group(transport="shm")
        pyc10d.init_process_group()
        assert held()[2] == 0
        return sum_of_ranks()

    assert values_of(launch(body, 3)) == sums_of_ranks(3)


def test_no_shared_memory_outlives_a_killed_job():
    before = set(os.listdir("/dev/shm"))
    outcomes = attempt(lambda rank, size: (sum_of_ranks(), die()), 2, "shm")
    assert outcomes[0].exit_code == -9
    assert not [name for name in set(os.listdir("/dev/shm")) - before if "pyc10d" in name]


def test_importing_starts_no_thread_and_imports_nothing_heavy(tmp_path):
    program = """
        import os, sys, numpy
        threads = len(os.listdir("/proc/self/task"))
        from pyc10d import *
        assert len(os.listdir("/proc/self/task")) == threads
        assert not {"torch", "mpi4py"} & set(sys.modules)
    """
    done = run_script(tmp_path, program)
    assert done.returncode == 0, done.stderr


def test_the_launcher_starts_without_numpy():
    command = [*pyc10d_run(1), "sh", "-c", "cat /proc/$PPID/maps"]
    maps = subprocess.check_output(command, text=True)
    assert "python" in maps and "numpy" not in maps


def test_calls_leave_the_cpu_mask_as_it_was():
    def body(rank, size):
        mask = os.sched_getaffinity(0)
        for _ in range(5):
            os.sched_setaffinity(0, {min(mask)})
            pyc10d.barrier()
            os.sched_setaffinity(0, mask)
            for _ in range(50):
                pyc10d.all_reduce(np.ones(100_000))
            assert os.sched_getaffinity(0) == mask

    run(body, 2)
