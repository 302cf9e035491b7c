"""What only a FileStore has: a file, which outlives processes and may be somebody else's."""

import contextlib
import gc
import os
import resource
import signal
import stat
from importlib.util import find_spec

import pytest

import pyc10d
from pyc10d import DistStoreError
from pyc10d.store import FileStore, StoreTimeoutError, file_locks, file_log, limits
from support.jobs import die, require, run_script, spawn, sum_of_ranks, sums_of_ranks, values_of


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store"


def test_the_last_of_world_size_removes_the_file(path):
    first = FileStore(path, 3)
    first.set("k", "v")
    assert (first.path, stat.S_IMODE(path.stat().st_mode)) == (str(path), 0o600)
    del first
    second, third = FileStore(path, 3), FileStore(path, 3)
    second.close()
    assert third.get("k") == b"v"
    del third
    assert not path.exists()
    with pytest.raises(DistStoreError, match="closed"):
        second.get("k")


def test_without_world_size_the_contents_outlive_their_process(path):
    def write(_):
        os.kept_until_exit = FileStore(path)
        os.kept_until_exit.set("k", "v")

    values_of(spawn(write, 1))
    assert FileStore(path).get("k") == b"v"
    assert path.exists()


@pytest.mark.parametrize("world_size", [-1, 2])
def test_what_a_killed_job_left_is_ignored(path, world_size, caplog):
    def killed(_):
        store = FileStore(path, world_size)
        store.set("stale", "v")
        die()

    spawn(killed, 1)
    assert FileStore(path, world_size).list_keys() == []
    assert "starting afresh" in caplog.text


def test_what_a_job_left_that_gave_up_on_a_rank_is_ignored(path):
    with contextlib.closing(FileStore(path, 2)) as store, pytest.raises(StoreTimeoutError):
        store.barrier("start", 2, 0.01)
    assert FileStore(path, 2).list_keys() == []


def test_a_last_record_torn_at_any_byte(path):
    survivor = FileStore(path)
    survivor.set("whole", "1")
    before = path.stat().st_size
    survivor.set("whole", "2" * 20)
    record = path.read_bytes()[before:]
    for count in range(1, len(record)):
        with path.open("ab") as file:
            file.write(record[:count])
        assert survivor.add("n", 1) == count
    assert FileStore(path).multi_get(["whole", "n"]) == [b"2" * 20, b"%d" % (len(record) - 1)]


@pytest.mark.parametrize("count", [0, 5, len(file_log.HEADER) - 1])
def test_an_empty_file_or_a_torn_header(path, count):
    path.write_bytes(file_log.HEADER[:count])
    assert FileStore(path).add("n", 1) == 1


def test_damage_to_any_byte_is_refused(path):
    FileStore(path).set("k", "v")
    whole = path.read_bytes()
    for index in range(len(whole)):
        damaged = whole[:index] + bytes([whole[index] ^ 0x10]) + whole[index + 1 :]
        path.write_bytes(damaged)
        with pytest.raises(DistStoreError, match=r"damaged|not a FileStore|has version"):
            FileStore(path, 1)
        assert path.read_bytes() == damaged


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: path.write_text("my thesis"), "not a FileStore"),
        (lambda path: path.write_bytes(file_log.MAGIC + b"\2\0\0\0"), "version 2"),
        (os.mkfifo, "not a FileStore"),
        (os.mkdir, "Is a directory"),
        (lambda path: path.symlink_to("absent/store"), "folder that exists"),
    ],
)
def test_what_is_not_a_store_is_left_alone(path, make, words):
    make(path)
    before = path.lstat()
    with pytest.raises(DistStoreError, match=words):
        FileStore(path, 1)
    assert (path.lstat().st_size, path.lstat().st_mtime_ns) == (before.st_size, before.st_mtime_ns)


@pytest.mark.torch
def test_the_file_of_torch_is_left_alone(tmp_path):
    require(find_spec("torch"), "torch is not installed")
    source = """
        import pytest, torch.distributed
        from pyc10d.store import FileStore

        theirs = torch.distributed.FileStore("store", 1)
        with pytest.raises(RuntimeError, match="torch's has another format"):
            FileStore("store", 1)
        assert theirs.add("n", 1) == 1
    """
    done = run_script(tmp_path, source)
    assert done.returncode == 0, done.stderr


def test_a_write_that_fails_halfway_changes_nothing(path):
    def work(_):
        store = FileStore(path)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with pytest.raises(DistStoreError, match="File too large"):
            store.set("large", bytes(2000))
        store.set("small", "v")
        return store.list_keys(), FileStore(path).list_keys()

    assert values_of(spawn(work, 1)) == [(["small"], ["small"])]


def test_the_limit_on_the_file(path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 1000)
    store = FileStore(path, 1)
    store.set("k", bytes(600))
    with pytest.raises(DistStoreError, match="limit of 1000"):
        store.set("k", "x" * 600)
    assert store.get("k") == bytes(600)


def test_a_lock_that_is_never_released(path, monkeypatch):
    monkeypatch.setattr(limits, "GRACE_S", 0.01)
    store = FileStore(path)
    store.set_timeout(0.01)
    with path.open("r+b") as file:
        assert file_locks.try_lock(file.fileno(), file_locks.Byte.TURN)
        with pytest.raises(StoreTimeoutError, match=r"lock.*frozen"):
            store.set("k", "v")
    assert store.num_keys() == 0


def test_stores_that_the_garbage_collector_closes_during_a_call(path):
    def work(_):
        store = FileStore(path)
        for threshold in range(1, 40):
            gc.disable()
            cycle = [FileStore(path)]
            cycle.append(cycle)
            del cycle
            gc.set_threshold(gc.get_count()[0] + threshold)
            gc.enable()
            store.add("n", 1)
        gc.collect()

    values_of(spawn(work, 1))
    assert FileStore(path).get("n") == b"39"


def test_init_destroy_init_on_one_path(path):
    def work(rank):
        sums = []
        for _ in range(4):
            pyc10d.init_process_group(store=FileStore(path, 3), rank=rank, world_size=3)
            sums.append(sum_of_ranks())
            pyc10d.destroy_process_group()
        return sums

    assert values_of(spawn(work, 3)) == [[sums] * 4 for sums in sums_of_ranks(3)]
    assert not path.exists()
