"""Start-up time, sockets and memory a rank, for jobs of several sizes on this host.

python bench/scale.py 4 32
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import pyc10d


def kibibytes(field: str) -> int:
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def sockets() -> int:
    descriptors = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    return sum(os.readlink(path).startswith("socket:") for path in descriptors)


def measure_as_rank(launched: float) -> None:
    array = np.ones(2**18, np.float32)
    init_process_group = pyc10d.init_process_group  # loads the modules
    imported, resident, own_share = (
        time.time(),
        kibibytes("Rss"),
        kibibytes("Pss_Anon") + kibibytes("Pss_Shmem"),
    )
    init_process_group()
    pyc10d.all_reduce(array[:1])
    ready = time.time()
    pyc10d.all_reduce(array)
    pyc10d.broadcast(array, 0)
    pyc10d.all_gather_into_tensor(np.zeros(pyc10d.get_world_size()), np.ones(1))
    pyc10d.barrier()
    added = kibibytes("Pss_Anon") + kibibytes("Pss_Shmem") - own_share
    most = np.array([imported, ready, sockets(), kibibytes("Rss") - resident, added])
    pyc10d.all_reduce(most, pyc10d.ReduceOp.MAX)
    if pyc10d.get_rank() == 0:
        print(
            f"{most[1] - launched:9.2f} s {most[1] - most[0]:9.3f} s {most[2]:8.0f} "
            f"{most[3] / 1024:8.1f} MiB {most[4] / 1024:8.1f} MiB"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure how a job's costs grow with its ranks.")
    parser.add_argument("sizes", nargs="*", type=int, default=[4, 32], help="numbers of ranks")
    parser.add_argument("--launched", type=float, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.launched:
        measure_as_rank(arguments.launched)
        return
    print("The worst rank's figures. 'init' counts from when the last rank has done its imports.")
    print("transport ranks      launch        init  sockets     resident    own share")
    for transport in ("shm", "tcp"):
        for size in arguments.sizes:
            command = [sys.executable, "-m", "pyc10d", "run", "-n", str(size), __file__]
            output = subprocess.check_output(
                [*command, "--launched", str(time.time())],
                env=os.environ | {"PYC10D_TRANSPORT": transport},
                text=True,
            )
            print(f"{transport:9} {size:5}{output.partition(']')[2]}", end="")


if __name__ == "__main__":
    main()
