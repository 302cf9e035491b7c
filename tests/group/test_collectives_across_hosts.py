"""Shared memory within a host and TCP between hosts, in one group."""

import numpy as np
import pytest

import pyc10d
from pyc10d import MismatchError, PeerLostError
from support.hosts import Network
from support.jobs import die

pytestmark = pytest.mark.namespaces

LAYOUTS = {"blocks": [0, 0, 1, 1], "round-robin": [0, 1, 2, 0, 1], "unequal": [1, 0, 0, 0]}
COUNTS = (1, 13, 300_001)
MIB = 1 << 20


@pytest.fixture(params=LAYOUTS.values(), ids=LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture
def three_hosts(tmp_path):
    with Network(tmp_path, 3) as network:
        yield network


def block(source, target, count):
    return np.arange(count, dtype=np.int64) * (source + 1) + 1000 * target + source


def same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def check_reductions(rank, size, count):
    totals = [sum(block(source, target, count) for source in range(size)) for target in range(size)]
    for algorithm in ("auto", "hierarchical", "ring", "recursive_doubling", "ordered"):
        own = block(rank, 0, count)
        pyc10d.all_reduce(own, algorithm=algorithm)
        same(own, totals[0])
    own = block(rank, 0, count)
    pyc10d.reduce(own, size - 1)
    same(own, totals[0] if rank == size - 1 else block(rank, 0, count))
    pyc10d.reduce_scatter(own, [block(rank, target, count) for target in range(size)])
    same(own, totals[rank])


def check_movements(rank, size, count):
    def blanks():
        return [np.zeros(count, np.int64) for _ in range(size)]

    outgoing = [block(rank, target, count) for target in range(size)]
    incoming = [block(source, rank, count) for source in range(size)]
    firsts = [block(source, 0, count) for source in range(size)]

    own = block(rank, 0, count)
    pyc10d.broadcast(own, 1)
    same(own, firsts[1])
    pyc10d.scatter(own, outgoing if rank == 2 else None, 2)
    same(own, incoming[2])
    pyc10d.all_gather(received := blanks(), outgoing[0])
    same(received, firsts)
    pyc10d.gather(outgoing[0], received := blanks() if rank == 1 else None, 1)
    if rank == 1:
        same(received, firsts)
    pyc10d.all_to_all(received := blanks(), outgoing)
    same(received, incoming)

    sending = pyc10d.isend(outgoing[(rank + 1) % size], (rank + 1) % size)
    pyc10d.recv(own, (rank - 1) % size)
    sending.wait()
    same(own, incoming[rank - 1])


def test_every_collective(three_hosts, layout):
    def body(rank, size):
        for count in COUNTS:
            check_reductions(rank, size, count)
            check_movements(rank, size, count)
        pyc10d.all_gather_object(objects := [None] * size, {"rank": rank})
        assert objects == [{"rank": other} for other in range(size)]
        pyc10d.barrier()

    three_hosts.run(body, layout)


def test_subgroups_within_and_across_hosts(network):
    def body(rank, _):
        for members in ([0, 2], [0, 1], [1, 2, 3]):
            group = pyc10d.new_group(members)
            if rank in members:
                pyc10d.all_reduce(own := block(rank, 0, 100_000), group=group)
                same(own, sum(block(member, 0, 100_000) for member in members))

    network.run(body, [0, 1, 0, 1])


def test_all_ranks_get_the_same_bits(three_hosts, layout):
    def body(rank, _):
        arrays = [np.random.default_rng(rank).normal(size=n).astype(np.float32) for n in COUNTS]
        for array in arrays:
            pyc10d.all_reduce(array)
        return b"".join(array.tobytes() for array in arrays)

    assert len(set(three_hosts.run(body, layout))) == 1


@pytest.mark.parametrize("layout", [[0, 1], [0, 0, 1, 1], [0, 1, 0, 1], [0, 1, 1, 1]], ids=str)
def test_more_ranks_a_host_send_no_more_between_hosts(network, layout):
    """Each host must send the array once, and loopback must carry none of it."""

    def body(*_):
        pyc10d.all_reduce(np.ones(8 * MIB, np.uint8))
        pyc10d.barrier()

    network.run(body, layout)
    for host in network.hosts:
        assert 8 * MIB < host.sent_bytes() < 9 * MIB
        assert host.sent_bytes("lo") < MIB / 8


def test_uneven_blocks_cross_once_too(network):
    """As np.array_split cuts them. A ring would send half as much again."""
    layout, count = [0, 1, 0, 1], 2 * MIB + 2

    def body(rank, size):
        whole = (np.arange(count) % 1021).astype(np.float32)
        own = np.empty_like(np.array_split(whole, size)[rank])
        pyc10d.reduce_scatter(own, np.array_split(whole * (rank + 1), size))
        pyc10d.all_gather(np.array_split(result := np.empty_like(whole), size), own)
        same(result, whole * 10)

    network.run(body, layout)
    for host in network.hosts:
        assert 8 * MIB < host.sent_bytes() < 9 * MIB


def test_nine_ranks_in_lanes_and_slots(network):
    """Enough ranks for two lanes, and for the logarithmic gather, scatter and all_to_all."""

    def body(rank, size):
        for count in (3, 70_001):
            check_movements(rank, size, count)

        # These sums are exact in float32, but not in float16.
        rows = np.random.default_rng(0).integers(1, 1000, (size, 1021))
        for count in (size, size * 70_001):
            own, total = (
                np.resize(row.astype(np.float16), count) for row in (rows[rank], rows.sum(0))
            )
            pyc10d.reduce_scatter_tensor(part := np.empty(count // size, np.float16), own)
            same(part, np.split(total, size)[rank])
            pyc10d.reduce(at_root := own.copy(), 3)
            same(at_root, total if rank == 3 else own)
            pyc10d.all_reduce(own)
            same(own, total)

            cuts = [0, 1, 2, 2, count // 3, count // 2, count - 2, count - 1]
            part = np.empty_like(np.split(total, cuts)[rank])
            own = np.resize(rows[rank].astype(np.float16), count)
            pyc10d.reduce_scatter(part, np.split(own, cuts))
            pyc10d.all_gather(np.split(own, cuts), part, algorithm="hierarchical")
            same(own, total)

        # Blocks on both sides of a slot's length, in one call.
        sent = [block(rank, target, (rank + 2 * target) * 3) for target in range(size)]
        expected = [block(source, rank, (source + 2 * rank) * 3) for source in range(size)]
        pyc10d.all_to_all(received := [np.zeros_like(each) for each in expected], sent)
        same(np.concatenate(received), np.concatenate(expected))

        with pytest.raises(MismatchError, match="rank 5"):
            pieces = [np.zeros(2) for _ in range(size)] if rank == 0 else None
            pyc10d.gather(np.zeros(1000 if rank == 5 else 2), pieces, 0)
            pyc10d.barrier()

    network.run(body, [0, 1] * 4 + [1])


@pytest.mark.parametrize("odd_count", [1, MIB + 1])
def test_a_mismatch_is_found_whichever_schedules_the_ranks_choose(network, odd_count):
    """With one element the odd rank waits on a link, and its neighbour on the segment."""

    def body(rank, _):
        pyc10d.all_reduce(np.ones(odd_count if rank == 3 else MIB, np.float32))

    for outcome in network.attempt(body, [0, 0, 1, 1]):
        assert isinstance(outcome.error, MismatchError)


def test_a_death_is_named_on_every_host(network):
    def body(rank, _):
        pyc10d.barrier()
        if rank == 3:
            die()
        pyc10d.all_reduce(np.ones(MIB))

    for outcome in network.attempt(body, [0, 0, 1, 1])[:3]:
        assert isinstance(outcome.error, PeerLostError) and outcome.error.ranks == [3]
