"""`spawn`, on new processes and on the workers of a pool."""

import asyncio
import concurrent.futures
import contextlib
import importlib.util
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

import pyc10d
from pyc10d._spawn import executors
from support import jobs
from support.jobs import PATIENCE_S, await_file, die, held, run_script, sum_of_ranks, sums_of_ranks

LONG_S = 10 * PATIENCE_S


@pytest.fixture(autouse=True, scope="module")
def by_value():
    """So that no rank spends its time importing this module."""
    modules = sys.modules[__name__], jobs
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    yield
    for module in modules:
        cloudpickle.unregister_pickle_by_value(module)


def new_pool(size):
    return concurrent.futures.ProcessPoolExecutor(size, multiprocessing.get_context("forkserver"))


@pytest.fixture(scope="module")
def pool():
    """Shared, so each test also shows that the earlier ones left the workers usable."""
    with new_pool(2) as pool:
        yield pool


@pytest.fixture(params=["processes", "pool"])
def spawn(request):
    executor = request.getfixturevalue("pool") if request.param == "pool" else None
    options = {"executor": executor, "timeout": PATIENCE_S}
    return lambda fn, *args, **more: pyc10d.spawn(fn, 2, args, **options | more)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_results_come_in_rank_order(spawn):
    def work(rank, base):
        time.sleep(0.05 * (1 - rank))
        return sum_of_ranks(), base + rank, os.getpid()

    sums, arrays, pids = zip(*spawn(work, np.zeros(1 << 20)), strict=True)
    assert list(sums) == sums_of_ranks(2) and len({*pids, os.getpid()}) == 3
    assert [array.mean() for array in arrays] == [0, 1] and arrays[0].flags.writeable
    assert not pyc10d.is_initialized()


def test_the_callers_classes_come_back_as_they_are(spawn):
    class Point:
        def method(self):
            pass

    method = Point.method
    assert [type(point) for point in spawn(lambda rank: Point())] == [Point, Point]
    assert Point.method is method


@pytest.mark.parametrize("other", [pyc10d.barrier, lambda: time.sleep(LONG_S)])
def test_the_first_exception_ends_the_job(spawn, other):
    class ShardError(KeyError):
        pass

    def load_shard(rank):
        pyc10d.barrier()
        if rank == 1:
            error = ShardError("no such shard")
            error.shard = 7
            raise error
        other()

    with pytest.raises(ShardError, match=r"(?s)on rank 1: .*in load_shard\n +raise error") as got:
        spawn(load_shard)
    assert got.value.shard == 7


def test_a_rank_that_returns_too_early_is_named(spawn):
    with pytest.raises(pyc10d.PeerLostError, match="on rank 0") as got:
        spawn(lambda rank: rank or pyc10d.barrier())
    assert got.value.ranks == [1]


def test_a_timeout_shows_where_each_rank_is(pool):
    def deadlock(rank):
        pyc10d.recv(np.zeros(1), src=1 - rank)

    pyc10d.spawn(abs, 2, executor=pool)  # the workers have started
    with pytest.raises(
        pyc10d.DistTimeoutError, match=r"(?s)rank 0 is at.*recv.*rank 1 is at.*recv"
    ):
        pyc10d.spawn(deadlock, 2, executor=pool, timeout=2)


def test_a_result_that_cannot_be_pickled(pool):
    with pytest.raises(TypeError, match=r"on rank 1: .*result cannot be sent"):
        pyc10d.spawn(lambda rank: rank and threading.Lock(), 2, executor=pool)


def test_sys_exit_does_not_end_a_worker(pool):
    assert pyc10d.spawn(lambda rank: sys.exit(), 2, executor=pool) == [None, None]
    with pytest.raises(pyc10d.DistError, match="on rank 1: SystemExit: 3"):
        pyc10d.spawn(lambda rank: rank and sys.exit(3), 2, executor=pool)


@pytest.mark.parametrize(
    ("end", "story"),
    [(die, "was killed by SIGKILL"), (lambda: os._exit(0), "exited with status 0")],
)
def test_a_death_is_named_and_leaves_no_process(tmp_path, end, story):
    def work(rank):
        daemon = subprocess.Popen(["sleep", str(LONG_S)], start_new_session=True)
        (tmp_path / str(rank)).write_text(f"{os.getpid()} {daemon.pid}")
        pyc10d.barrier()
        end() if rank == 1 else pyc10d.barrier()

    with pytest.raises(pyc10d.PeerLostError, match=rf"^rank 1 \(pid .*\) {story}") as got:
        pyc10d.spawn(work, 2, timeout=PATIENCE_S)
    assert got.value.ranks == [1]
    pids = [pid for rank in "01" for pid in (tmp_path / rank).read_text().split()]
    assert all(map(has_ended, pids))


def test_a_workers_death_is_named():
    with new_pool(2) as pool, pytest.raises(pyc10d.PeerLostError, match="has died") as got:
        pyc10d.spawn(lambda rank: die() if rank else time.sleep(LONG_S), 2, executor=pool)
    assert 1 in got.value.ranks


def test_a_failure_at_exit_is_reported():
    def work(rank):
        import atexit

        atexit.register(os._exit, 5)

    with pytest.raises(pyc10d.PeerLostError, match="rank 0 exited with status 5 after"):
        pyc10d.spawn(work, 1)


def test_a_rank_that_cannot_start(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os.getenv('RANK') and os._exit(9)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(pyc10d.DistBackendError, match="status 9 while it was starting"):
        pyc10d.spawn(abs, 2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_job_ends_with_its_caller(tmp_path, number):
    source = f"""
        import os, pyc10d, signal, time

        def stubborn(rank):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            while True:
                try:
                    print(os.getpid())
                    time.sleep({LONG_S})
                except BaseException:
                    pass

        signal.signal(signal.SIGINT, signal.default_int_handler)
        pyc10d.spawn(stubborn, 2)
    """
    command = [sys.executable, "-c", textwrap.dedent(source)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as caller:
        pids = [int(caller.stdout.readline().split()[1]) for _ in range(2)]
        caller.send_signal(number)
        _, stderr = caller.communicate(timeout=PATIENCE_S)  # the supervisor holds the pipes too
    assert all(map(has_ended, pids))
    assert stderr.endswith(b"KeyboardInterrupt\n") if number == signal.SIGINT else not stderr


def test_output_follows_sys_stdout(capsys):
    pyc10d.spawn(lambda rank: print("h\xe9llo", file=sys.stderr if rank else sys.stdout), 2)
    assert capsys.readouterr() == ("[0] h\xe9llo\n", "[1] h\xe9llo\n")


def test_a_script_needs_no_guard_and_keeps_its_path_and_arguments(tmp_path):
    (tmp_path / "beside.py").write_text("VALUE = 4")
    source = """
        import sys, pyc10d

        def work(rank):
            import beside
            return beside.VALUE, sys.argv

        print("once")
        assert pyc10d.spawn(work, 1) == [(4, sys.argv)]
    """
    done = run_script(tmp_path, source, cwd="/")
    assert (done.returncode, done.stdout, done.stderr) == (0, "once\n", "")


def test_a_module_that_spawns_at_import_is_stopped(tmp_path):
    (tmp_path / "eager.py").write_text("import pyc10d\ndef f(rank): pass\npyc10d.spawn(f, 1)")
    assert "which would never end" in run_script(tmp_path, "import eager").stderr


def kept():
    """Python's count of threads, since the kernel still lists one for a moment after its join."""
    descriptors, _, mappings = held()
    return descriptors, threading.active_count(), mappings


def test_the_caller_keeps_nothing(spawn):
    spawn(abs)
    before = kept()
    spawn(abs)
    assert kept() == before


def worker_state():
    from pyc10d import rpc

    with contextlib.suppress(RuntimeError):
        return rpc.get_worker_info()
    return pyc10d.is_initialized(), dict(os.environ), kept(), signal.getsignal(signal.SIGURG)


@pytest.mark.parametrize("fails", [False, True])
def test_workers_are_left_as_they_were(pool, tmp_path, fails):
    def untidy(rank):
        pyc10d.new_group([0, 1])
        pyc10d.rpc.init_rpc(f"worker{rank}")
        pyc10d.barrier()
        assert not fails

    def look(index, occasion):
        (tmp_path / f"{occasion}{index}").touch()
        await_file(tmp_path / f"{occasion}{1 - index}")  # so that each worker takes one
        return os.getpid(), worker_state()

    def look_at_all(occasion):
        tasks = [cloudpickle.dumps(Call(look, index, occasion)) for index in range(2)]
        return dict(pool.map(cloudpickle.loads, tasks))

    before = look_at_all("before")
    with pytest.raises(AssertionError) if fails else contextlib.nullcontext():
        pyc10d.spawn(untidy, 2, executor=pool)
    assert look_at_all("after") == before


@pytest.mark.parametrize("end", ["return", "Finalize", "raise"])
def test_mpi_starts_afresh_in_each_job(pool, end):
    def work(rank, end):
        from pyc10d import MPI

        ranks = MPI.COMM_WORLD.allgather(MPI.COMM_WORLD.rank), MPI.COMM_SELF.allgather(rank)
        if end == "Finalize":
            MPI.Finalize()
        assert end != "raise"
        return ranks

    with pytest.raises(AssertionError) if end == "raise" else contextlib.nullcontext():
        pyc10d.spawn(work, 2, (end,), executor=pool)
    assert pyc10d.spawn(work, 1, ("return",), executor=pool, timeout=PATIENCE_S) == [([0], [0])]


def test_the_end_of_a_job_does_not_interrupt_a_ranks_clean_up(pool, tmp_path):
    def work(rank):
        from pyc10d.group import world

        if rank == 1:
            await_file(tmp_path / "begun")
            raise KeyError
        server = world.world_of(pyc10d.group.WORLD).join_server

        def close_slowly():
            (tmp_path / "begun").touch()
            time.sleep(0.3)
            (tmp_path / "done").touch()

        server.close = close_slowly

    with pytest.raises(KeyError):
        pyc10d.spawn(work, 2, executor=pool)
    await_file(tmp_path / "done")


def test_a_worker_that_waits_for_its_background_work_is_freed(pool):
    def work(rank):
        pyc10d.barrier()
        if rank == 0:
            pyc10d.all_reduce(np.ones(1), async_op=True)
        else:
            time.sleep(0.2)
            raise KeyError

    with pytest.raises(KeyError):
        pyc10d.spawn(work, 2, executor=pool)
    assert pyc10d.spawn(abs, 2, executor=pool, timeout=PATIENCE_S) == [0, 1]


def test_jobs_of_several_threads_take_turns(pool):
    class Slow(Recorder):
        def submit(self, *task):
            time.sleep(0.05)  # so that another thread's task could come between two
            return super().submit(*task)

    def job(base):
        return pyc10d.spawn(lambda rank: base + rank, 2, executor=executor)

    executor = Slow(pool)
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        assert list(threads.map(job, (10, 20))) == [[10, 11], [20, 21]]


class Call:
    """Unpickling makes the call, which gets a closure into a pool."""

    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


class Recorder:
    """An executor about which nothing is known."""

    def __init__(self, pool):
        self.pool, self.logged = pool, []

    def submit(self, *task):
        self.logged.append(repr(task))
        return self.pool.submit(*task)


def test_the_key_is_new_and_in_no_log(pool):
    executor = Recorder(pool)
    first, second = (
        pyc10d.spawn(lambda rank: os.environ["PYC10D_JOB_KEY"], 2, executor=executor)[0]
        for _ in range(2)
    )
    assert first != second and len(first) == 64 and first not in "".join(executor.logged)


def test_too_few_workers(pool, monkeypatch):
    with pytest.raises(pyc10d.DistBackendError, match=r"too few workers: 3 ranks.*max_workers=2"):
        pyc10d.spawn(abs, 3, executor=pool)
    monkeypatch.setattr(executors, "_NEXT_WORKER_S", 0.3)
    with pytest.raises(pyc10d.DistBackendError, match=r"too few workers: 3 ranks.*only . came"):
        pyc10d.spawn(abs, 3, executor=Recorder(pool))
    assert pyc10d.spawn(abs, 2, executor=pool) == [0, 1]


@pytest.mark.parametrize("wrap", [lambda pool: pool, Recorder])
def test_threads_are_refused(wrap):
    with (
        concurrent.futures.ThreadPoolExecutor(2) as threads,
        pytest.raises(ValueError, match="a process of its own"),
    ):
        pyc10d.spawn(abs, 2, executor=wrap(threads))


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"fn": 2}, TypeError, "fn must be a function"),
        ({"fn": asyncio.sleep}, TypeError, "asyncio.run"),
        ({"nprocs": 0}, ValueError, "nprocs must be from 1"),
        ({"nprocs": "2"}, TypeError, "nprocs must be an integer"),
        ({"args": "abc"}, TypeError, "args must be a tuple"),
        ({"args": (threading.Lock(),)}, TypeError, "cannot be sent to the ranks"),
        ({"executor": "dask"}, TypeError, "such as a Dask Client"),
        ({"timeout": 0}, ValueError, "longer than zero"),
    ],
)
def test_bad_arguments(change, kind, words):
    with pytest.raises(kind, match=words):
        pyc10d.spawn(**{"fn": abs, "nprocs": 2} | change)


@pytest.mark.torch
def test_torch_makes_its_own_group_in_each_job():
    jobs.require(importlib.util.find_spec("torch"), "torch is not installed")

    def work(rank):
        import torch.distributed

        torch.distributed.init_process_group("pyc10d")
        torch.distributed.all_reduce(x := torch.ones(1))
        return x.item()

    with new_pool(2) as pool:
        assert [pyc10d.spawn(work, 2, executor=pool) for _ in range(2)] == [[2, 2]] * 2


def test_rank_0_has_stdin(tmp_path):
    source = "import pyc10d, sys; print(pyc10d.spawn(lambda rank: sys.stdin.read(), 2))"
    assert run_script(tmp_path, source, stdin=None, input="typed").stdout == "['typed', '']\n"
