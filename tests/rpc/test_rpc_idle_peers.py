import contextlib
import select
import time
from pathlib import Path

import numpy as np
import pytest

from pyc10d import PeerLostError, rpc
from support import workers
from support.jobs import die


def call_driver(value):
    """Comes when the driver has paused this link."""
    time.sleep(0.1)
    return rpc.rpc_sync("w0", workers.echo, (value,))


def paused_links():
    return sum(
        line.startswith("tfd:") and int(line.split()[3], 16) & select.EPOLLONESHOT > 0
        for info in Path("/proc/self/fdinfo").iterdir()
        for line in read_if_open(info).splitlines()
    )


def read_if_open(path):
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


def test_idle_peers_are_left_to_epoll_and_still_heard(transport):
    size = 7

    def keep_busy(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            assert rpc.rpc_sync("w1", workers.echo, (1,)) == 1

    def drive():
        others, large = range(2, size), np.arange(300_000)
        for value in (5, large):
            futures = [rpc.rpc_async(f"w{rank}", call_driver, (value,)) for rank in others]
            keep_busy(0.05)
            assert all(np.array_equal(future.wait(), value) for future in futures)
        keep_busy(0.05)
        assert paused_links() >= len(others)
        doomed = rpc.rpc_async("w6", sleep_and_die)
        keep_busy(0.05)
        with pytest.raises(PeerLostError):
            doomed.wait()
        return True

    assert workers.drive(drive, size, transport, lost=[6])


def sleep_and_die():
    time.sleep(0.1)
    die()
