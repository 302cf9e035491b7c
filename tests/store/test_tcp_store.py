"""What only a TCPStore has: a port, a server, and strangers."""

import contextlib
import dataclasses
import itertools
import os
import resource
import signal
import socket
import threading
import time
import traceback
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pyc10d
from pyc10d import AuthenticationError, DistNetworkError, DistStoreError, MismatchError
from pyc10d._net import authenticate, keys
from pyc10d._net.authenticate import MAX_UNPROVEN
from pyc10d.rendezvous import protocol
from pyc10d.store import StoreTimeoutError, TCPStore, limits, messages
from pyc10d.store.messages import HEADER, Code, Message
from pyc10d.store.table import Call, Table
from support.jobs import (
    IS_FREE_THREADED,
    PATIENCE_S,
    die,
    free_port,
    require,
    spawn,
    sum_of_ranks,
    sums_of_ranks,
    values_of,
)

HOST = "127.0.0.1"


@pytest.fixture
def master():
    with contextlib.closing(TCPStore(HOST, 0, is_master=True, timeout=PATIENCE_S)) as store:
        yield store


def dial(store):
    return socket.create_connection((HOST, store.port), PATIENCE_S)


def admitted(store):
    connection, deadline = dial(store), time.monotonic() + PATIENCE_S
    return authenticate.as_client(connection, keys.from_user_file(), messages.SERVICE, "", deadline)


def read_until_dropped(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(1 << 16):
            pass


def encode(*fields):
    return b"".join(Message(*fields).parts())


@pytest.mark.parametrize("host", [HOST, "Localhost", "::1", "[::1]"])
def test_a_loopback_name_listens_only_there(host):
    if ":" in host:
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            require(False, "this host has no IPv6")
    server = TCPStore(host, 0, 1, True, timedelta(seconds=30), use_libuv=False)
    TCPStore(host_name=host, port=server.port).set("k", "v")
    assert (server.get("k"), server.host) == (b"v", host)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", server.port))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((None, 1), TypeError, "host_name"),
        ((" ", 1), ValueError, "host_name"),
        ((HOST, "1"), TypeError, "port"),
        ((HOST, 0), ValueError, "port"),
        ((HOST, 65536, 1, True), ValueError, "port"),
        ((HOST, 0, 0, True), ValueError, "world_size"),
        ((HOST, 0, 1, True, -1), ValueError, "timeout"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        TCPStore(*arguments)


def test_the_master_waits_for_workers_and_may_exit_at_once():
    port = free_port()
    values_of(spawn(lambda index: TCPStore(HOST, port, 4, index == 0).port, 4))


def test_missing_workers_are_counted_and_the_port_is_freed():
    port = free_port()
    with pytest.raises(DistStoreError, match="1 of 2") as kept:
        TCPStore(HOST, port, 2, True, 0.05)
    assert TCPStore(HOST, port, 2, True, wait_for_workers=False).num_keys() == 0, kept


def test_no_server():
    port = free_port()
    with pytest.raises(DistNetworkError, match=f"{port}.*is_master=True"):
        TCPStore(HOST, port, timeout=0.05)


def test_a_taken_port(master):
    with pytest.raises(DistNetworkError, match=f"port {master.port} is taken"):
        TCPStore(HOST, master.port, is_master=True, multi_tenant=True)


def test_tenants_share_a_server_until_the_last_goes():
    first = TCPStore(HOST, 0, is_master=True, multi_tenant=True)
    second = TCPStore(HOST, first.port, is_master=True, multi_tenant=True)
    first.set("k", "v")
    first.close()
    assert second.get("k") == b"v"
    del second
    assert TCPStore(HOST, first.port, is_master=True).num_keys() == 0


def test_master_listen_fd():
    listener = socket.socket()
    listener.bind((HOST, 0))
    port = listener.getsockname()[1]
    with pytest.raises(ValueError, match="bound to port 1"):
        TCPStore(HOST, 1, is_master=True, master_listen_fd=listener.fileno())
    server = TCPStore(HOST, port, is_master=True, master_listen_fd=listener.detach())
    assert (server.add("n", 1), TCPStore(HOST, port).add("n", 1)) == (1, 2)


def test_a_killed_server_ends_a_wait():
    port = free_port()

    def work(index):
        store = TCPStore(HOST, port, is_master=index == 0)
        if index == 0:
            store.wait(["b/num_members"])
            die()
        store.barrier("b", 2)

    with pytest.raises(DistNetworkError, match=f"lost the server.*{port}"):
        raise spawn(work, 2)[1].error


def test_a_frozen_server():
    port = free_port()

    def work(index):
        store = TCPStore(HOST, port, is_master=index == 0)
        if index == 0:
            store.set("pid", str(os.getpid()))
            store.get("never")
        os.kill(int(store.get("pid")), signal.SIGSTOP)
        limits.GRACE_S = 0.05
        store.set_timeout(0.05)
        while True:
            store.set("k", "v")

    with pytest.raises(StoreTimeoutError, match="frozen"):
        raise spawn(work, 2, stuck=[0])[1].error


def test_a_client_never_slips_over_to_the_next_store_on_the_port(master):
    client = TCPStore(HOST, master.port)
    master.close()
    with contextlib.closing(TCPStore(HOST, master.port, is_master=True)):
        for cause in ("lost the server", "another store"):
            with pytest.raises(DistNetworkError, match=cause):
                client.set("k", "v")


def test_closing_ends_the_waits_of_other_threads(master):
    with ThreadPoolExecutor(1) as pool:
        wait = pool.submit(master.barrier, "b", 2)
        master.wait(["b/num_members"])
        master.close()
        with pytest.raises(DistStoreError, match="closed"):
            wait.result()


def test_a_wrong_key(master, monkeypatch):
    monkeypatch.setenv("PYC10D_JOB_KEY", "another job's")
    with pytest.raises(AuthenticationError, match="PYC10D_JOB_KEY"):
        TCPStore(HOST, master.port)


@pytest.mark.parametrize(
    ("greeting", "error", "words"),
    [
        (b"220 hello\r\n", DistNetworkError, "not a TCPStore"),
        (protocol.SERVICE.greeting(), DistNetworkError, "not a TCPStore"),
        (dataclasses.replace(messages.SERVICE, version=99).greeting(), MismatchError, "version 99"),
    ],
    ids=["program", "rendezvous", "version"],
)
def test_something_else_on_the_port(greeting, error, words):
    def greet():
        with listener.accept()[0] as connection:
            connection.sendall(greeting)
            read_until_dropped(connection)

    with socket.create_server((HOST, 0)) as listener:
        threading.Thread(target=greet).start()
        with pytest.raises(error, match=words):
            TCPStore(HOST, listener.getsockname()[1])


def test_strangers_change_nothing_and_hold_up_nobody(master):
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(dial(master)) for _ in range(MAX_UNPROVEN + 1)]
        read_until_dropped(silent[0])
        silent[-1].sendall(encode(Code.SET, [b"k"], [bytes(100)]))
        read_until_dropped(silent[-1])
        assert TCPStore(HOST, master.port).num_keys() == 0


def test_the_server_outlives_a_shortage_of_descriptors():
    def work(_):
        store, newcomer = TCPStore(HOST, 0, is_master=True), socket.socket()
        usual = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, usual[1]))
        newcomer.connect((HOST, store.port))
        counts = [store.add("n", 1) for _ in range(3)]
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
        return counts, newcomer.recv(len(messages.SERVICE.magic))

    assert values_of(spawn(work, 1)) == [([1, 2, 3], messages.SERVICE.magic)]


@pytest.mark.parametrize(
    "junk",
    [
        HEADER.pack(Code.SET, 1, 1, limits.MAX_CALL_BYTES + 1),
        HEADER.pack(Code.GET, limits.MAX_CALL_KEYS + 1, 0, 0),
        HEADER.pack(Code.ADD, 0, 0, 0),
        HEADER.pack(255, 0, 0, 0),
        encode(Code.GET, [bytes(limits.MAX_KEY_BYTES + 1)]),
        encode(Code.GET, [b"absent"]) + encode(Code.COUNT),
    ],
    ids=["size", "keys", "shape", "code", "key", "out of turn"],
)
def test_a_bad_request_costs_only_its_connection(master, junk):
    with admitted(master) as connection:
        connection.sendall(junk)
        read_until_dropped(connection)
    master.set("absent", "v")
    assert master.get("absent") == b"v"


def test_clients_that_stall_hold_up_nobody_and_take_no_memory(master):
    master.set("large", bytes(32 << 20))
    tracemalloc.start()
    try:
        with admitted(master) as mute, admitted(master) as deaf:
            mute.sendall(HEADER.pack(Code.SET, 1, 1, limits.MAX_CALL_BYTES) + b"begun")
            deaf.sendall(encode(Code.GET, [b"large"]) * 10)
            assert [master.add("n", 1) for _ in range(30)] == list(range(1, 31))
            assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


_fields = st.lists(st.sampled_from([b"", b"a", b"1", b"\xff"]) | st.binary(max_size=24), max_size=2)
_messages = st.builds(encode, st.sampled_from(Code), _fields, _fields)
_streams = st.lists(_messages | st.binary(max_size=32), max_size=6)


@settings(max_examples=5 * settings().max_examples)
@given(_streams, st.integers(1, 64))
def test_the_parser_gives_back_what_was_sent_or_refuses_it(pieces, step):
    table = Table()
    for rest in [*pieces, b"".join(pieces)]:
        parser, taken = messages.Parser(), b""
        with contextlib.suppress(ValueError):
            while rest:
                assert 0 < parser.wanted <= limits.MAX_CALL_BYTES + 8 * limits.MAX_CALL_KEYS
                count = min(step, parser.wanted)
                part, rest = rest[:count], rest[count:]
                taken += part
                if request := parser.feed(part):
                    assert b"".join(request.parts()) == taken
                    taken = b""
                    table.attempt(Call(request))


def test_the_server_survives_any_bytes(master):
    @given(_streams)
    def throw(pieces):
        for piece in [*pieces, b"".join(pieces)]:
            with admitted(master) as connection, contextlib.suppress(OSError):
                connection.sendall(piece)
                connection.shutdown(socket.SHUT_WR)
                read_until_dropped(connection)
        assert master.check([])

    throw()


def test_a_job_starts_twice_on_one_store():
    port = free_port()

    def work(rank):
        store, sums = TCPStore(HOST, port, 3, rank == 0), []
        for _ in range(2):
            pyc10d.init_process_group(store=store, rank=rank, world_size=3)
            sums.append(sum_of_ranks())
            pyc10d.destroy_process_group()
        return sums

    assert values_of(spawn(work, 3)) == [[sums] * 2 for sums in sums_of_ranks(3)]


def test_idle_strangers_leave_the_server_its_descriptors():
    port = free_port()

    def work(index):
        if index == 0:
            resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        store = TCPStore(HOST, port, is_master=index == 0)
        if index == 0:
            store.get("flooded")
            with contextlib.ExitStack() as files:
                for _ in range(50):
                    files.enter_context(open(os.devnull))
        else:
            strangers = [dial(store) for _ in range(200)]
            assert strangers[-1].recv(1)
            TCPStore(HOST, port).set("flooded", "")
        store.barrier("end", 2)

    values_of(spawn(work, 2))


@pytest.mark.skipif(IS_FREE_THREADED, reason="its allocator maps memory before the limit is set")
def test_a_request_that_finds_no_memory_fails_alone():
    port = free_port()

    def work(index):
        store = TCPStore(HOST, port, is_master=index == 0)
        if index == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[0])
            cap = pages * resource.getpagesize() + (16 << 20)
            resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
            store.set("short", "")
        else:
            store.get("short")
            with pytest.raises(DistStoreError, match="out of memory"):
                store.multi_set(["a", "b"], [bytes(60 << 20)] * 2)
            store.set("small", "v")
        found = store.get("small"), store.check(["a"])
        store.barrier("end", 2)
        return found

    assert values_of(spawn(work, 2)) == [(b"v", False)] * 2


def test_a_memory_error_at_any_call_of_the_server_s_costs_one_connection_at_most():
    def work(_):
        countdown = [-1]

        def fail_in_turn(frame, event, _argument):
            # Python's own accept() loses the descriptor, so that client waits out its timeout.
            callers = [caller.f_code.co_name for caller, _ in traceback.walk_stack(frame)][1:]
            if event == "call" and "_serve" in callers[1:] and "accept" not in callers:
                countdown[0] -= 1
                if countdown[0] == 0:
                    raise MemoryError

        for step in itertools.count(1):
            threading.setprofile(fail_in_turn)
            store = TCPStore(HOST, 0, is_master=True, timeout=PATIENCE_S / 2)
            threading.setprofile(None)
            store.set("k", "v")
            countdown[0] = step
            with contextlib.suppress(DistNetworkError, DistStoreError):
                TCPStore(HOST, store.port).add("n", 1)
            has_failed, countdown[0] = countdown[0] <= 0, -1
            later = TCPStore(HOST, store.port)
            assert later.get("k") == b"v" and later.add("n", 0) in (0, 1)
            store.close()
            if not has_failed:
                return step

    assert values_of(spawn(work, 1))[0] > 20


def test_a_server_that_finds_no_thread_frees_its_port():
    def work(_):
        port, usual = free_port(), threading.stack_size(1 << 60)
        with pytest.raises(pyc10d.DistBackendError, match="thread") as kept:
            TCPStore(HOST, port, is_master=True)
        threading.stack_size(usual)
        assert TCPStore(HOST, port, is_master=True).add("n", 1) == 1, kept

    values_of(spawn(work, 1))
