"""Wildcards, probes, shorter messages, sendrecv, objects with tags, and the first of several."""

import asyncio
import concurrent.futures
import random
import threading
import time

import numpy as np
import pytest

import pyc10d
from pyc10d import DistError, DistTimeoutError, MismatchError, PeerLostError, Status, _native
from pyc10d.futures import Future
from pyc10d.group.process_group import communicator_of
from support.jobs import attempt, run
from support.samples import assert_same, sample

COUNTS = [0, 1, 65536, 65537, 1_000_001]


def test_wildcards_never_overtake(transport):
    def body(rank, size):
        chance = random.Random(7)
        sent = {
            src: [(chance.randrange(3), chance.choice([1, 2, 9000])) for _ in range(120)]
            for src in range(size)
        }
        sends = [
            pyc10d.isend(np.full(count, turn), 0, tag=tag)
            for turn, (tag, count) in enumerate(sent[rank])
        ]
        left = {src: list(enumerate(messages)) for src, messages in sent.items() if rank == 0}
        room = np.empty(9000, int)
        while waiting := [(src, tag) for src in left for _, (tag, _) in left[src]]:
            src, tag = (chance.choice([each, None]) for each in chance.choice(waiting))
            way = chance.randrange(4)
            found = pyc10d.probe(src, tag=tag) if way == 0 else None
            while way == 1 and not (found := pyc10d.iprobe(src, tag=tag)):
                pass
            if way == 2:
                status = pyc10d.irecv_into(room, src, tag=tag).status()
            else:
                status = pyc10d.recv_into(room, src, tag=tag)
            assert found in (None, status) and src in (None, status.src)
            oldest = next(each for each in left[status.src] if tag in (None, each[1][0]))
            assert oldest == (room[0], (status.tag, status.size))
            left[status.src].remove(oldest)
        assert all(work.wait() for work in sends)
        pyc10d.barrier()
        assert pyc10d.iprobe() is None

        # The oldest receive that fits takes a send, whichever wildcards it has.
        keys = [(None, None), (1, 5), (1, None), (None, 5)] * 2
        chance.shuffle(keys)
        rooms = np.zeros((len(keys), 1), int)
        if rank == 0:
            works = [pyc10d.irecv(rooms[i], src, tag=tag) for i, (src, tag) in enumerate(keys)]
        pyc10d.barrier()
        if rank == 1:
            pyc10d.send_object_list(["has no tag"], 0)
            for turn in range(len(keys)):
                pyc10d.send(np.array([turn]), 0, tag=5)
        if rank == 0:
            assert {work.status() for work in works} == {Status(1, 1, 5, 1, 8)}
            assert rooms.ravel().tolist() == list(range(len(keys)))
            assert pyc10d.iprobe() is None and pyc10d.recv_object_list([None]) == 1

    run(body, 3, transport)


def test_a_larger_array_keeps_its_rest_and_a_smaller_one_fails_alone(transport):
    def body(rank, size):
        group, record = pyc10d.new_group([1, 0], sort_ranks=False), np.dtype("i4,f8")
        for count in COUNTS:
            x = sample(1, count, "u1")
            if rank == 1:
                for sent in (x, x, np.append(x, x[:1] if count else np.uint8(3)), x):
                    pyc10d.send(sent, 0, group, 2**63 - 1)
                continue
            for room in (np.full(count + 3, 7, "u1"), np.full(2 * count + 6, 7, "u1")[::2]):
                status = pyc10d.recv_into(room, None, group, None)
                assert status == Status(1, 0, 2**63 - 1, count, count)
                assert_same(room, np.append(x, np.full(3, 7, "u1")))
            with pytest.raises(pyc10d.TruncationError, match=f"sent {count + 1} bytes") as caught:
                group.recv_into(room := np.zeros_like(x), 0, None)
            assert caught.value.group_survived and caught.value.ranks == [1]
            assert_same(room, x)
            assert group.recv(x, tag=None) == 0
        if rank == 1:
            pyc10d.send(np.ones(2, record), 0)
            pyc10d.send(np.ones(2, "f4"), 0)
            return
        assert pyc10d.probe()[3:] == pyc10d.recv_into(np.zeros(5, record))[3:] == (2, 24)
        with pytest.raises(MismatchError, match="float32"):
            pyc10d.recv_into(np.zeros(5, "i4"))

    run(body, 2, transport)


@pytest.mark.parametrize("size", [1, 3])
def test_sendrecv_round_the_ring(size, transport):
    def body(rank, size):
        after, before = (rank + 1) % size, (rank - 1) % size
        for count in [*COUNTS, 5 << 20]:
            x, y = sample(rank, count, "u1"), np.zeros(count, "u1")
            status = pyc10d.sendrecv(x, y, after, before, send_tag=rank, recv_tag=before)
            assert status == Status(before, before, before, count, count)
            assert pyc10d.group.WORLD.sendrecv(x, x, np.int32(after), None).src == before
            assert_same(y, sample(before, count, "u1"))
            assert_same(x, y)
        grid = np.full((4, 4), rank)
        pyc10d.sendrecv(grid[:, 1], grid[:, 3], group_dst=after, group_src=before, recv_tag=None)
        assert grid.tolist() == [[rank, rank, rank, before]] * 4
        for kind, bad in [
            (TypeError, {"dst": None}),
            (TypeError, {"send_tag": None}),
            (ValueError, {"src": size}),
            (ValueError, {"recv_tag": -1}),
            (ValueError, {"recv_tensor": b"read-only"}),
        ]:
            with pytest.raises(kind):
                pyc10d.sendrecv(**{"send_tensor": x, "recv_tensor": y, "dst": after} | bad)
        pyc10d.barrier()
        assert pyc10d.iprobe() is None

    run(body, size, transport)


@pytest.mark.parametrize(
    ("stalls", "words"),
    [("recv", "recv(src=1, tag=4"), ("send", "send(dst=1, tag=3"), ("probe", "probe(any tag")],
)
def test_each_has_a_deadline_that_names_it(stalls, words):
    def body(rank, size):
        group, x = pyc10d.new_group(timeout=0.3), np.zeros(100_000)
        if rank == 0:
            with pytest.raises(DistTimeoutError) as caught:
                group.probe() if stalls == "probe" else group.sendrecv(x, x.copy(), 1, 1, 3, 4)
            assert words in str(caught.value)
        elif stalls != "probe":
            group.send(x, 0, 4) if stalls == "send" else group.recv(x, 0, 3)
        pyc10d.barrier()

    run(body, 2)


def test_objects_with_tags(transport):
    def body(rank, size):
        large = {"a": sample(1, 100_001, "u1"), "b": sample(2, 50_000, "f8"), "c": "x" * 70_001}
        small = [None, b"", [1, "two"], np.arange(3)]
        early = pyc10d.irecv_object(1 - rank, tag=9)
        sends = [pyc10d.isend_object(large, 1 - rank, tag=9)]
        for tag, each in enumerate(small):
            sends.append(pyc10d.group.WORLD.isend_object(each, 1 - rank, tag))
        for tag in reversed(range(len(small))):
            found, (got, status) = pyc10d.probe(tag=tag), pyc10d.recv_object(tag=tag)
            assert repr(got) == repr(small[tag]) and found == status and status.src == 1 - rank
        got, status = early.get_future().wait()
        assert early.result()[0] is got and status.tag == 9 and got["c"] == large["c"]
        for name in "ab":
            assert_same(got[name], large[name])
            assert got[name].flags.writeable and got[name].flags.aligned
        assert all(work.wait() for work in sends)

        pyc10d.send_object(large, rank)
        assert pyc10d.recv_object(rank)[0].keys() == large.keys()

        class Unreadable:
            def __reduce__(self):
                return int, ("not a number",)

        pyc10d.send_object(Unreadable(), 1 - rank)
        work = pyc10d.irecv_object(1 - rank)
        for ask in (work.get_future().wait, work.result):
            with pytest.raises(ValueError, match="not a number"):
                ask()

        # Threads that receive from anybody each get whole objects, once.
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            takes = [pool.submit(pyc10d.recv_object, tag=None) for _ in range(30)]
            for turn in range(30):
                pyc10d.send_object(bytes(5000 * turn), 1 - rank, tag=turn)
            assert sorted(len(each.result()[0]) for each in takes) == list(range(0, 150_000, 5000))
        pyc10d.barrier()
        if rank == 0:
            return pyc10d.send(np.zeros(4, "u1"), 1)
        with pytest.raises(MismatchError, match="an object of any size"):
            pyc10d.recv_object()

    run(body, 2, transport)


def test_what_the_mpi_module_builds_on(transport):
    def body(rank, size):
        core, other = communicator_of(pyc10d.group.WORLD), 1 - rank
        unwanted = pyc10d.irecv(np.zeros(1), tag=None)
        assert not unwanted._test() and unwanted._cancel() and not unwanted._cancel()
        with pytest.raises(DistError, match="cancelled"):
            unwanted.wait()
        assert core.call("recv_bytes", None, None, None, flags=_native.IF_READY) is None
        pyc10d.barrier()
        sending = core.call("isend", None, np.zeros(0), other, flags=_native.SYNCHRONOUS)
        assert pyc10d.probe(other).nbytes == 0 and not sending._test()
        pyc10d.barrier()
        data, status = core.call("recv_bytes", None, None, None, tag=None, flags=_native.UNTYPED)
        assert bytes(data) == b"" and status == Status(other, other, 0, 0, 0)
        while not sending._test():
            pass
        core.call("send", None, np.array([1, 2], "<i2"), rank, flags=_native.BUFFER_SELF)
        core.call("recv_into", room := bytearray(5), None, rank, flags=_native.UNTYPED)
        assert room == b"\1\0\2\0\0"

    run(body, 2, transport)


def test_wait_any_breaks_nothing(transport):
    def body(rank, size):
        group, x = pyc10d.new_group(timeout=0.4), np.zeros((4, 1))
        if rank == 1:
            for peers, tag in [(group, 1), (pyc10d.group.WORLD, 2)]:
                pyc10d.recv(x[0], 0)
                time.sleep(0.02)
                peers.send(x[0], 0, tag)
            pyc10d.recv(x[0], 0)
            pyc10d.barrier()
            pyc10d.recv(x[0], 0)
            return group.send(x[0], 0, 0)
        never, first = (group.irecv(x[tag], 1, tag) for tag in range(2))
        second, third, future = pyc10d.irecv(x[2], tag=2), pyc10d.barrier(async_op=True), Future()
        for items, timeout in [([never, first], None), ([never, third], 0.01), ([future], 0)]:
            with pytest.raises(DistTimeoutError, match="still pending") as caught:
                pyc10d.wait_any(items, timeout)
            assert caught.value.group_survived
        for awaited in (first, second, third):
            pyc10d.send(x[3], 1)
            assert pyc10d.wait_any(iter([never, awaited]), 60) == 1 and awaited.is_completed()
        threading.Timer(0.02, future.set_exception, [KeyError()]).start()
        assert pyc10d.wait_any([never, future], 60) == 1 and not future._sleepers
        pyc10d.send(x[3], 1)
        assert pyc10d.wait_any([Future(), never], 60) == 1 and never.wait()
        with pytest.raises(ValueError, match="at least one"):
            pyc10d.wait_any([])

    run(body, 2, transport)


def test_the_standard_library_waits_for_futures():
    ours = [Future(), Future(), Future()]
    theirs = [each.to_concurrent() for each in ours]
    threading.Timer(0.01, ours[1].set_result, [5]).start()
    assert pyc10d.wait_any([ours[0], theirs[1]]) == 1
    done, _ = concurrent.futures.wait(theirs, 60, concurrent.futures.FIRST_COMPLETED)
    assert [each.result() for each in done] == [5] and not theirs[0].cancel()

    async def wait():
        tasks = [asyncio.ensure_future(ours[0]), asyncio.wrap_future(theirs[2])]
        assert (await asyncio.wait(tasks, timeout=0.01))[0] == set()
        ours[0].set_result(1)
        ours[2].set_exception(KeyError())
        await asyncio.wait(tasks)
        return tasks[0].result(), type(tasks[1].exception())

    assert asyncio.run(wait()) == (1, KeyError)


def test_a_sendrecv_names_a_rank_that_left_before_its_send():
    def body(rank, size):
        if rank == 0:
            pyc10d.sendrecv(np.zeros(100_000), np.zeros(1), dst=1, src=2)
        elif rank == 2:
            pyc10d.recv(np.zeros(1), 0)

    error = attempt(body, 3)[0].error
    assert isinstance(error, PeerLostError) and error.ranks == [1]


def test_split_by_color(transport):
    def body(rank, size):
        group = pyc10d.split_by_color(None if rank == 4 else rank % 2 == 1, key=-rank)
        tied = pyc10d.split_by_color(np.int64(-5))
        assert pyc10d.get_process_group_ranks(tied) == list(range(size))
        with pytest.raises(TypeError, match="color must be an integer"):
            pyc10d.split_by_color("red")
        if group is None:
            return None
        alone = pyc10d.split_by_color(rank, group=group)
        pyc10d.all_reduce(total := np.array([rank]), group=group)
        return pyc10d.get_process_group_ranks(group), total[0], alone.size()

    assert run(body, 5, transport) == [([2, 0], 2, 1), ([3, 1], 4, 1)] * 2 + [None]
