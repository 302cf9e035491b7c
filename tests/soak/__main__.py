"""Kills, freezes, resets, partitions and grows real jobs, and counts what the library gets wrong.

A seed fixes the job, its traffic and its faults, but not how the processes are scheduled. The
times are from a fault until the last running rank has its error; group timeouts are 1 to 2 s.
Needs root, iproute2 and nftables.
"""

import argparse
import itertools
import os
import sys
from pathlib import Path


def main():
    parser = argparse.ArgumentParser(prog="python tests/soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="start no job after this many")
    parser.add_argument("--seed", type=int, default=0, help="the first job's; the rest count up")
    parser.add_argument("--parallel", type=int, default=8, help="how many jobs run at once")
    parser.add_argument("--timeout", type=float, help="for all groups, as on a busy machine")
    options = parser.parse_args()

    # The fork server finds its modules through the environment only.
    tests = sys.path[0] = str(Path(__file__).resolve().parents[1])
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [tests, os.getenv("PYTHONPATH")]))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from soak import campaign
    from support import jobs

    jobs._context.set_forkserver_preload(
        ["pyc10d._api", "support.hosts", "soak.member", "soak.plan"]
    )
    results = campaign.run(
        itertools.count(options.seed), options.parallel, options.faults, options.timeout
    )
    print(campaign.table(results))
    print(f"load average {os.getloadavg()[0]:.1f} on {len(os.sched_getaffinity(0))} CPUs")
    return any(result.problems for result in results)


if __name__ == "__main__":
    sys.exit(main())
