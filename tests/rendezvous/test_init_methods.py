"""URLs, files and stores as the rendezvous, on one host."""

import importlib.util
import os
import signal
import threading
import time
from pathlib import Path

import pytest

import pyc10d
from pyc10d import AuthenticationError, DistStoreError, DistTimeoutError, MismatchError
from pyc10d.store import FileStore, PrefixStore, TCPStore
from support.hosts import Network
from support.jobs import die, free_port, require, spawn, sums_of_ranks, values_of
from test_rendezvous import join_and_sum, own_listeners


class FolderStore:
    """A store of the user's own making."""

    def __init__(self, folder):
        self._folder = folder

    def _path(self, key):
        return self._folder / key.replace("/", "-")

    def set(self, key, value):
        draft = self._folder / str(os.getpid())
        draft.write_bytes(value)
        draft.replace(self._path(key))

    def get(self, key):
        return self._path(key).read_bytes()

    def check(self, keys):
        return all(self._path(key).exists() for key in keys)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a place").mkdir()
    return tmp_path / "a place"


@pytest.fixture(params=["file", "store"])
def join(request, folder):
    url, store = (folder / "job").as_uri(), FolderStore(folder)
    way = {"init_method": url} if request.param == "file" else {"store": store}
    return lambda rank, size, **more: join_and_sum(rank, rank=rank, world_size=size, **way, **more)


def address_in(folder):
    while not (found := list(folder.glob("*address"))):
        time.sleep(0.01)
    return found[0]


def leave_a_stale_entry(join, folder, key):
    def killed(_):
        threading.Thread(target=lambda: (address_in(folder), die())).start()
        join(0, 5)

    assert spawn(killed, 1, lambda _: {"PYC10D_JOB_KEY": key})[0].exit_code == -signal.SIGKILL


@pytest.mark.parametrize("scheme", ["env", "tcp", "file"])
def test_rank_and_size_in_the_url(scheme, tmp_path):
    port = free_port()
    url = {"env": "env://", "tcp": f"tcp://localhost:{port}", "file": f"file://{tmp_path}/f"}[
        scheme
    ]
    outcomes = spawn(
        lambda rank: join_and_sum(rank, init_method=f"{url}?rank={rank}&world_size=2&use_libuv=0"),
        2,
        lambda _: {"MASTER_ADDR": "localhost", "MASTER_PORT": port},
    )
    assert values_of(outcomes) == sums_of_ranks(2)


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"init_method": "udp://localhost:1"}, ValueError, "init_method must be"),
        ({"init_method": "tcp://localhost"}, ValueError, "HOST:PORT"),
        ({"init_method": "tcp://::1:29500"}, ValueError, "brackets"),
        ({"init_method": "file://relative/path"}, ValueError, "ABSOLUTE"),
        ({"init_method": "env://?rank=one"}, ValueError, "rank=one"),
        ({"init_method": "env://?size=2"}, ValueError, "size=2"),
        ({"init_method": "env://?rank=1"}, ValueError, "rank is 0, but 1"),
        ({"init_method": "file:///no/such/folder"}, DistStoreError, "/no/such/folder"),
        ({"init_method": "env://", "store": FolderStore(Path())}, ValueError, "only one"),
        ({"store": {}}, TypeError, "store must be a Store"),
    ],
)
def test_bad_init_methods(arguments, kind, words):
    with pytest.raises(kind, match=words):
        pyc10d.init_process_group(rank=0, world_size=2, **arguments)


def test_again_and_again_at_one_path_or_store(join):
    def body(rank):
        descriptors = set()
        for turn in range(6):
            result = join((rank + turn) % 3, 3)
            pyc10d.destroy_process_group()
            descriptors.add(len(os.listdir("/proc/self/fd")))
        assert len(descriptors) == 1
        return result

    assert sorted(values_of(spawn(body, 3))) == sums_of_ranks(3)


def test_a_file_leaves_nothing_behind_and_the_path_itself_alone(folder):
    (folder / "job").write_text("torch's")
    url = f"file://{folder}/job?world_size=2"
    values_of(spawn(lambda rank: join_and_sum(rank, init_method=url, rank=rank), 2))
    assert [path.read_text() for path in folder.iterdir()] == ["torch's"]


@pytest.mark.parametrize("old_key", ["secret", "another"])
def test_a_killed_job_s_entry_is_ignored(join, folder, old_key):
    leave_a_stale_entry(join, folder, old_key)

    def body(rank):
        time.sleep(0.3 * (rank == 0))
        return join(rank, 3)

    assert values_of(spawn(body, 3, lambda _: {"PYC10D_JOB_KEY": "secret"})) == sums_of_ranks(3)


def test_an_altered_entry_is_not_followed(join, folder):
    leave_a_stale_entry(join, folder, "secret")
    entry = address_in(folder)
    assert b"secret" not in entry.read_bytes()
    entry.write_bytes(entry.read_bytes().replace(b"{", b'{"port": 1, "ips": ["127.0.0.1"], '))
    (outcome,) = spawn(lambda _: join(1, 5, timeout=0.2), 1, lambda _: {"PYC10D_JOB_KEY": "secret"})
    assert isinstance(outcome.error, DistTimeoutError) and "earlier job" in str(outcome.error)


def test_a_wrong_key_is_refused_and_opens_no_port(join, folder):
    def body(index):
        if index == 0:
            return join(0, 2), own_listeners()
        key, os.environ["PYC10D_JOB_KEY"] = os.environ["PYC10D_JOB_KEY"], "wrong"
        with pytest.raises(AuthenticationError, match="PYC10D_JOB_KEY"):
            join(1, 2)
        assert b"port" not in address_in(folder).read_bytes()
        os.environ["PYC10D_JOB_KEY"] = key
        return join(1, 2), own_listeners()

    for _, listeners in values_of(spawn(body, 2, lambda _: {"PYC10D_JOB_KEY": "right"})):
        assert {ip for ip, _ in listeners} == {"0100007F"}


@pytest.mark.parametrize("twice", [0, 1])
def test_a_rank_claimed_twice(join, twice):
    ranks = {0: [0, 0], 1: [0, 1, 1]}[twice]
    outcomes = spawn(lambda index: join(ranks[index], 3), len(ranks), stuck=[0] * twice)
    for outcome in outcomes[twice:]:
        assert isinstance(outcome.error, MismatchError), outcome.trace
        assert f"two processes claim rank {twice}" in str(outcome.error)


def test_sizes_that_differ(join):
    for outcome in spawn(lambda rank: join(rank, 2 + rank), 2):
        assert isinstance(outcome.error, MismatchError) and "world size 2" in str(outcome.error)


@pytest.mark.parametrize("missing", [0, 1])
def test_a_missing_rank_is_named(join, missing):
    (outcome,) = spawn(lambda _: join(1 - missing, 2, timeout=0.2), 1)
    assert isinstance(outcome.error, DistTimeoutError) and outcome.error.ranks == [missing]


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c(join, rank):
    def body(_):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        join(rank, 2)

    assert isinstance(spawn(body, 1)[0].error, KeyboardInterrupt)


@pytest.mark.parametrize("kind", ["tcp", "file"])
def test_our_own_stores_across_hosts(network, tmp_path, kind):
    def body(rank):
        if kind == "tcp":
            store = TCPStore("n01", 29500, 3, rank == 0)
        else:
            store = FileStore(str(tmp_path / "store"), 3)
        for way in (store, PrefixStore("a", store), store):
            result = join_and_sum(rank, store=way)
            pyc10d.destroy_process_group()
        return result

    assert values_of(network.launch(body, [0, 1, 0])) == sums_of_ranks(3)


@pytest.mark.torch
@pytest.mark.namespaces
def test_beside_torch(tmp_path):
    """On a host of its own, since torch's stores listen on every address."""
    require(importlib.util.find_spec("torch"), "torch is not installed")
    port, file = 29500, f"file://{tmp_path}/shared"

    def body(rank):
        import torch.distributed as dist

        results, given = [], {"rank": rank, "world_size": 2}
        store = dist.TCPStore("127.0.0.1", port + 1, 2, rank == 0)
        for way in ({"store": store}, {"store": dist.PrefixStore("a", store)}, {"store": store}):
            results.append(join_and_sum(rank, **given, **way))
            pyc10d.destroy_process_group()
        for url in ("env://", f"tcp://127.0.0.1:{port + 2}", file):
            dist.init_process_group("gloo", url, **given)
            results.append(join_and_sum(rank, init_method=url, **given))
            dist.barrier()
            pyc10d.destroy_process_group()
            dist.destroy_process_group()
        return set(results)

    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    with Network(tmp_path, 1) as network:
        outcomes = network.spawn(body, [0, 0], lambda _: env)
    assert values_of(outcomes) == [{sums} for sums in sums_of_ranks(2)]
