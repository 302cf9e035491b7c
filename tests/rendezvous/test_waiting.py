"""What start-up does, and says, while the job is not complete."""

import contextlib
import logging
import os
import re
import resource
import signal
import socket
import threading
import time

import pytest

from pyc10d import AuthenticationError, DistNetworkError, DistTimeoutError, TCPStore, rpc
from support.hosts import Network
from support.jobs import await_file, free_port, launcher_variables, spawn, sums_of_ranks, values_of
from test_rendezvous import bare, connect_when_listening, join_and_sum


def log_to(path):
    os.environ["PYC10D_STALL_SECONDS"] = "1"
    logging.getLogger("pyc10d").addHandler(logging.FileHandler(path))


def await_log(path, pattern):
    await_file(path)
    while not re.search(pattern, path.read_text()):
        time.sleep(0.02)


@pytest.fixture
def host(tmp_path):
    """One host, whose name server is on its own loopback."""
    (tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    with Network(tmp_path, 1) as network:
        network[0].shell("[ ! -e /etc/resolv.conf ] || mount --bind resolv.conf /etc/resolv.conf")
        yield network


def use_group(rank):
    assert join_and_sum(rank) == sums_of_ranks(2)[rank]


def use_rpc(rank):
    rpc.init_rpc(f"w{rank}")
    assert rpc.rpc_sync(1 - rank, abs, (-3,)) == 3
    rpc.shutdown()


def use_store(rank):
    TCPStore("late", 29500, 2, rank == 0).barrier("both", 2)


@pytest.mark.parametrize("use", [use_group, use_rpc, use_store])
def test_a_name_that_resolves_late(host, tmp_path, use):
    def body(index):
        if index < 2:
            log_to(tmp_path / f"log{index}")
            return use(index)
        for rank in range(2):
            await_log(tmp_path / f"log{rank}", "'late' to resolve")
        with host_names.open("a") as names:
            names.write("127.0.0.1 late\n")

    host_names = host.names_file(host[0])
    values_of(host.spawn(body, [0, 0, 0], bare(2, 29500, "late")))


@pytest.mark.parametrize("has_agent", [False, True])
def test_a_name_that_never_resolves(host, has_agent):
    env = bare(2, 29500, "never", TORCHELASTIC_USE_AGENT_STORE=has_agent)
    for outcome in host.spawn(lambda rank: join_and_sum(rank, timeout=0.2), [0, 0], env):
        assert isinstance(outcome.error, DistTimeoutError), outcome.trace
        assert isinstance(outcome.error, DistNetworkError) and "'never'" in str(outcome.error)


def test_ctrl_c_while_the_name_server_is_silent(host):
    def body(rank):
        with socket.socket(type=socket.SOCK_DGRAM) as name_server:
            name_server.bind(("127.0.0.1", 53))
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            start = time.monotonic()
            with pytest.raises(KeyboardInterrupt):
                join_and_sum(rank)
            return time.monotonic() - start

    assert (
        values_of(host.spawn(body, [0], bare(2, 29500, "never", RES_OPTIONS="timeout:30")))[0] < 20
    )


@pytest.fixture(params=["port", "unix", "file"])
def way(request, tmp_path):
    """The variables of each of three ranks, and their init_method."""
    unix = (
        {"PYC10D_JOB_ID": str(tmp_path), "LOCAL_WORLD_SIZE": 3} if request.param == "unix" else {}
    )
    url = f"file://{tmp_path}/job" if request.param == "file" else "env://"
    return bare(3, free_port(), PYC10D_JOB_KEY="right", **unix), url


@pytest.mark.parametrize("late", [0, 2])
def test_every_waiting_rank_logs_who_is_missing(way, late, tmp_path):
    env, url = way

    def body(rank):
        for other in {0, 1, 2} - {late} if rank == late else ():
            await_log(tmp_path / f"log{other}", f"waited .* for rank {late} (of 3|at)")
        log_to(tmp_path / f"log{rank}")
        return join_and_sum(rank, init_method=url)

    assert values_of(spawn(body, 3, env)) == sums_of_ranks(3)


def test_a_failed_key_is_logged(way, tmp_path):
    env, url = way

    def body(rank):
        log_to(tmp_path / f"log{rank}")
        if rank == 2:
            os.environ["PYC10D_JOB_KEY"] = "wrong"
            with pytest.raises(AuthenticationError):
                join_and_sum(rank, init_method=url)
            for other in range(2):
                await_log(tmp_path / f"log{other}", "did not have the job's key")
            os.environ["PYC10D_JOB_KEY"] = "right"
        return join_and_sum(rank, init_method=url)

    assert values_of(spawn(body, 3, env)) == sums_of_ranks(3)


@pytest.mark.parametrize(("late", "words"), [(0, "for the server"), (1, "1 of 2 processes")])
def test_a_tcp_store_logs_its_wait(late, words, tmp_path):
    port = free_port()

    def body(rank):
        if rank == late:
            await_log(tmp_path / "log", words)
        log_to(tmp_path / "log")
        TCPStore("127.0.0.1", port, 2, rank == 0)

    values_of(spawn(body, 2))


def test_a_loopback_master_on_rank_0_alone(network):
    outcomes = network.spawn(
        lambda rank: join_and_sum(rank, timeout=0.5),
        [0, 1],
        lambda rank: bare(2, 29500, ["localhost", "n01"][rank])(rank),
    )
    for outcome in outcomes:
        assert isinstance(outcome.error, DistTimeoutError)
        assert re.search("loopback.*MASTER_ADDR", str(outcome.error))


def test_ranks_of_one_launcher_with_different_ports():
    outcomes = spawn(
        lambda rank: join_and_sum(rank, timeout=0.2),
        2,
        lambda rank: launcher_variables(rank, 2, "ports") | {"MASTER_PORT": 29500 + rank},
    )
    for outcome in outcomes:
        assert isinstance(outcome.error, DistTimeoutError) and "MASTER_PORT" in str(outcome.error)


@pytest.mark.parametrize("timeout", [float("inf"), 10**400], ids=["inf", "int"])
def test_huge_timeouts(way, timeout):
    env, url = way
    outcomes = spawn(
        lambda rank: join_and_sum(rank, init_method=url, timeout=timeout),
        3,
        lambda rank: env(rank) | {"PYC10D_STALL_SECONDS": 10**400},
    )
    assert values_of(outcomes) == sums_of_ranks(3)


def test_idle_strangers_leave_rank_0_its_descriptors(tmp_path):
    port = free_port()

    def open_files():
        await_file(tmp_path / "flooded")
        try:
            with contextlib.ExitStack() as files:
                opened.extend([files.enter_context(open(os.devnull)) for _ in range(50)])
        finally:
            (tmp_path / "tried").touch()

    def body(rank):
        if rank == 0:
            resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
            threading.Thread(target=open_files).start()
        else:
            opened.extend(connect_when_listening(port) for _ in range(200))
            assert opened[-1].recv(1)
            (tmp_path / "flooded").touch()
            await_file(tmp_path / "tried")
        return join_and_sum(rank), len(opened)

    opened = []
    assert values_of(spawn(body, 2, bare(2, port))) == list(
        zip(sums_of_ranks(2), (50, 200), strict=True)
    )
