import asyncio
import logging
import os
import signal
import threading
import time
import tracemalloc

import numpy as np
import pytest

import pyc10d
from pyc10d import DistTimeoutError, PeerLostError, rpc
from pyc10d.futures import Future, wait_all
from support.jobs import (
    die,
    free_port,
    held,
    launch,
    pyc10d_run,
    run_script,
    spawn,
    sum_of_ranks,
    sums_of_ranks,
    values_of,
)
from support.samples import assert_same, sample
from support.workers import attempt, drive, echo

WAYS = {
    "rpc_sync": rpc.rpc_sync,
    "rpc_async": lambda *given, **named: rpc.rpc_async(*given, **named).wait(),
    "remote": lambda *given, **named: rpc.remote(*given, **named).to_here(),
}
every_way = pytest.mark.parametrize("call", WAYS.values(), ids=WAYS)


@every_way
def test_functions_lambdas_and_closures_on_any_worker(call, transport):
    def body():
        offset = 5
        for to in ("w0", "w1", 2, rpc.get_worker_info("w1")):
            assert call(to, divmod, (7, 2)) == (3, 1)
            assert call(to, lambda x, *, y: x * y + offset, [2], {"y": 3}) == 11
            assert call(to, rpc.get_worker_info) == rpc.get_worker_info(to)

    drive(body, 3, transport)


@every_way
def test_arrays_arrive_whole_and_writable(call, transport):
    def body():
        frozen = np.frombuffer(sample(0, 10**5, "f8").tobytes())
        matrix = sample(1, 10**6, "i4").reshape(1000, -1)
        arrays = [
            np.zeros(0),
            frozen,
            frozen[:3],
            matrix,
            matrix.T,
            matrix[::-3, 5],
            matrix[:, ::2],
        ]
        arrays += [sample(n, 5000 + n, "c16") for n in range(100)]
        copies, flags = call("w1", lambda xs: (xs, [x.flags.writeable for x in xs]), (arrays,))
        for copy, array in zip(copies, arrays, strict=True):
            assert_same(copy, array)
        assert all(flags) and all(copy.flags.writeable for copy in copies)

    drive(body, 2, transport)


def peak_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def test_a_large_argument_is_not_copied_on_either_side(transport):
    def body():
        array, before = np.ones(2**23), rpc.rpc_sync("w1", peak_bytes)
        tracemalloc.start()
        assert rpc.rpc_sync("w1", np.sum, (array,)) == array.size
        assert tracemalloc.get_traced_memory()[1] < 0.1 * array.nbytes
        assert rpc.rpc_sync("w1", peak_bytes) - before < 1.2 * array.nbytes
        assert (
            rpc.rpc_sync(
                "w1",
                lambda x: x.base is None or len(memoryview(x.base).cast("B")),
                (array[8:5008],),
            )
            == 40_000
        )

    drive(body, 2, transport)


def bounce(depth, how):
    other = 1 - rpc.get_worker_info().id
    return depth and 1 + WAYS[how](other, bounce, (depth - 1, how))


@pytest.mark.parametrize("how", WAYS)
def test_calls_nest_deeper_than_there_are_threads(how, transport):
    assert drive(lambda: bounce(120, how), 2, transport, num_worker_threads=1) == 120


def test_functions_run_side_by_side():
    def body():
        barrier = rpc.remote("w1", threading.Barrier, (8,))
        return sorted(wait_all([barrier.rpc_async().wait() for _ in range(8)]))

    assert drive(body) == list(range(8))


def test_many_threads_call_both_ways_with_large_and_small_messages(transport):
    def body(rank):
        def work(seed):
            for turn in range(30):
                array = sample(seed, [3, 20_000, 400_000][turn % 3], "i4")
                assert_same(list(WAYS.values())[(turn // 3) % 3](1 - rank, echo, (array,)), array)
            return True

        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(6) as threads:
            return all(threads.map(work, range(6)))

    assert values_of(attempt(body, 2, transport)) == [True, True]


class PickyError(Exception):
    def __init__(self, left, right):
        super().__init__(f"{left} and {right}")
        self.right = right


class MuteError(Exception):
    def __str__(self):
        return "mute"


def raise_it(kind, *arguments):
    raise kind(*arguments)


def raise_nameless():
    class NamelessError(Exception):
        pass

    raise NamelessError("the cause")


@every_way
def test_an_exception_keeps_its_type_and_says_where_it_was_raised(call):
    def body():
        for function, arguments, kind, words in [
            (raise_it, (ValueError, "the cause"), ValueError, "ValueError: the cause"),
            (raise_it, (KeyError, "key"), KeyError, "KeyError: 'key'\nTraceback"),
            (raise_it, (PickyError, 1, 2), PickyError, "PickyError: 1 and 2"),
            (raise_it, (MuteError,), MuteError, "MuteError: mute"),
            (raise_it, (UnicodeDecodeError, "ascii", b"x", 0, 1, "why"), UnicodeDecodeError, "why"),
            (raise_it, (OSError, 2, "gone", "name"), FileNotFoundError, "gone"),
            (raise_it, (SystemExit, 3), rpc.RemoteError, "SystemExit: 3"),
            (raise_nameless, (), rpc.RemoteError, "NamelessError: the cause"),
        ]:
            with pytest.raises(kind) as caught:
                call("w1", function, arguments)
            assert all(
                part in str(caught.value) for part in (words, "'w1'", f"in {function.__name__}")
            )
            assert kind is not PickyError or caught.value.right == 2
            assert kind is not FileNotFoundError or (caught.value.errno, caught.value.filename) == (
                2,
                "name",
            )
        with pytest.raises(TypeError, match="pickle"):
            call("w1", threading.Lock)
        with pytest.raises(TypeError, match="pickle"):
            call("w1", echo, (threading.Lock(),))
        return call("w1", echo, (1,))

    assert drive(body) == 1


def test_a_callback_may_block_and_its_error_is_also_a_runtime_error():
    def body():
        future = rpc.rpc_async("w1", time.sleep, (0.05,))
        for _ in range(20):
            future = future.then(
                lambda done: rpc.rpc_async("w1", echo, (1 + (done.value() or 0),)).wait()
            )
        assert future.wait() == 20
        with pytest.raises(ZeroDivisionError) as caught:
            future.then(lambda _: 1 / 0).wait()
        assert isinstance(caught.value, RuntimeError)

    drive(body, num_worker_threads=1)


@every_way
def test_a_timeout_can_be_caught_and_the_late_reply_is_harmless(call, transport):
    def slow_reference():
        time.sleep(0.5)
        return rpc.RRef(np.ones(10**6))

    def body():
        from support.workers import await_no_references

        with pytest.raises(DistTimeoutError, match=r"'w1'.*0\.1 s"):
            if call is WAYS["remote"]:
                rpc.remote("w1", slow_reference).to_here(timeout=0.1)
            call("w1", slow_reference, timeout=0.1)
        assert call("w1", lambda: time.sleep(0.6) or 7, timeout=0) == 7
        await_no_references("w0", "w1")

    drive(body, 2, transport)


def test_a_frozen_worker_times_out_slows_its_sender_and_can_come_back(transport):
    def body():
        pid, array = rpc.rpc_sync("w1", os.getpid), np.ones(2**20)
        os.kill(pid, signal.SIGSTOP)
        tracemalloc.start()
        before = peak_bytes()
        for _ in range(12):
            with pytest.raises(DistTimeoutError):
                rpc.rpc_async("w1", len, (array,), timeout=0.1).wait()
        assert peak_bytes() - before < 6 * array.nbytes
        assert rpc.rpc_sync("w2", len, (array,)) == array.size
        os.kill(pid, signal.SIGCONT)
        return rpc.rpc_sync("w1", np.sum, (array,))

    assert drive(body, 3, transport) == 2**20


def test_a_death_fails_its_calls_and_no_others(transport):
    def body():
        records, handler = [], logging.Handler()
        handler.emit = records.append
        logging.getLogger("pyc10d").addHandler(handler)
        waiting, reference = (
            rpc.rpc_async("w1", time.sleep, (1000,)),
            rpc.remote("w1", time.sleep, (1000,)),
        )
        for call in (
            lambda: rpc.rpc_sync("w1", die),
            waiting.wait,
            reference.to_here,
            *(lambda way=way: way("w1", int) for way in WAYS.values()),
        ):
            with pytest.raises(PeerLostError, match="'w1'") as loss:
                call()
            assert loss.value.ranks == [1]
        with pytest.raises(PeerLostError, match="'w1'"):
            rpc.rpc_sync("w2", rpc.rpc_sync, ("w1", int))
        assert rpc.rpc_sync("w2", echo, (1,)) == 1
        rpc.shutdown()
        return [record.getMessage() for record in records]

    (message,) = drive(body, 3, transport, lost=[1])
    assert "'w1'" in message


def test_ctrl_c_ends_a_call_and_rpc_goes_on():
    def body():
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            rpc.rpc_sync("w1", time.sleep, (1000,))
        return rpc.rpc_sync("w1", echo, (1,))

    assert drive(body) == 1


def relay(hops, path):
    if hops:
        time.sleep(0.02)
        rpc.rpc_async((rpc.get_worker_info().id + 1) % 3, int).then(
            lambda _: rpc.rpc_async(hops % 3, relay, (hops - 1, path))
        )
    else:
        path.touch()


def test_shutdown_waits_for_calls_that_others_set_off(transport, tmp_path):
    drive(lambda: relay(10, tmp_path / "end"), 3, transport)
    assert (tmp_path / "end").exists()


def test_shutdown_can_time_out_or_be_abrupt():
    def body(rank):
        time.sleep(1000 * (rank == 2))
        future = rpc.rpc_async("w2", time.sleep, (1000,)) if rank == 1 else None
        if rank == 0:
            with pytest.raises(DistTimeoutError, match="'w2'"):
                rpc.shutdown(timeout=0.5)
        else:
            rpc.shutdown(graceful=False)
            with pytest.raises(pyc10d.DistError, match="shut down"):
                future.wait()
        with pytest.raises(RuntimeError, match="init_rpc"):
            rpc.rpc_sync("w2", int)

    values_of(attempt(body, 3, stuck=[2])[:2])


@pytest.mark.parametrize("rpc_first", [False, True])
def test_a_group_and_rpc_share_an_address_again_and_again(rpc_first):
    port = free_port()

    def body(rank):
        before = held()
        for _ in range(3):
            starts = [pyc10d.init_process_group, lambda: rpc.init_rpc(f"w{rank}")]
            for start in starts[:: -1 if rpc_first else 1]:
                start()
            result = rpc.rpc_sync(1 - rank, pyc10d.get_world_size) if sum_of_ranks() else None
            rpc.shutdown()
            total = sum_of_ranks()
            pyc10d.destroy_process_group()
        while held() != before:
            time.sleep(0.01)
        return result, total

    common = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    assert values_of(spawn(body, 2, lambda rank: common | {"RANK": rank})) == [
        (2, each) for each in sums_of_ranks(2)
    ]


@pytest.mark.deep
@pytest.mark.parametrize("repeat", range(4))
def test_first_calls_that_cross_are_both_answered(repeat, transport):
    """Both links are set up while one thread sleeps on them and another reads."""
    options = {"transport": transport, "rpc_timeout": 30}

    def body(rank):
        pyc10d.init_process_group()
        for turn in range(500):
            chosen = rpc.TensorPipeRpcBackendOptions(**options)
            rpc.init_rpc(f"w{rank}", rpc_backend_options=chosen)
            pyc10d.barrier()
            assert rpc.rpc_sync(1 - rank, echo, (turn,)) == turn
            rpc.shutdown(timeout=30)

    values_of(launch(body, 2))


def test_a_worker_with_another_key_is_turned_away():
    def env(rank):
        return {
            "RANK": rank,
            "WORLD_SIZE": 2,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "PYC10D_JOB_KEY": rank,
        }

    port = free_port()
    outcomes = spawn(lambda rank: rpc.init_rpc(f"w{rank}"), 2, env, stuck=[0])
    assert isinstance(outcomes[1].error, pyc10d.AuthenticationError)


def test_across_hosts(network):
    def body(rank):
        rpc.init_rpc(f"w{rank}")
        total = rpc.remote((rank + 1) % 3, np.sum, (np.ones(10**6),)).to_here()
        rpc.shutdown()
        return total

    assert values_of(network.launch(body, [0, 0, 1])) == [10**6] * 3


def test_bad_arguments():
    def body():
        for call, kind, words in [
            (lambda: rpc.rpc_sync("w9", int), ValueError, "w0, w1"),
            (lambda: rpc.rpc_async(2, int), ValueError, "no worker 2"),
            (lambda: rpc.remote(None, int), TypeError, "name, rank"),
            (lambda: rpc.rpc_sync(1, "int"), TypeError, "callable"),
            (lambda: rpc.rpc_sync(1, len, np.ones(1)), TypeError, r"\(value,\)"),
            (lambda: rpc.rpc_sync(1, int, timeout=-5), ValueError, "timeout"),
            (lambda: rpc.init_rpc("again"), RuntimeError, "shutdown"),
        ]:
            with pytest.raises(kind, match=words):
                call()

    drive(body)
    for outcome in launch(lambda _: rpc.init_rpc("twin"), 2):
        assert isinstance(outcome.error, pyc10d.MismatchError) and "twin" in str(outcome.error)


def test_a_fork_and_an_exit_without_shutdown(tmp_path):
    program = """
        import os, pyc10d.rpc as rpc, sys
        rank = int(os.environ["RANK"])
        rpc.init_rpc(f"w{rank}")
        reference = rpc.remote(1 - rank, int)
        if (child := os.fork()) == 0:
            try:
                reference.to_here()
            except RuntimeError:
                sys.exit(0)
            sys.exit(1)
        assert os.waitpid(child, 0)[1] == 0 and "torch" not in sys.modules
        if rank == 0:
            rpc.shutdown()
    """
    done = run_script(tmp_path, program, pyc10d_run(2))
    assert done.returncode == 0, done.stderr


class Gate:
    def __init__(self, delay_s=0):
        time.sleep(delay_s)
        self.opened, self.waiting = Future(), []

    @rpc.functions.async_execution
    def pass_through(self, value):
        self.waiting.append(value)
        return self.opened.then(lambda _: value)

    def count(self):
        return len(self.waiting), threading.active_count()

    def open(self):
        self.opened.set_result(None)

    @rpc.functions.async_execution
    def method(self, x):
        return rpc.rpc_async("w0", echo, (x,))

    @staticmethod
    @rpc.functions.async_execution
    def static(x):
        return rpc.rpc_async("w0", echo, (x,))

    @classmethod
    @rpc.functions.async_execution
    def on_class(cls, x):
        return rpc.rpc_async("w0", echo, (x,))

    @rpc.functions.async_execution
    @classmethod
    def decorated_last(cls, x):
        return rpc.rpc_async("w0", echo, (x,))

    async def coroutine(self, x):
        await asyncio.sleep(0.001)
        return await rpc.rpc_async("w0", echo, (x,))


METHODS = ["method", "static", "on_class", "decorated_last", "coroutine"]


def test_every_kind_of_async_method_through_every_proxy():
    def body():
        gate = rpc.remote("w1", Gate)
        for name in METHODS:
            assert getattr(gate.rpc_sync(), name)(1) == 1
            assert getattr(gate.rpc_async(), name)(x=2).wait() == 2
            assert getattr(gate.remote(), name)(3).to_here() == 3
        for call in WAYS.values():
            assert call("w1", Gate.static, (4,)) == call("w1", Gate.on_class, (4,)) == 4
            with pytest.raises(rpc.RemoteError, match="must return a Future"):
                call("w1", rpc.functions.async_execution(lambda: 5))
        with pytest.raises(AttributeError, match="nonesuch"):
            gate.rpc_async().nonesuch().wait()

    drive(body)


def test_proxies_do_not_block_while_the_object_is_being_built():
    def body():
        permit = rpc.remote("w1", threading.Event)
        gate = rpc.remote("w1", lambda permit: permit.local_value().wait() and Gate(), (permit,))
        future, reference = gate.rpc_async().method(1), gate.remote().static(2)
        assert not future.done()
        permit.rpc_sync().set()
        return future.wait(), reference.to_here()

    assert drive(body) == (1, 2)


@pytest.mark.slow
def test_ten_thousand_pending_calls_hold_no_thread(transport):
    def body():
        gate = rpc.remote("w1", Gate)
        futures = [gate.rpc_async().pass_through(n) for n in range(10_000)]
        while (counts := gate.rpc_sync().count())[0] < 10_000:
            time.sleep(0.01)
        assert counts[1] < 10
        gate.rpc_sync().open()
        assert wait_all(futures) == list(range(10_000))

    drive(body, 2, transport, num_worker_threads=2)


def test_calls_that_waited_for_their_object_run_side_by_side():
    def body():
        barrier = rpc.remote("w1", lambda: time.sleep(0.2) or threading.Barrier(4))
        return sorted(wait_all([barrier.rpc_async().wait() for _ in range(4)]))

    assert drive(body) == [0, 1, 2, 3]


_flood_gate = threading.Event()


def echo_after_the_gate(value):
    _flood_gate.wait()
    return value


def open_the_gate_in(seconds):
    threading.Timer(seconds, _flood_gate.set).start()


@pytest.mark.slow
def test_two_workers_that_flood_each_other_both_finish():
    def body(rank):
        open_the_gate_in(2)
        array = np.ones(2**19)
        futures = [
            rpc.rpc_async(1 - rank, echo_after_the_gate, (array,)).then(
                lambda done: done.value().size
            )
            for _ in range(90)
        ]
        return set(wait_all(futures))

    assert values_of(attempt(body, num_worker_threads=2)) == [{2**19}] * 2


def test_a_frozen_worker_holds_up_no_other_reply():
    def body():
        reference, pid = rpc.remote("w1", int), rpc.rpc_sync("w1", os.getpid)
        os.kill(pid, signal.SIGSTOP)
        stuck = rpc.rpc_async("w1", len, (np.ones(2**22),), timeout=0.5)
        rpc.rpc_async("w2", time.sleep, (1000,), timeout=0.2).set_result("completed by its user")
        del reference
        with pytest.raises(DistTimeoutError):
            stuck.wait()
        assert rpc.rpc_async("w2", int).wait() == 0
        os.kill(pid, signal.SIGCONT)

    drive(body, 3)


def ask_worker_1():
    return rpc.rpc_async("w1", echo, (7,)).wait()


class Inquisitive:
    def __reduce__(self):
        return ask_worker_1, ()


def test_unpickling_a_result_may_make_calls():
    assert drive(lambda: rpc.rpc_async("w1", Inquisitive).wait()) == 7
