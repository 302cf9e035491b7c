import contextlib
import os
import signal
import socket
import threading
import time
from pathlib import Path

import pytest

import pyc10d
from pyc10d import AuthenticationError, DistNetworkError, DistTimeoutError, MismatchError
from support.jobs import free_port, launch, run, spawn, sum_of_ranks, sums_of_ranks, values_of


def bare(size, port, address="127.0.0.1", **others):
    """The variables that a user sets by hand."""
    common = {"WORLD_SIZE": size, "MASTER_ADDR": address, "MASTER_PORT": port}
    return lambda rank: {"RANK": rank} | common | others


def join_and_sum(_index, **arguments):
    pyc10d.init_process_group(**{"timeout": 60} | arguments)
    return sum_of_ranks()


def own_listeners():
    """The (address in hex, port) of each TCP socket on which this process listens."""
    inodes = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            inodes.add(os.readlink(descriptor))
    rows = [
        line.split()
        for name in Path("/proc/self/net").glob("tcp*")
        for line in name.read_text().splitlines()
    ]
    names = [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in inodes]
    return [(address, int(port, 16)) for address, port in names]


def connect_when_listening(port):
    while True:
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port))
        time.sleep(0.01)


@pytest.mark.parametrize("address", ["127.0.0.1", "Localhost", " localhost "])
def test_master_addr_and_port(address):
    env = bare(3, f" {free_port()} ", address, PYC10D_TRANSPORT="TCP", PYC10D_JOB_KEY="")
    assert values_of(spawn(join_and_sum, 3, env)) == sums_of_ranks(3)


def test_arguments_alone_and_again_on_the_same_port():
    url = f"tcp://127.0.0.1:{free_port()}"

    def body(rank):
        for _ in range(5):
            result = join_and_sum(rank, init_method=url, rank=rank, world_size=3)
            pyc10d.destroy_process_group()
        return result

    assert values_of(spawn(body, 3)) == sums_of_ranks(3)


def test_rank_0_may_come_last():
    def body(rank):
        time.sleep(0.3 * (rank == 0))
        return join_and_sum(rank)

    assert values_of(spawn(body, 3, bare(3, free_port()))) == sums_of_ranks(3)


def test_one_host_listens_on_loopback_within_the_port_range():
    found = run(lambda *_: own_listeners(), 3, env={"PYC10D_PORT_RANGE": "20000 - 20100"})
    for listeners in found:
        assert listeners and all(
            ip == "0100007F" and 20000 <= port <= 20100 for ip, port in listeners
        )


def test_a_port_range_that_is_too_narrow():
    for outcome in launch(join_and_sum, 2, {"PYC10D_PORT_RANGE": free_port()}):
        assert isinstance(outcome.error, DistNetworkError)
        assert "PYC10D_PORT_RANGE" in str(outcome.error)


def test_a_rank_that_never_starts_is_named():
    for outcome in spawn(lambda rank: join_and_sum(rank, timeout=2), 2, bare(3, free_port())):
        assert isinstance(outcome.error, DistTimeoutError) and outcome.error.ranks == [2]
        assert "rank 2" in str(outcome.error)


@pytest.mark.parametrize("ranks", [[0, 1, 1], [0, 0, 1]])
def test_two_processes_that_claim_one_rank(ranks):
    env = bare(3, free_port())
    for outcome in spawn(join_and_sum, 3, lambda index: env(ranks[index])):
        assert isinstance(outcome.error, MismatchError), outcome.trace
        assert f"two processes claim rank {ranks[1]}" in str(outcome.error)


def test_world_sizes_that_differ():
    env = bare(2, free_port())
    for outcome in spawn(join_and_sum, 2, lambda rank: env(rank) | {"WORLD_SIZE": 2 + rank}):
        assert isinstance(outcome.error, MismatchError) and "world size 2" in str(outcome.error)


def test_versions_that_differ():
    def body(rank):
        if rank == 1:
            pyc10d.rendezvous.protocol.__version__ = "0.0.1"
        join_and_sum(rank)

    for outcome in launch(body, 2):
        assert isinstance(outcome.error, MismatchError) and "0.0.1" in str(outcome.error)


def test_transports_that_differ():
    for outcome in launch(lambda rank: join_and_sum(rank, transport=["shm", "tcp"][rank]), 2):
        assert isinstance(outcome.error, MismatchError) and "transport" in str(outcome.error)


def test_a_port_that_another_program_holds():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        (outcome,) = spawn(join_and_sum, 1, bare(2, port))
    assert isinstance(outcome.error, DistNetworkError) and str(port) in str(outcome.error)


def test_a_wrong_key_is_turned_away_and_the_job_goes_on(tmp_path):
    def body(index):
        if index == 2:
            with pytest.raises(AuthenticationError, match="PYC10D_JOB_KEY"):
                join_and_sum(1)
            return (tmp_path / "turned away").touch()
        while index == 1 and not (tmp_path / "turned away").exists():
            time.sleep(0.01)
        return join_and_sum(index)

    env = bare(2, free_port())
    keys = ["right", "right", "wrong"]
    outcomes = spawn(body, 3, lambda index: env(min(index, 1)) | {"PYC10D_JOB_KEY": keys[index]})
    assert values_of(outcomes)[:2] == sums_of_ranks(2)


def test_junk_and_silence_at_the_rendezvous_and_at_a_running_job():
    port = free_port()

    def pester(port):
        connections = [connect_when_listening(port) for _ in range(4)]
        for connection, junk in zip(
            connections, [b"", b"x", b"GET / HTTP/1.0\r\n\r\n" * 20, bytes(999)], strict=True
        ):
            connection.sendall(junk)
        return connections

    def body(rank):
        kept = pester(port) if rank == 1 else []
        pyc10d.init_process_group(transport="tcp", timeout=60)
        kept += pester(own_listeners()[0][1])
        return sum_of_ranks()

    assert values_of(spawn(body, 2, bare(2, port))) == sums_of_ranks(2)


def test_the_key_file_is_private_and_refused_if_it_is_not():
    assert values_of(spawn(join_and_sum, 2, bare(2, free_port()))) == sums_of_ranks(2)
    key_file = Path(os.environ["PYC10D_KEY_FILE"])
    assert key_file.stat().st_mode & 0o777 == 0o600
    key_file.chmod(0o644)
    for outcome in spawn(join_and_sum, 2, bare(2, free_port())):
        assert isinstance(outcome.error, AuthenticationError)
        assert str(key_file) in str(outcome.error)


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_during_init(rank):
    def body(_):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        join_and_sum(rank)

    env = bare(2, free_port())
    (outcome,) = spawn(body, 1, lambda _: env(rank))
    assert isinstance(outcome.error, KeyboardInterrupt)
