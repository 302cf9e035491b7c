"""shared_empty and plan_all_reduce."""

import contextlib
import gc
import os
import resource
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import pyc10d
from pyc10d import DistTimeoutError, MismatchError, PeerLostError, ReduceOp
from support.jobs import attempt, await_file, die, held, run

COUNTS = [0, 1, 300, 5000, 200_003]


def values(rank, count):
    return (np.arange(count) * 7 + rank * 13) % 251.0


def is_shared(array):
    address = array.ctypes.data
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
            if start <= address < end:
                return line.split()[1].endswith("s")
    raise AssertionError("the array is not mapped")


def check_collectives(rank, size, count, room):
    """`room` gives this rank's input."""

    def holding(content):
        array = room(content.size)
        array[:] = content
        return array

    x = holding(values(rank, count))
    pyc10d.all_reduce(x)
    assert np.array_equal(x, sum(values(r, count) for r in range(size)))
    x = holding(values(rank, count))
    pyc10d.broadcast(x, size - 1, async_op=True).wait()
    assert np.array_equal(x, values(size - 1, count))

    whole, block = np.empty(size * count), np.empty(count)
    pyc10d.all_gather_into_tensor(whole, holding(values(rank, count)))
    assert np.array_equal(whole, np.concatenate([values(r, count) for r in range(size)]))
    for_me = [values(r, size * count)[rank * count :][:count] for r in range(size)]
    x = holding(values(rank, size * count))
    pyc10d.reduce_scatter_tensor(block, x)
    assert np.array_equal(block, sum(for_me))
    pyc10d.all_to_all_single(whole, x)
    assert np.array_equal(whole, np.concatenate(for_me))
    assert np.array_equal(x, values(rank, size * count))


@pytest.mark.parametrize("size", [1, 2, 3, pytest.param(5, marks=pytest.mark.slow)])
def test_collectives_on_views_at_different_offsets(size, transport):
    def body(rank, size):
        shared = pyc10d.shared_empty(size * max(COUNTS) + 3 * rank)
        assert is_shared(shared) == (size > 1)
        for count in COUNTS:
            check_collectives(rank, size, count, lambda n: shared[3 * rank :][:n])

    run(body, size, transport)


@pytest.mark.slow
def test_outputs_too_large_for_the_cache():
    def body(rank, size):
        count = 2**20 + 3
        check_collectives(rank, size, count, np.empty)
        shared = pyc10d.shared_empty(size * count)
        check_collectives(rank, size, count, lambda n: shared[:n])

    run(body, 3)


def test_ranks_may_mix_shared_and_other_arrays():
    def body(rank, size):
        first, second = (pyc10d.shared_empty(size * max(COUNTS)) for _ in range(2))
        elsewhere = pyc10d.shared_empty(first.size, group=pyc10d.new_group())
        private = np.empty_like(first)
        for mix in [(first, private, first), (private, private, first), (first, second, elsewhere)]:
            for count in COUNTS:
                check_collectives(rank, size, count, lambda n, own=mix[rank]: own[:n])

    run(body, 3)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_bits_are_those_of_an_ordinary_array(dtype):
    def body(rank, size):
        plain = np.random.default_rng(rank).normal(size=(301, 401)).astype(dtype)
        shared = pyc10d.shared_empty(plain.shape, dtype)
        shared[:] = plain
        for each in (plain, shared):
            pyc10d.all_reduce(each, ReduceOp.AVG)
        assert shared.tobytes() == plain.tobytes()

    run(body, 3)


def test_an_array_outlives_its_group_and_its_peers_and_is_freed_with_its_last_view():
    def body(rank, size):
        pyc10d.shared_empty(1)
        before = held()
        for _ in range(50):
            view = pyc10d.shared_empty(100_000)[5:]
            view[:] = rank
        assert is_shared(view)
        if rank:
            del view
            gc.collect()
            assert held() == before
        pyc10d.barrier()
        pyc10d.destroy_process_group()
        if rank == 0:
            view += 1
            assert (view == 1).all()

    run(body, 3)


def test_a_forked_child_has_a_copy_from_the_moment_of_the_fork(tmp_path):
    def body(rank, size):
        x = pyc10d.shared_empty(100_000)
        x[:] = 1
        if (child := os.fork()) == 0:
            await_file(tmp_path / str(rank))
            is_right = (x == 1).all() and not is_shared(x) and held()[2] == 0
            x[:] = -1
            del x
            os._exit(not is_right)
        pyc10d.all_reduce(x)
        (tmp_path / str(rank)).touch()
        assert os.waitpid(child, 0)[1] == 0
        assert (x == 2).all() and is_shared(x)

    run(body, 2)


def test_a_rank_that_wakes_after_the_timeout_cannot_touch_the_array(tmp_path):
    def body(rank, size):
        x, pids = pyc10d.shared_empty(100_000), [0, 0]
        x[:] = 1
        pyc10d.all_gather_object(pids, os.getpid())
        if rank == 1:
            # Freezes while it waits in the call, and wakes to find rank 0's signature posted.
            signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGSTOP))
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            try:
                pyc10d.all_reduce(x)
            except pyc10d.DistError:
                pass
            finally:
                (tmp_path / "woken").touch()
            return
        while "State:\tT" not in Path(f"/proc/{pids[1]}/status").read_text():
            time.sleep(0.01)
        with pytest.raises(DistTimeoutError):
            pyc10d.all_reduce(x)
        x[:] = 7
        os.kill(pids[1], signal.SIGCONT)
        await_file(tmp_path / "woken")
        assert (x == 7).all() and not is_shared(x)

    run(body, 2, timeout=2)


@pytest.mark.parametrize("limit", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_a_late_rank_never_takes_what_a_rank_without_memory_wrote_after_its_error(limit, tmp_path):
    def body(rank, size):
        x = pyc10d.shared_empty(2**23)[:100_000]
        x[:] = rank + 1
        pyc10d.barrier()
        if rank == 1:
            await_file(tmp_path / "left")
            with contextlib.suppress(pyc10d.DistError):
                pyc10d.broadcast(x, 0)
                assert (x == 1).all()
            (tmp_path / "ended").touch()
            return
        field = "VmSize:" if limit == resource.RLIMIT_AS else "VmData:"
        used = int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) << 10
        resource.setrlimit(limit, (used + 2**24,) * 2)
        with pytest.raises(DistTimeoutError):
            pyc10d.broadcast(x, 0)
        x[:] = 100
        (tmp_path / "left").touch()
        await_file(tmp_path / "ended")

    run(body, 2, timeout=1)


def test_a_failure_loses_nothing_that_is_written_beside_the_calls_part():
    def body(rank, size):
        whole = pyc10d.shared_empty(2**22, np.int64)
        whole[:], counter = 0, 0
        work = pyc10d.all_reduce(whole[1 : -1 - rank], async_op=True)
        while not work.is_completed():
            whole[0] += 1
            counter += 1
        assert isinstance(work.exception(), MismatchError)
        assert whole[0] == counter and not is_shared(whole)

    run(body, 2)


def test_arrays_leave_half_of_the_descriptors_to_the_program():
    def body(rank, size):
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        arrays = [pyc10d.shared_empty(1) for _ in range(200)]
        assert is_shared(arrays[0]) and not is_shared(arrays[-1]) and held()[0] <= 70

    run(body, 2)


def test_survivors_keep_using_the_array():
    def body(rank, size):
        whole = pyc10d.shared_empty(200_000)
        whole[:] = rank + 1
        if rank == 2:
            die()
        with pytest.raises(PeerLostError):
            pyc10d.all_reduce(whole[:100_000])
        pyc10d.shrink_group()
        pyc10d.all_reduce(whole[100_000:])
        return set(whole[100_000:])

    assert [outcome.value for outcome in attempt(body, 3)] == [{3}, {3}, None]


def test_without_shared_memory_all_ranks_get_ordinary_arrays():
    def body(rank, size):
        if rank == 0:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        x = pyc10d.shared_empty(100_000)
        x[:] = 1
        pyc10d.all_reduce(x)
        assert (x == size).all() and not is_shared(x)
        # The first rank to run out of memory breaks the group.
        with pytest.raises((MemoryError, pyc10d.DistBackendError)):
            pyc10d.shared_empty(2**57)
        with pytest.raises(pyc10d.DistBackendError, match="ran out of memory"):
            pyc10d.barrier()

    run(body, 3)


def test_a_rank_that_makes_another_call_is_told(transport):
    def body(rank, size):
        with pytest.raises(MismatchError, match=r"shared_empty\(\)"):
            pyc10d.barrier() if rank else pyc10d.shared_empty(5)

    run(body, 2, transport)


def test_bad_arguments_leave_the_group_usable():
    def body(rank, size):
        for error, words, call in [
            (ValueError, "shape must be", lambda: pyc10d.shared_empty((2, -1))),
            (TypeError, "shape must be", lambda: pyc10d.shared_empty(2.5)),
            (ValueError, "too large", lambda: pyc10d.shared_empty((2**40, 2**40))),
            (TypeError, "no objects", lambda: pyc10d.shared_empty(2, object)),
            (TypeError, "NumPy's", lambda: pyc10d.shared_empty(2, "float33")),
            (TypeError, "expected an array", lambda: pyc10d.plan_all_reduce([1])),
            (TypeError, "not defined", lambda: pyc10d.plan_all_reduce(np.ones(2), ReduceOp.BOR)),
        ]:
            with pytest.raises(error, match=words):
                call()
        assert pyc10d.shared_empty((), np.int8).shape == ()
        assert pyc10d.shared_empty((0, 3)).shape == (0, 3)

    run(body, 2)


def test_a_plan_reads_its_array_anew_each_time(transport):
    def body(rank, size):
        largest = ReduceOp.custom(np.maximum, data_parallel=True)
        for x in [np.empty(3), np.empty(6)[::2], pyc10d.shared_empty(50_000)]:
            for op, factor in [(ReduceOp.SUM, 3), (ReduceOp.PREMUL_SUM(2.0), 6), (largest, 2)]:
                plan = pyc10d.plan_all_reduce(x, op)
                for step in range(4):
                    x[:] = step * (rank + 1)
                    assert plan(async_op=True).wait() if step % 2 else plan() is None
                    assert (x == step * factor).all()

    run(body, 2, transport)


def test_a_plan_keeps_its_place_behind_background_work_and_is_checked_like_any_call():
    def body(rank, size):
        def slow_sum(left, right):
            time.sleep(0.1)
            return left + right

        x = np.ones(2)
        plan = pyc10d.plan_all_reduce(x)
        pyc10d.all_reduce(x, ReduceOp.custom(slow_sum), async_op=True)
        plan()
        assert (x == 4).all()
        with pytest.raises(MismatchError):
            plan() if rank else pyc10d.all_reduce(np.ones(3))
        pyc10d.destroy_process_group()
        with pytest.raises(RuntimeError, match="destroyed"):
            plan()

    run(body, 2)
