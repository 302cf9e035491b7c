"""Checks that ten million small calls leave memory, descriptors and threads flat.

python bench/longevity.py
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import pyc10d

# The allocators may take another arena or two, however long the run.
ALLOWED_GROWTH_KIB = 1024
CALLS_A_ROUND = 100


def held() -> tuple[int, int, int]:
    """Resident KiB, descriptors and threads."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    resident_kib = pages * os.sysconf("SC_PAGE_SIZE") // 1024
    return resident_kib, len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


def make_calls(count: int) -> None:
    """Mostly the quickest calls, and in each round one of every kind that allocates."""
    rank, x, y = pyc10d.get_rank(), np.zeros(2), np.zeros(4)
    for _ in range(count // CALLS_A_ROUND):
        for _ in range(47):
            pyc10d.all_reduce(x)
            pyc10d.broadcast(x, 1)
        pyc10d.all_reduce(x, async_op=True)
        pyc10d.barrier()
        pyc10d.all_gather_into_tensor(y, x)
        pyc10d.all_gather_object([None, None], rank)
        pyc10d.isend(x, 1 - rank)
        pyc10d.recv(y[:2], 1 - rank)


def measure_as_rank(calls: int) -> None:
    pyc10d.init_process_group()
    # A ring's pages count from their first use, and small messages take long to reach them all.
    rank, message = pyc10d.get_rank(), np.ones(16 << 20, np.uint8)
    for sender in range(2):
        (pyc10d.send if rank == sender else pyc10d.recv)(message, 1 - rank)
    make_calls(max(calls // 20, 100_000))  # until every other buffer has been touched
    before = held()
    make_calls(calls)
    after = held()
    print(f"{calls} calls: KiB, descriptors and threads went from {before} to {after}")
    pyc10d.barrier()
    if after[0] > before[0] + ALLOWED_GROWTH_KIB or after[1:] != before[1:]:
        sys.exit("that is a leak")


def main() -> None:
    parser = argparse.ArgumentParser(description="Check that many small calls leak nothing.")
    parser.add_argument("--calls", type=int, default=10_000_000)
    parser.add_argument("--transport", nargs="+", choices=["shm", "tcp"], default=["shm", "tcp"])
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        measure_as_rank(arguments.calls)
        return
    for transport in arguments.transport:
        print(transport, flush=True)
        command = [sys.executable, "-m", "pyc10d", "run", "-n", "2", __file__, "--as-rank"]
        environment = os.environ | {"PYC10D_TRANSPORT": transport}
        if status := subprocess.call([*command, f"--calls={arguments.calls}"], env=environment):
            sys.exit(status)


if __name__ == "__main__":
    main()
