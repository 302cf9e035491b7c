import asyncio
import ctypes
import gc
import os
import signal
import threading
import time
import weakref

import numpy as np
import pytest

import pyc10d
from pyc10d import DistTimeoutError, MismatchError, PeerLostError, ReduceOp
from support.jobs import attempt, await_file, die, pyc10d_run, run, run_script

# The core runs the first alone; the second needs a Python thread.
OPS = {"core": ReduceOp.SUM, "routine": ReduceOp.custom(np.add, data_parallel=True)}
both_kinds = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def test_background_and_blocking_calls_keep_their_order(transport):
    def body(rank, size):
        random, x = np.random.default_rng(rank), np.ones(20_000, np.uint64)
        for turn in range(200):
            op = OPS["routine" if turn % 17 == 0 else "core"]
            target = x[::-1] if random.random() < 0.05 else x
            pyc10d.all_reduce(target, op, async_op=random.random() < 0.8)
        pyc10d.barrier()
        assert (x == pow(3, 200, 2**64)).all()

    run(body, 3, transport)


@both_kinds
def test_polling_completes(op, transport):
    def body(rank, size):
        x, y = np.full(300_000, rank + 1), np.zeros(300_000, int)
        works = [pyc10d.all_reduce(x, op, async_op=True), pyc10d.irecv(y, 1 - rank)]
        works.append(pyc10d.isend(np.full(y.size, rank), 1 - rank))
        while not all(work.is_completed() for work in works):
            time.sleep(0.001)
        assert (x == 3).all() and (y == 1 - rank).all()
        assert works[0].is_success() and works[0].result()[0] is x

    run(body, 2, transport)


def test_work_goes_on_while_python_holds_the_gil(transport, tmp_path):
    def body(rank, size):
        x, y = np.ones(10**6), np.ones(10**6)
        if rank == 0:
            works = [pyc10d.all_reduce(x, async_op=True), pyc10d.isend(y, 1)]
            wait = f"until [ -e '{tmp_path}/done' ]; do sleep 0.01; done"
            ctypes.PyDLL(None).system(wait.encode())
            assert all(work.wait() for work in works)
        else:
            pyc10d.all_reduce(x)
            pyc10d.recv(y, 0)
            (tmp_path / "done").touch()

    run(body, 2, transport)


@both_kinds
def test_dropped_work_keeps_its_arrays_until_it_ends(op, transport, tmp_path):
    def body(rank, size):
        x = np.full(10**6, rank + 1.0)
        if rank == 1:
            await_file(tmp_path / "dropped")
            pyc10d.all_reduce(x, op)
            assert (x == 3).all()
        else:
            pyc10d.all_reduce(x, op, async_op=True)
        alive = weakref.ref(x)
        del x
        gc.collect()
        assert rank == 1 or alive() is not None
        (tmp_path / "dropped").touch()
        pyc10d.barrier()
        pyc10d.barrier(async_op=True).wait()
        gc.collect()
        assert alive() is None

    run(body, 2, transport)


@pytest.mark.parametrize("async_op", [False, True])
def test_a_call_that_fails_before_its_start_keeps_no_array(async_op):
    def body(rank, size):
        x = np.ones(3)
        alive = weakref.ref(x)
        with pytest.raises(ValueError, match="elements"):
            pyc10d.all_gather_into_tensor(np.ones(5), x, async_op=async_op)
        del x
        gc.collect()
        assert alive() is None

    run(body, 2)


@both_kinds
def test_callbacks_may_start_collectives_and_wait_for_them(op, transport):
    def body(rank, size):
        def again(future):
            return pyc10d.all_reduce(future.value()[0], op, async_op=True).get_future().wait()

        for _ in range(20):
            finished = threading.Event()
            future = (
                pyc10d.all_reduce(np.ones(3), op, async_op=True)
                .get_future()
                .then(again)
                .then(again)
            )
            future.add_done_callback(lambda _, finished=finished: finished.set())
            finished.wait()
            assert future.value()[0].tolist() == [8] * 3

    run(body, 2, transport)


@both_kinds
def test_work_can_be_awaited(op):
    async def main(rank):
        x, y = np.array([rank + 1]), np.zeros(1, int)
        await asyncio.gather(pyc10d.irecv(y, 1 - rank), pyc10d.isend(x.copy(), 1 - rank))
        return (await pyc10d.all_reduce(x, op, async_op=True))[0].item(), y.item()

    assert run(lambda rank, _: asyncio.run(main(rank)), 2) == [(3, 2), (3, 1)]


@both_kinds
def test_an_error_reaches_the_work_and_its_future(op, transport):
    def body(rank, size):
        work = pyc10d.all_reduce(np.ones(3 + rank), op, async_op=True)
        with pytest.raises(MismatchError):
            work.get_future().wait()
        with pytest.raises(MismatchError):
            work.wait()
        assert work.is_completed() and not work.is_success()

    run(body, 2, transport)


STARTS = {
    "core": lambda: pyc10d.all_reduce(np.ones(3), async_op=True),
    "routine": lambda: pyc10d.all_reduce(np.ones(3), OPS["routine"], async_op=True),
    "receive": lambda: pyc10d.irecv(np.ones(3), 1),
    "send": lambda: pyc10d.isend(np.ones(10**6), 1),
}
every_start = pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)


@every_start
def test_a_timeout_in_wait_names_the_rank_and_ends_the_work(start, transport):
    def body(rank, size):
        time.sleep(1000 * rank)
        work = start()
        with pytest.raises(DistTimeoutError, match="rank 1") as timeout:
            work.wait(0.2)
        assert timeout.value.ranks == [1] and work.is_completed()

    assert attempt(body, 2, transport, stuck=[1])[0].trace == ""


@every_start
def test_ctrl_c_in_wait_ends_the_work(start, transport):
    def body(rank, size):
        time.sleep(1000 * rank)
        work = start()
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            work.wait()
        assert isinstance(work.exception(), PeerLostError)

    assert attempt(body, 2, transport, stuck=[1])[0].trace == ""


@every_start
def test_a_death_ends_work_that_is_only_polled(start, transport):
    def body(rank, size):
        if rank == 1:
            time.sleep(0.3)
            die()
        work = start()
        while not work.is_completed():
            time.sleep(0.01)
        work.wait()

    error = attempt(body, 2, transport)[0].error
    assert isinstance(error, PeerLostError) and error.ranks == [1]


def test_exit_finishes_the_work_that_others_need(transport, tmp_path):
    program = f"""
        import time, numpy as np, pyc10d
        pyc10d.init_process_group(transport="{transport}")
        x, y = np.ones(10**6), np.zeros(10**6)
        pyc10d.irecv(np.ones(3), tag=9)
        if pyc10d.get_rank() == 0:
            pyc10d.all_reduce(x, async_op=True)
            pyc10d.isend(y + 7, 1)
        else:
            time.sleep(0.3)
            pyc10d.all_reduce(x)
            pyc10d.recv(y, 0)
            assert (x == 2).all() and (y == 7).all()
        pyc10d.isend(np.ones(10**6), 1 - pyc10d.get_rank(), tag=5)
    """
    done = run_script(tmp_path, program, pyc10d_run(2))
    assert (done.returncode, done.stderr) == (0, "")


def test_a_mismatch_that_nobody_waited_for_fails_the_job(tmp_path):
    program = """
        import numpy as np, pyc10d
        pyc10d.init_process_group()
        pyc10d.all_reduce(np.ones(3 + pyc10d.get_rank()), async_op=True)
    """
    done = run_script(tmp_path, program, pyc10d_run(2))
    assert done.returncode == 1 and "MismatchError" in done.stderr


def test_callbacks_run_in_the_order_of_their_calls(transport):
    def body(rank, size):
        def follow(index, array):
            time.sleep(0.003 * (index == rank))
            pyc10d.all_reduce(array, group=other)

        other = pyc10d.new_group()
        for _ in range(20):
            arrays, futures = [np.array([10**index]) for index in range(4)], []
            for index, array in enumerate(arrays):
                work = pyc10d.all_reduce(
                    np.ones(3), OPS["routine" if index == 2 else "core"], async_op=True
                )
                futures.append(work.get_future().then(lambda _, i=index, x=array: follow(i, x)))
            pyc10d.futures.wait_all(futures)
            assert [array.item() for array in arrays] == [3, 30, 300, 3000]

    run(body, 3, transport)


def test_destroy_finishes_a_whole_array_custom_op(transport):
    def body(rank, size):
        x = np.ones(10**5)
        time.sleep(0.2 * rank)
        pyc10d.all_reduce(x, ReduceOp.custom(np.add), async_op=True)
        pyc10d.destroy_process_group()
        return x[-1]

    assert run(body, 2, transport) == [2, 2]


def test_a_rank_that_fails_with_work_pending_does_not_wait_for_it(tmp_path):
    program = """
        import numpy as np, pyc10d
        pyc10d.init_process_group()
        try:
            if pyc10d.get_rank() == 0:
                pyc10d.recv(np.ones(3), 1)
            pyc10d.all_reduce(np.ones(3), async_op=True)
            raise SystemExit(7)
        finally:
            pyc10d.destroy_process_group()
    """
    assert run_script(tmp_path, program, pyc10d_run(2)).returncode == 7
