"""Ranks in network namespaces, each host on a link of 1 Gbit/s. Needs root and iproute2.

    python bench/slow_link.py
    python bench/slow_link.py --layout 0,1,2,3 -- --sizes 1K:1M --algorithm ring,recursive_doubling

Without further arguments it holds a large all_reduce against the time that its bytes need on the
link, and counts them. Arguments after -- go to `pyc10d bench` instead.
"""

import argparse
import importlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import pyc10d

BYTES_A_SECOND = 1e9 / 8
ARRAY_BYTES, CALLS = 32 << 20, 5
LAYOUTS = [[0, 1], [0, 0, 1, 1], [0, 1, 2], [0, 0, 1, 1, 2, 2]]


def time_as_rank() -> None:
    pyc10d.init_process_group()
    array, seconds = np.empty(ARRAY_BYTES // 4, np.float32), []
    for _ in range(CALLS):
        array.fill(1)
        pyc10d.barrier()
        start = time.perf_counter()
        pyc10d.all_reduce(array)
        seconds.append(time.perf_counter() - start)
        pyc10d.barrier()  # or a rank's check would take the CPU from one that is still being timed
        if not (array == pyc10d.get_world_size()).all():
            sys.exit("the sum is wrong")
    slowest = np.array(seconds)
    pyc10d.all_reduce(slowest, pyc10d.ReduceOp.MAX)
    print(statistics.median(slowest))


def run_on_hosts(layout: list[int], command: list[str]) -> tuple[str, int]:
    """The first rank's output, and the bytes that the busiest host sent."""
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    hosts: Any = importlib.import_module("support.hosts")
    with (
        tempfile.TemporaryDirectory() as folder,
        hosts.Network(Path(folder), max(layout) + 1) as network,
    ):
        # The burst is 2 ms long, or a late timer would waste part of the rate.
        shaping = "root tbf rate 1gbit burst 256kb latency 50ms"
        for host in network.hosts:
            host.shell(f"tc qdisc add dev eth0 {shaping}")
            network.switch.shell(f"tc qdisc add dev {host.name} {shaping}")
        job = {
            "MASTER_ADDR": network[layout[0]].name,
            "MASTER_PORT": 29500,
            "WORLD_SIZE": len(layout),
            "PYC10D_JOB_KEY": os.urandom(16).hex(),
        }
        commands = [["env", f"RANK={rank}", *command] for rank in range(len(layout))]
        finished = network.run_commands(commands, layout, job)
        if failures := [each.stdout for each in finished if each.returncode]:
            sys.exit(failures[0])
        return finished[0].stdout, max(host.sent_bytes() for host in network.hosts)


def compare_with_the_bound(layouts: list[list[int]]) -> None:
    print("hosts  ranks   seconds  of the bound  MiB a host and call")
    for layout in layouts:
        output, sent = run_on_hosts(layout, [sys.executable, __file__, "--as-rank"])
        hosts, seconds = max(layout) + 1, float(output)
        least_seconds = 2 * (hosts - 1) / hosts * ARRAY_BYTES / BYTES_A_SECOND
        print(
            f"{hosts:5} {len(layout):6} {seconds:9.3f} {least_seconds / seconds:13.1%} "
            f"{sent / CALLS / 2**20:20.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--layout", type=lambda text: list(map(int, text.split(","))), help="each rank's host"
    )
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("bench", nargs="*", help="arguments for pyc10d bench")
    arguments = parser.parse_args()
    if arguments.as_rank:
        time_as_rank()
    elif arguments.bench:
        command = [sys.executable, "-m", "pyc10d", "bench", *arguments.bench]
        print(run_on_hosts(arguments.layout or LAYOUTS[0], command)[0], end="")
    else:
        compare_with_the_bound([arguments.layout] if arguments.layout else LAYOUTS)


if __name__ == "__main__":
    main()
