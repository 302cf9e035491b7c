"""The TCP connections between hosts."""

import os
import socket
import time

import numpy as np
import pytest

import pyc10d
from support.jobs import launch, values_of


def connections():
    """Of each of this process's TCP connections, the bytes received; they all have keepalive."""
    counts = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        try:
            each = socket.socket(fileno=fd)
        except OSError:
            continue
        if each.family != socket.AF_UNIX:
            assert each.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
            counts.append(int.from_bytes(info[128:], "little"))  # tcpi_bytes_received
        each.detach()
    return counts


@pytest.mark.parametrize(
    ("settings", "streams"), [(["", ""], 4), ([" 6 ", "6"], 6), (["4", "1"], 1)]
)
def test_large_transfers_spread_over_streams_that_both_ends_allow(settings, streams, network):
    def body(rank):
        os.environ["PYC10D_TCP_STREAMS"] = settings[rank]
        pyc10d.init_process_group()
        pyc10d.barrier()
        before = len(connections())
        for _ in range(300):  # over the end of a stripe
            pyc10d.all_reduce(small := np.full(999, rank + 1.0))
            assert (small == 3).all()
        assert len(connections()) <= before
        pyc10d.barrier()

        counting = np.arange(1_000_003)
        for turn in range(8):
            pyc10d.all_reduce(total := counting * (rank + turn))
            assert np.array_equal(total, counting * (2 * turn + 1))
        busy = sum(count > 1 << 20 for count in connections())
        for turn in range(4):
            send = pyc10d.isend(counting + turn + rank, 1 - rank)
            pyc10d.recv(total, 1 - rank)
            send.wait()
            assert np.array_equal(total, counting + turn + 1 - rank)
        return busy

    assert values_of(network.launch(body, [0, 1])) == [streams] * 2


def test_streams_that_come_after_their_group_has_ended_are_not_kept(network):
    """A link asks for them after 1 MiB, so here the request races with the group's end."""

    def body(*_):
        before = len(connections())
        for _ in range(40):
            group = pyc10d.new_group()
            pyc10d.broadcast(np.ones(1100 << 10, np.uint8), 0, group)
            pyc10d.destroy_process_group(group)
        pyc10d.barrier()
        time.sleep(0.3)  # for the last handshakes
        kept = len(connections()) - before
        pyc10d.barrier()
        return kept

    assert max(network.run(body, [0, 1])) <= 2  # the default group's link, and a late lifeline


@pytest.mark.parametrize(
    ("variable", "value"),
    [("PYC10D_TCP_STREAMS", text) for text in ("0", "17", "4x")] + [("PYC10D_SET_AFFINITY", "2")],
)
def test_a_bad_setting_is_refused_by_name(variable, value):
    (outcome,) = launch(lambda rank: pyc10d.init_process_group(), 1, {variable: value})
    assert isinstance(outcome.error, ValueError) and f"{variable} is '{value}'" in str(
        outcome.error
    )
