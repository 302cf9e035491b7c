import time

import numpy as np
import pytest

import pyc10d
from pyc10d import MismatchError, P2POp, PeerLostError
from support.jobs import attempt, pyc10d_run, run, run_script
from support.samples import assert_same, sample

COUNTS = [0, 1, 65536, 65537, 3_000_001]


def test_send_and_recv_keep_their_order(transport):
    def body(rank, size):
        for count in COUNTS * 2:
            x = sample(rank, count, "u1")
            assert (pyc10d.recv(x, 0) if rank else pyc10d.send(x, 1)) == [None, 0][rank]
            assert_same(x, sample(0, count, "u1"))

    run(body, 2, transport)


@pytest.mark.parametrize(
    ("count", "messages"), [(1, 500), pytest.param(1, 20_000, marks=pytest.mark.slow), (20_000, 50)]
)
def test_tags_are_matched_in_any_order(count, messages, transport):
    def body(rank, size):
        works = [pyc10d.isend(np.full(count, tag), 1 - rank, tag=tag) for tag in range(messages)]
        x = np.zeros(count, int)
        for tag in reversed(range(messages)):
            pyc10d.recv(x, 1 - rank, tag=tag)
            assert x[0] == x[-1] == tag
        assert all(work.wait() for work in works)

    run(body, 2, transport)


@pytest.mark.parametrize("count", [1, 100_000])
def test_any_source(count, transport):
    def body(rank, size):
        x, heard = np.zeros(count, int), []
        for turn in range(10 if rank != 2 else 0):
            pyc10d.send(x + 100 * rank + turn, 2)
        for turn in range(10 * (size - 1) if rank == 2 else 0):
            sender = pyc10d.recv(x) if turn % 2 else pyc10d.irecv(x).source_rank()
            assert x[-1] == 100 * sender + heard.count(sender)
            heard.append(sender)
        return sorted(heard)

    assert run(body, 4, transport)[2] == [0] * 10 + [1] * 10 + [3] * 10


@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_batch_round_the_ring(size, transport):
    def body(rank, size):
        for count in COUNTS:
            x, before = np.zeros(count, "u1"), (rank - 1) % size
            ops = [
                P2POp(pyc10d.isend, sample(rank, count, "u1"), (rank + 1) % size),
                P2POp(pyc10d.irecv, x, before),
            ]
            assert all(work.wait() for work in pyc10d.batch_isend_irecv(ops))
            assert_same(x, sample(before, count, "u1"))

    run(body, size, transport)


def test_transfers_take_no_turn_among_collectives(transport):
    def body(rank, size):
        x, y = np.ones(10**5), np.full(10**5, rank)
        if rank == 0:
            work = pyc10d.all_reduce(x, async_op=True)
            pyc10d.recv(y, 1)
            work.wait()
        else:
            pyc10d.send(y, 0)
            pyc10d.all_reduce(x)
        return x[0], y[0]

    assert run(body, 2, transport) == [(2, 1)] * 2


@pytest.mark.parametrize(
    ("sent", "wanted", "words"),
    [
        ((13, "f4"), (3000001, "f4"), ["13", "3000001"]),
        ((3000001, "f4"), (13, "f4"), ["13", "3000001"]),
        ((13, "f4"), (13, "i4"), ["float32", "int32"]),
    ],
)
def test_a_receive_that_does_not_fit(sent, wanted, words, transport):
    def body(rank, size):
        pyc10d.recv(np.ones(*wanted), 0) if rank else pyc10d.send(np.ones(*sent), 1)
        pyc10d.barrier()

    for outcome in attempt(body, 2, transport):
        assert isinstance(outcome.error, MismatchError), outcome.trace
        assert all(word in str(outcome.error) for word in ["send", "recv", *words])


@pytest.mark.parametrize("src", [0, None])
def test_a_receive_from_a_rank_that_has_left(src, transport):
    error = attempt(lambda rank, _: rank and pyc10d.recv(np.ones(1), src), 2, transport)[1].error
    assert isinstance(error, PeerLostError) and error.ranks == [0] and "exited" in str(error)


@pytest.mark.parametrize("count", [1, 8000, 10**6])
def test_exit_straight_after_a_send(count, transport, tmp_path):
    program = f"""
        import time, numpy as np, pyc10d
        pyc10d.init_process_group(transport="{transport}")
        x = np.arange({count}) + pyc10d.get_rank()
        if pyc10d.get_rank() == 0:
            pyc10d.send(x, 1)
        else:
            time.sleep(0.7)
            assert pyc10d.recv(x) == 0 and (x == np.arange({count})).all()
    """
    done = run_script(tmp_path, program, pyc10d_run(2))
    assert (done.returncode, done.stderr) == (0, "")


def test_a_backlog_slows_its_sender_and_is_refused_only_when_it_blocks_a_receive(transport):
    def body(rank, size):
        x = np.zeros(8192, int)
        if rank == 0:
            for turn in range(1500):
                pyc10d.send(x + turn, 1)
            pyc10d.send(x, 1, tag=1)
            with pytest.raises(pyc10d.DistBackendError):
                while True:
                    pyc10d.send(x, 1)
        else:
            last = pyc10d.irecv(x.copy(), 0, tag=1)
            time.sleep(0.5)
            assert not last.is_completed()
            for turn in range(1500):
                pyc10d.recv(x, 0)
                assert x[0] == turn
            last.wait()
            with pytest.raises(pyc10d.DistBackendError, match="64 MiB"):
                pyc10d.recv(x, 0, tag=2)

    run(body, 2, transport)


def test_bad_transfers_are_refused():
    def body(rank, size):
        x = np.ones(1)
        for call, kind, words in [
            (lambda: pyc10d.send(x), TypeError, "dst"),
            (lambda: pyc10d.send(x, 2), ValueError, "0 to 1"),
            (lambda: pyc10d.send(x, rank), ValueError, "isend"),
            (lambda: pyc10d.isend(x, 0, tag=-1), ValueError, "tag"),
            (lambda: pyc10d.irecv(b"abc"), ValueError, "read-only"),
            (lambda: P2POp(pyc10d.send, x, 0), ValueError, "isend"),
            (lambda: pyc10d.batch_isend_irecv([x]), TypeError, "P2POp"),
        ]:
            with pytest.raises(kind, match=words):
                call()
        pyc10d.barrier()

    run(body, 2)
