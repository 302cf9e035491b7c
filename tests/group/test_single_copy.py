"""Large blocks that the receiver reads from the sender's process, and all that can stop it."""

import ctypes
import os
import platform
import signal
import struct
import sys
import time

import numpy as np
import pytest

import pyc10d
from support.jobs import attempt, await_file, die, launch, require, run, values_of

LEAST = 1 << 20  # int32 elements, from which a block takes one copy; also those of one read
DENY, KILL = 0x00050001, 0x80000000  # seccomp's actions: EPERM, and the process's end


def forbid_reading(action):
    number = {"x86_64": 310, "aarch64": 270}[platform.machine()]
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (0x06, 0, 0, action), (0x06, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    no_new_privileges, set_seccomp, zero = 38, 22, ctypes.c_ulong(0)
    assert ctypes.CDLL(None).prctl(no_new_privileges, ctypes.c_ulong(1), zero, zero, zero) == 0
    assert ctypes.CDLL(None).prctl(set_seccomp, ctypes.c_ulong(2), program, zero, zero) == 0


def block(giver, taker, count):
    return np.arange(count, dtype=np.int32) + 1000 * giver + 10 * taker


def move_in_every_way(rank, size, count=2 * LEAST + 3):
    def check(arrays, expected):
        assert all(map(np.array_equal, arrays, expected))

    ranks, before = range(size), (rank - 1) % size
    given = [block(rank, taker, count) for taker in ranks]
    wanted = [block(giver, rank, count) for giver in ranks]
    pyc10d.all_to_all(got := [np.zeros(count, np.int32) for _ in ranks], given)
    check(got, wanted)
    for root in (0, size - 1):
        pyc10d.scatter(got[0], given if rank == root else None, root)
        check(got, [wanted[root]])
    pyc10d.gather(given[0], got if rank == 0 else None, 0)
    check(got, wanted if rank == 0 else [])
    got = [np.zeros(count >> 12 * giver, np.int32) for giver in ranks]
    pyc10d.all_gather(got, given[0][: count >> 12 * rank])
    check(got, [block(giver, 0, count >> 12 * giver) for giver in ranks])
    got = np.zeros((2, count), np.int32)
    works = [pyc10d.isend(given[tag], (rank + 1) % size, tag=tag) for tag in (0, 1)]
    works += [pyc10d.irecv(got[tag], before, tag=tag) for tag in (1, 0)]
    assert all(work.wait() for work in works)
    check(got, [block(before, tag, count) for tag in (0, 1)])
    return pyc10d.group.WORLD._communicator.has_single_copy


@pytest.mark.parametrize("size", [2, 3])
def test_blocks_around_the_threshold_arrive_whole(size):
    def body(rank, size):
        for count in (LEAST - 1, LEAST, LEAST + 1, 2 * LEAST + 3):
            move_in_every_way(rank, size, count)

    run(body, size)


def test_a_receive_needs_no_help_from_the_sender(tmp_path):
    def body(rank, size):
        pyc10d.all_gather_object(pids := [None, None], os.getpid())
        move_in_every_way(rank, size, 1)  # connects them
        can_read = np.array([pyc10d.group.WORLD._communicator.has_single_copy])
        pyc10d.all_reduce(can_read, pyc10d.ReduceOp.MIN)
        if not can_read:
            return False
        if rank == 0:
            sending = pyc10d.isend(block(0, 1, 3 * LEAST), 1)
            (tmp_path / "sent").touch()
            return sending.wait()
        await_file(tmp_path / "sent")
        os.kill(pids[0], signal.SIGSTOP)
        pyc10d.recv(got := np.zeros(3 * LEAST, np.int32), 0)
        os.kill(pids[0], signal.SIGCONT)
        return np.array_equal(got, block(0, 1, 3 * LEAST)) or "wrong"

    results = run(body, 2)
    require(any(results), "this machine does not let one process read another")
    assert results == [True, True]


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("denied", [{0}, {1, 2}])
def test_ranks_that_seccomp_denies_fall_back(denied, is_late):
    def body(rank):
        if is_late:
            pyc10d.init_process_group()
        if rank in denied:
            forbid_reading(DENY)
        if not is_late:
            pyc10d.init_process_group()
        return move_in_every_way(rank, 3)

    can_read = values_of(launch(body, 3))
    assert not any(can_read[rank] for rank in denied)


@pytest.mark.parametrize("word", ["0", "Off"])
def test_a_rank_that_turns_it_off_never_makes_the_call(word):
    def body(rank):
        if rank == 1:
            os.environ["PYC10D_SINGLE_COPY"] = word
            forbid_reading(KILL)
        pyc10d.init_process_group()
        return move_in_every_way(rank, 2)

    assert not values_of(launch(body, 2))[1]


def test_a_bad_setting_is_named():
    (outcome,) = attempt(lambda *_: None, 1, env={"PYC10D_SINGLE_COPY": "maybe"})
    assert isinstance(outcome.error, ValueError)
    assert "PYC10D_SINGLE_COPY is 'maybe'" in str(outcome.error)


@pytest.mark.namespaces
def test_ranks_that_all_have_the_process_id_1():
    def body(rank):
        new_pid_namespace = 0x20000000
        if ctypes.CDLL(None).unshare(new_pid_namespace):
            return None
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        try:
            pyc10d.init_process_group(timeout=60)
            can_read = move_in_every_way(rank, 2)
            pyc10d.destroy_process_group()
            os._exit(can_read or os.getpid() != 1)
        except BaseException as error:
            print(repr(error), file=sys.stderr)
            os._exit(2)

    codes = values_of(launch(body, 2))
    require(None not in codes, "cannot make a PID namespace")
    assert codes == [0, 0]


def _give(kind, data):
    if kind == "transfer":
        return pyc10d.isend(data, 1)
    return pyc10d.scatter(data, [data, data], 0, async_op=True)


@pytest.mark.parametrize("fate", ["reuses", "dies"])
@pytest.mark.parametrize("kind", ["transfer", "scatter"])
@pytest.mark.parametrize("is_mid_read", [False, True])
def test_nothing_is_accepted_from_an_owner_that_has_gone(kind, fate, is_mid_read, tmp_path):
    count, path = 8 * LEAST, tmp_path / "received"
    np.zeros(count, np.int32).tofile(path)

    def body(rank, size):
        got = np.memmap(path, np.int32)  # so that the owner sees how far the reader is
        move_in_every_way(rank, size, 1)
        if rank == 1:
            if not is_mid_read:
                await_file(tmp_path / "gone")
            pyc10d.recv(got, 0) if kind == "transfer" else pyc10d.scatter(got, None, 0)
            return bool((got == 1).all())
        work = _give(kind, data := np.ones(count, np.int32))
        time.sleep(0 if is_mid_read else 0.1)
        while is_mid_read and not (got[0] or got[-1]):
            pass
        if fate == "reuses":
            work._interrupt()
            data[::-1024] = 2
        (tmp_path / "gone").touch()
        time.sleep(0.3) if fate == "reuses" else die()
        return None

    reader = attempt(body, 2)[1]
    assert reader.value or isinstance(reader.error, pyc10d.PeerLostError), reader.trace
    assert is_mid_read or fate == "dies" or not reader.value
