"""One contract for all stores."""

import collections
import contextlib
import gc
import itertools
import os
import pickle
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from importlib.util import find_spec

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyc10d import DistBackendError, DistStoreError, DistTimeoutError
from pyc10d.store import (
    FileStore,
    HashStore,
    PrefixStore,
    QueueEmptyError,
    Store,
    TCPStore,
    limits,
)
from support.jobs import PATIENCE_S, free_port, held, require, run_script, spawn, values_of

BRIEF_S = 0.02


@pytest.fixture(params=["hash", "file", "tcp", "prefix"])
def kind(request):
    return request.param


@pytest.fixture
def open_store(kind, tmp_path):
    """Opens the same store in any process. That of index 0 is the master."""
    port = free_port()

    def opener(index=0):
        if kind == "hash":
            store = HashStore()
        elif kind == "file":
            store = FileStore(tmp_path / "store")
        else:
            store = TCPStore("127.0.0.1", port, is_master=index == 0)
        store.set_timeout(PATIENCE_S / 2)
        return PrefixStore("job", store) if kind == "prefix" else store

    return opener


@pytest.fixture
def store(open_store):
    opened = open_store()
    yield opened
    if not isinstance(opened, HashStore):
        getattr(opened, "underlying_store", opened).close()


def in_threads(function, count):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, range(count)))


def test_values(store):
    assert isinstance(store, Store)
    assert store.has_extended_api()
    store.set("text", "é")
    store.set(b"\xff\0", bytearray(range(256)))
    store.multi_set(["", "text"], [memoryview(b""), "ü"])
    store.append("log", "a")
    store.append("log", b"b")
    assert store.multi_get(["text", b"\xff\0", ""]) == ["ü".encode(), bytes(range(256)), b""]
    assert (store.get("log"), type(store.get("log"))) == (b"ab", bytes)
    assert store.check(store.list_keys())
    assert store.num_keys() == len(store.list_keys()) == 4
    assert (store.delete_key("log"), store.delete_key("log")) == (True, False)
    assert (store.check(["text", "log"]), store.check([]), store.multi_get([])) == (False, True, [])


def test_counters(store):
    assert [store.add("n", 5), store.add("n", -7), store.get("n")] == [5, -2, b"-2"]
    store.multi_set(["n", "word"], [str(2**63 - 1), "12 apples"])
    with pytest.raises(ValueError, match="64 bits"):
        store.add("n", 1)
    with pytest.raises(ValueError, match=r"word.*not a whole number"):
        store.add("word", 1)
    assert store.add("n", 0) == 2**63 - 1


def test_compare_set(store):
    assert store.compare_set("k", "old", "new") == b"old"
    assert not store.check(["k"])
    assert store.compare_set("k", "", "first") == b"first"
    assert store.compare_set("k", "", "second") == b"first"
    assert store.compare_set("k", "first", "third") == b"third"


def test_queues(store):
    store.queue_push("q", "1")
    store.queue_push("q", "2")
    store.wait(["q"])
    assert (store.queue_len("q"), store.num_keys(), store.delete_key("q")) == (2, 0, False)
    assert [store.queue_pop("q"), store.queue_pop("q", block=False)] == [b"1", b"2"]
    assert (store.queue_len("q"), store.check(["q"])) == (0, False)
    with pytest.raises(QueueEmptyError, match="q' is empty"):
        store.queue_pop("q", block=False)


@pytest.mark.parametrize(
    "wait",
    [
        lambda store: store.get("absent"),
        lambda store: store.multi_get(["present", "absent"]),
        lambda store: store.wait(["absent", "present"]),
        lambda store: store.queue_pop("absent"),
        lambda store: store.barrier("absent", 2),
    ],
)
def test_a_timeout_names_what_is_missing(store, wait):
    store.set("present", "1")
    store.set_timeout(timedelta(seconds=BRIEF_S))
    with pytest.raises(DistStoreError, match="absent") as raised:
        wait(store)
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), DistTimeoutError)
    assert "present" not in str(raised.value)
    store.queue_push("absent", "kept")
    assert (store.get("present"), store.queue_len("absent")) == (b"1", 1)


def test_a_clone_shares_the_contents_but_not_the_timeout(store):
    twin = store.clone()
    twin.set_timeout(7)
    twin.set("k", "v")
    assert (twin.timeout, store.timeout.total_seconds()) == (timedelta(seconds=7), PATIENCE_S / 2)
    del twin
    assert store.get("k") == b"v"
    with pytest.raises(TimeoutError, match="and 90 more"):
        store.wait(map(str, range(100)), BRIEF_S)


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda s: s.set(1, "v"), TypeError, "key.*str or bytes"),
        (lambda s: s.set("k", 1), TypeError, "value.*str or bytes"),
        (lambda s: s.wait("key"), TypeError, "must be a list"),
        (lambda s: s.add("k", 1.5), TypeError, "amount"),
        (lambda s: s.add("k", 2**63), ValueError, "amount"),
        (lambda s: s.multi_set(["a", "b"], ["1"]), ValueError, "2 keys and 1 values"),
        (lambda s: s.barrier("b", 0), ValueError, "world_size"),
        (lambda s: s.wait(["k"], -1), ValueError, "timeout"),
        (lambda s: s.set_timeout("1"), TypeError, "timeout"),
        (pickle.dumps, TypeError, "Open one in each process"),
        (lambda s: s.get("k" * (limits.MAX_KEY_BYTES + 1)), ValueError, "limit of 16384"),
        (lambda s: s.set("k", bytes(limits.MAX_VALUE_BYTES + 1)), ValueError, "limit of 67108864"),
        (lambda s: s.multi_set([*"abc"], [bytes(50 << 20)] * 3), ValueError, "limit of 134217728"),
        (lambda s: s.check([""] * (limits.MAX_CALL_KEYS + 1)), ValueError, "limit of 131072"),
    ],
)
def test_misuse_changes_nothing(store, misuse, error, words):
    with pytest.raises(error, match=words):
        misuse(store)
    assert store.num_keys() == 0


def test_the_largest_value(store):
    value = os.urandom(1 << 10) * (limits.MAX_VALUE_BYTES >> 10)
    store.set("k", value)
    with pytest.raises(ValueError, match="a value of"):
        store.append("k", "x")
    with pytest.raises(ValueError, match="a result of"):
        store.multi_get(["k"] * 1000)
    is_whole = store.get("k") == value
    assert is_whole


@pytest.mark.slow
def test_the_most_keys_in_a_call(store):
    keys = [b"%d" % number for number in range(limits.MAX_CALL_KEYS)]
    store.multi_set(keys, keys)
    assert store.multi_get(keys) == keys


def test_a_full_store_refuses_until_room_is_made(store, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ENTRIES", 3)
    monkeypatch.setattr(limits, "MAX_STORE_BYTES", 1000)
    store.set("a", bytes(600))
    store.queue_push("q", "")
    for too_much in (
        lambda: store.multi_set(["b", "c"], ["", ""]),
        lambda: store.append("a", bytes(600)),
        lambda: store.queue_push("q", bytes(600)),
    ):
        with pytest.raises(DistStoreError, match="full"):
            too_much()
    store.set("a", bytes(900))
    assert store.list_keys() == ["a"]
    store.delete_key("a")
    store.queue_pop("q")
    store.multi_set([*"bcd"], [bytes(300)] * 3)


def test_threads_wait_for_each_other_on_one_object(store):
    def relay(index):
        if index:
            store.wait([str(earlier) for earlier in range(index)])
        else:
            time.sleep(BRIEF_S)
        store.set(str(index), "")
        store.barrier("all", 12)
        return store.add("through", 1)

    assert sorted(in_threads(relay, 12)) == list(range(1, 13))


def test_pops_that_time_out_lose_no_value(store):
    store.set_timeout(0.001)

    def work(index):
        popped = []
        for number in range(200 if index == 0 else 0):
            store.queue_push("q", str(number))
            time.sleep(0.0005)
        if index == 0:
            store.set("pushed", "")
        while not store.check(["pushed"]) or store.queue_len("q"):
            with contextlib.suppress(TimeoutError):
                popped.append(int(store.queue_pop("q")))
        return popped

    assert sorted(number for popped in in_threads(work, 4) for number in popped) == [*range(200)]


def test_updates_are_atomic(kind, open_store):
    def work(store, index):
        tickets = [store.add("n", 1) for _ in range(50)]
        store.append("log", str(index))
        leader = store.compare_set("leader", "", str(index))
        store.barrier("written", 4)
        log = bytes(sorted(store.get("log")))
        store.barrier("read", 4)
        return tickets, leader, log

    if kind == "hash":
        shared = open_store()
        results = in_threads(lambda index: work(shared, index), 4)
    else:
        results = values_of(spawn(lambda index: work(open_store(index), index), 4))
    tickets, leaders, logs = zip(*results, strict=True)
    assert sorted(ticket for own in tickets for ticket in own) == list(range(1, 201))
    assert (len(set(leaders)), set(logs)) == (1, {b"0123"})


def test_ctrl_c_ends_each_wait_and_leaves_the_store_usable(open_store):
    def interrupted(_):
        store = open_store()
        for wait in (store.get, store.queue_pop, lambda key: store.barrier(key, 2)):
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
                wait("absent")
        return store.add("n", 1)

    assert values_of(spawn(interrupted, 1)) == [1]


def test_a_forked_child_may_use_the_store_and_exit(kind, tmp_path):
    source = f"""
        import os, sys, threading
        from pyc10d.store import *

        store = dict(
            hash=HashStore,
            file=lambda: FileStore("store", 1),
            tcp=lambda: TCPStore("localhost", 0, 1, True),
            prefix=lambda: PrefixStore("job", TCPStore("localhost", 0, 1, True)),
        )[{kind!r}]()
        waiter = threading.Thread(target=lambda: print(store.get("last")))
        waiter.start()
        for uses_it in (False, True, True):
            if os.fork() == 0:
                sys.exit(uses_it and store.add("children", 1) < 1)
            assert os.wait()[1] == 0
        store.set("last", str(store.add("children", 0)))
        waiter.join()
    """
    done = run_script(tmp_path, source)
    assert (done.returncode, done.stdout) == (0, f"b'{0 if kind == 'hash' else 2}'\n"), done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "store").exists()


def test_descriptors_and_threads_do_not_pile_up(open_store):
    def cycle(_):
        counts = set()
        for _ in range(10):
            open_store().add("n", 1)
            counts.add((len(os.listdir("/proc/self/fd")), threading.active_count()))
        return len(counts)

    assert values_of(spawn(cycle, 1)) == [1]


def test_prefixes_nest_and_keep_apart():
    plain = HashStore()
    inner, other = PrefixStore("b", PrefixStore("a", plain)), PrefixStore("ab", plain)
    inner.set("k", "1")
    other.set("j", "2")
    assert (plain.list_keys(), inner.list_keys()) == (["a/b/k", "ab/j"], ["k"])
    assert other.underlying_store is plain
    with pytest.raises(TypeError, match="must be a Store"):
        PrefixStore("a", {})


def test_a_subclass_gets_the_calls_that_build_on_its_own():
    class Own(Store):
        def __init__(self):
            inner = HashStore()
            self.set, self.get, self.add, self.wait = inner.set, inner.get, inner.add, inner.wait

    store = PrefixStore("job", Own())
    store.multi_set(["a", "b"], ["1", "2"])
    in_threads(lambda _: store.barrier("all", 3), 3)
    assert store.multi_get(["b", "a"]) == [b"2", b"1"]
    with pytest.raises(NotImplementedError, match="Own does not define queue_len"):
        store.queue_len("q")


def test_importing_starts_nothing(tmp_path):
    source = """
        import sys, threading, pyc10d.futures, pyc10d.store
        print(threading.active_count(), {"asyncio", "torch"} & set(sys.modules))
    """
    assert run_script(tmp_path, source).stdout == "1 set()\n"


def compare_with_torch(_):
    import torch.distributed as torch_dist

    key, value = st.sampled_from(["a", "b", "é", ""]), st.sampled_from(["", "0", "7", b"12"])
    keys = st.lists(key, max_size=3)
    shapes = {
        **dict.fromkeys(["set", "append", "queue_push"], (key, value)),
        **dict.fromkeys(["get", "delete_key", "queue_pop", "queue_len"], (key,)),
        **dict.fromkeys(["check", "wait", "multi_get"], (keys,)),
        **dict.fromkeys(["num_keys", "list_keys"], ()),
        "add": (st.just("a"), st.integers(0, 99)),
        "compare_set": (key, value, value),
        "multi_set": (st.tuples(key, key), st.tuples(value, value)),
        "barrier": (key, st.just(1)),
    }
    calls = st.one_of([st.tuples(st.just(name), *shape) for name, shape in shapes.items()])

    def outcome(store, name, *arguments):
        try:
            result = getattr(store, name)(*arguments)
        except (DistStoreError, torch_dist.DistStoreError):
            return "timed out"
        return sorted(result) if name == "list_keys" else result

    @settings(derandomize=True, deadline=None, database=None, max_examples=150)
    @given(st.lists(calls, min_size=5, max_size=15))
    def compare(program):
        expected, actual = torch_dist.HashStore(), HashStore()
        pairs = [
            (expected, actual),
            (torch_dist.PrefixStore("p", expected), PrefixStore("p", actual)),
            (
                torch_dist.PrefixStore("q", torch_dist.HashStore()),
                PrefixStore("q", torch_dist.HashStore()),
            ),
        ]
        for pair in pairs:
            for store in pair:
                store.set_timeout(timedelta(milliseconds=1))
            for call in program:
                assert outcome(pair[0], *call) == outcome(pair[1], *call), call

    compare()


@pytest.mark.torch
def test_results_equal_those_of_torch():
    require(find_spec("torch"), "torch is not installed")
    values_of(spawn(compare_with_torch, 1))


@pytest.mark.parametrize(
    "timeout",
    [float("inf"), 1e300, 10**400, timedelta.max],
    ids=["inf", "float", "int", "timedelta"],
)
def test_a_huge_timeout_waits(store, timeout):
    store.set_timeout(timeout)
    threading.Timer(BRIEF_S, store.set, ("late", "v")).start()
    store.wait(["late"], timeout)
    assert store.get("late") == b"v"


def test_errors_survive_pickling(store):
    for call in (lambda: store.wait(["k"], BRIEF_S), lambda: store.queue_pop("k", block=False)):
        with pytest.raises(DistStoreError) as caught:
            call()
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (type(copy), str(copy), copy.ranks) == (caught.type, str(caught.value), [])


def interrupt(call, step, handler):
    """Runs `handler` at that one of the points where Python may run a signal's. False if none."""
    steps = itertools.count(1)
    reached = []

    def profile(frame, event, function):
        if (
            event == "c_return"
            and frame.f_code.co_qualname == "Thread.start"
            and function.__name__ == "__enter__"
        ):
            return  # on Python 3.14, Ctrl-C here leaves the threading module's own lock held
        is_point = event in ("call", "c_return") and frame.f_code is not interrupt.__code__
        if is_point and next(steps) == step:
            reached.append(True)
            handler()

    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)
    return bool(reached)


def test_a_handler_s_call_counts_or_is_refused_wherever_it_breaks_in(store):
    outcomes = collections.Counter()

    def add():
        try:
            store.add("n", 1)
            outcomes["added"] += 1
        except RuntimeError as error:
            assert type(error) is RuntimeError and "signal handler" in str(error)
            outcomes["refused"] += 1

    step = 1
    while interrupt(add, step, add):
        step += 1
    assert int(store.get("n")) == outcomes["added"] > step


def test_a_handler_may_set_the_key_that_its_thread_waits_for(open_store):
    def work(_):
        store = open_store()

        def handler(*_):
            try:
                store.set("k", "v")
            except RuntimeError:
                signal.setitimer(signal.ITIMER_REAL, BRIEF_S)

        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, BRIEF_S)
        return store.get("k")

    assert values_of(spawn(work, 1)) == [b"v"]


def test_finalizers_may_use_a_store_on_any_thread(open_store):
    def work(_):
        store, added = open_store(), []

        class Garbage:
            def __init__(self):
                self.cycle = self

            def __del__(self):
                if len(added) < 300:
                    try:
                        added.append(store.add("n", 1))
                    except RuntimeError as error:
                        added.extend([error] * isinstance(error, DistStoreError))
                    Garbage()

        gc.set_threshold(5)
        Garbage()
        while len(added) < 300:
            added.append(store.add("n", 1))
        return sorted(added)

    (added,) = values_of(spawn(work, 1))
    assert added == list(range(1, len(added) + 1))


def press_ctrl_c():
    raise KeyboardInterrupt


# A generator that is being closed swallows what its handler raises, in any program.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_point_leaves_the_store_sound(kind, store, open_store, monkeypatch):
    other = store if kind == "hash" else open_store(1)
    monkeypatch.setattr(limits, "MAX_ENTRIES", 2)

    for call in (lambda: store.queue_push("q", "w"), lambda: store.queue_pop("q")):
        for step in itertools.count(1):
            store.queue_push("q", "v")
            with contextlib.suppress(KeyboardInterrupt):
                is_past_the_end = False
                is_past_the_end = not interrupt(call, step, press_ctrl_c)
            # A server may get to the interrupted request late, so each pop stands by itself.
            with contextlib.suppress(QueueEmptyError):
                while True:
                    assert other.queue_pop("q", block=False) in (b"v", b"w")
            if is_past_the_end:
                break
    assert not store.check(["q"])
    store.multi_set(["a", "b"], ["1", "2"])
    with pytest.raises(DistStoreError, match="full"):
        store.set("c", "3")


@pytest.mark.parametrize("kind", ["file", "tcp"])
def test_a_handler_may_close_the_store_at_any_point(open_store):
    before = held()
    for step in itertools.count(1):
        store = open_store()
        try:
            if not interrupt(lambda: store.set("k", "v"), step, store.close):  # noqa: B023
                break
        except DistStoreError as error:
            assert "closed" in str(error)
        with pytest.raises(DistStoreError, match="closed"):
            store.get("k")
    store.close()
    assert step > 20 and held()[0] <= before[0]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", ["file", "tcp"])
@pytest.mark.parametrize("is_ctrl_c", [False, True])
def test_a_close_that_is_interrupted_can_be_repeated(kind, open_store, is_ctrl_c):
    for step in itertools.count(1):
        store = open_store()  # which needs the last one's port
        assert store.add("n", 1) == (step if kind == "file" else 1)
        with contextlib.suppress(KeyboardInterrupt):
            if not interrupt(store.close, step, press_ctrl_c if is_ctrl_c else store.close):
                break
        store.close()
    assert step > 10


@pytest.mark.parametrize("kind", ["tcp"])
def test_ctrl_c_while_a_server_starts_leaves_its_port_free(open_store):
    def work(_):
        opened = []
        for step in itertools.count(1):
            # At two of its points, Thread.start turns the interrupt into a failure of its own.
            with contextlib.suppress(KeyboardInterrupt, DistBackendError):
                if not interrupt(lambda: opened.append(open_store()), step, press_ctrl_c):
                    return step
            opened.clear()
            open_store().close()

    assert values_of(spawn(work, 1))[0] > 100
