"""What shows only with more ranks than a rank has control links."""

import contextlib
import ctypes
import os
import resource
import signal
import struct
import time

import numpy as np
import pytest

import pyc10d
from pyc10d import DistTimeoutError, PeerLostError
from support.jobs import (
    attempt,
    await_file,
    die,
    held,
    launch,
    sum_of_ranks,
    sums_of_ranks,
    values_of,
)

EAGER_BYTES = 64 << 10


def become_an_ordinary_user():
    """Root is exempt from the limit on descriptors in flight. Its files stay readable."""
    if os.geteuid():
        return
    libc, nobody = ctypes.CDLL(None), 65534
    keep_capabilities, version_3, read_any_file = 8, 0x20080522, 4
    assert libc.prctl(keep_capabilities, 1, 0, 0, 0) == 0
    os.setuid(nobody)
    capabilities = struct.pack("6I", read_any_file, read_any_file, 0, 0, 0, 0)
    assert libc.capset(struct.pack("Ii", version_3, 0), capabilities) == 0


@pytest.mark.slow
def test_72_ranks_of_an_ordinary_user():
    size, lost = 72, 36

    def body(rank):
        become_an_ordinary_user()
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 1024))  # too few for rank 0's clients
        pyc10d.init_process_group(timeout=60)

        pyc10d.send(np.full(EAGER_BYTES, rank, np.uint8), (rank + 1) % size)
        pyc10d.recv(block := np.empty(EAGER_BYTES, np.uint8), left := (rank - 1) % size)
        assert (block == left).all()

        others = [(rank + step) % size for step in range(1, size)]
        for peer in others:
            pyc10d.send(np.array([rank, peer]), peer)
        pyc10d.barrier()
        for peer in others:
            pyc10d.recv(message := np.zeros(2, int), peer)
            assert message.tolist() == [peer, rank]

        with pytest.raises(PeerLostError):
            pyc10d.barrier()
            if rank == lost:
                die()
            pyc10d.barrier()
        return pyc10d.shrink_group().shrunk_from, sum_of_ranks()

    outcomes = launch(body, size)
    del outcomes[lost]
    kept = [rank for rank in range(size) if rank != lost]
    assert values_of(outcomes) == [(kept, each) for each in sums_of_ranks(size - 1)]


@pytest.mark.slow
def test_distant_ranks_are_named_and_left_out_over_the_control_links(tmp_path):
    """Rank 0 has no control link to ranks 5 or 11, nor has rank 10 to rank 13 beyond the frozen."""
    size, late, frozen = 20, 5, [11, 12]

    def body(rank, size):
        first, second = pyc10d.new_group(), pyc10d.new_group()
        pyc10d.barrier()
        before = held()[0]
        if rank != late:
            with pytest.raises(DistTimeoutError, match="had not reached") as error:
                pyc10d.monitored_barrier(first, timeout=2)
            assert error.value.ranks == [late]
        pyc10d.barrier()
        assert held()[0] <= before + 4  # a link to every rank would be 11 more
        pyc10d.barrier()
        if rank == late:
            time.sleep(0.5)
        else:
            assert pyc10d.recv(np.zeros(1)) == (rank - 1) % size
        if (rank + 1) % size != late:
            pyc10d.send(np.zeros(1), (rank + 1) % size)
        pyc10d.barrier()
        assert held()[0] <= before + 8  # and two links, with their event
        pyc10d.barrier()

        if rank in frozen:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(DistTimeoutError, match="did not answer") as error:
            pyc10d.monitored_barrier(second, timeout=2)
        assert error.value.ranks == frozen
        return pyc10d.shrink_group().shrunk_from

    outcomes = attempt(body, size, stuck=frozen)
    kept = [rank for rank in range(size) if rank not in frozen]
    assert values_of([outcomes[rank] for rank in kept]) == [kept] * len(kept)


@pytest.mark.slow
def test_a_few_survivors_that_are_no_neighbours_find_each_other():
    size, kept = 14, [0, 3, 9]

    def body(rank, size):
        with contextlib.suppress(PeerLostError):
            pyc10d.barrier()
        if rank not in kept:
            die()
        return pyc10d.shrink_group().shrunk_from

    outcomes = attempt(body, size)
    assert values_of([outcomes[rank] for rank in kept]) == [kept] * len(kept)


@pytest.mark.slow
def test_only_the_larger_side_of_a_partition_goes_on(network, tmp_path):
    layout = [0] * 9 + [1] * 7
    cable = network[1]

    def body(rank, size):
        pyc10d.barrier()
        (tmp_path / str(rank)).touch()
        if rank == 0:
            for other in range(size):
                await_file(tmp_path / str(other))
            cable.shell("ip link set eth0 down")
            (tmp_path / "cut").touch()
        await_file(tmp_path / "cut")
        with pytest.raises(DistTimeoutError):
            pyc10d.barrier()
        return pyc10d.shrink_group().shrunk_from

    outcomes = network.attempt(body, layout, timeout=4)
    assert values_of(outcomes[:9]) == [list(range(9))] * 9
    assert all("cannot shrink" in str(outcome.error) for outcome in outcomes[9:])
