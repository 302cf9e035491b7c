"""Times a job's recovery from a killed rank: a replacement, beside torchrun's restart on Gloo.

Both run this file as their ranks. A time runs from the kill until the last rank has finished the
first all_reduce of the restored group. Exits with 1 if pyc10d needs more than a second beyond the
start of the new interpreter, which lasts until that has imported its library.
"""

import argparse
import importlib.util
import os
import re
import signal
import statistics
import subprocess
import sys
import time

MOST_SECONDS = 1.0
KILLED_AT_STEP = 20


def mark(event: str) -> None:
    """All processes of a host share this clock."""
    os.write(1, f"<{event} {time.monotonic()}>\n".encode())


def die_if(is_due: bool) -> None:
    if is_due:
        mark("killed")
        os.kill(os.getpid(), signal.SIGKILL)


def rank_of_pyc10d() -> None:
    import numpy as np

    from pyc10d import PeerLostError, all_reduce, get_rank, group, grow_group, init_process_group

    mark("started")
    init_process_group(timeout=60)
    x = np.zeros(1024, np.float32)
    try:
        for step in range(0 if group.WORLD.joined else sys.maxsize):
            die_if(get_rank() == 0 and step == KILLED_AT_STEP)
            all_reduce(x)
    except PeerLostError:
        grow_group(replace=True)
    all_reduce(x)
    mark("restored")


def rank_of_gloo() -> None:
    import torch
    import torch.distributed as dist
    from torch._C._distributed_c10d import PrefixStore, TCPStore

    mark("started")
    restarts, port = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["MASTER_PORT"])
    # The agent's store keeps the first attempt's addresses, which Gloo would dial.
    store = PrefixStore(restarts, TCPStore("localhost", port))
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    x = torch.zeros(1024)
    for step in range(sys.maxsize if restarts == "0" else 0):
        die_if(rank == 0 and step == KILLED_AT_STEP)
        dist.all_reduce(x)
    dist.all_reduce(x)
    mark("restored")
    dist.destroy_process_group()


def measure(side: str, ranks: int) -> tuple[float, float]:
    """The seconds in all, and those after the last new interpreter had started."""
    launcher = ["pyc10d", "run", "-n", str(ranks), "--respawn", "1"]
    if side == "gloo":
        launcher = ["torch.distributed.run", f"--nproc-per-node={ranks}", "--max-restarts=1"]
        launcher += ["--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", *launcher, __file__, "--as-rank-of", side]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    times = {
        event: [float(each) for each in re.findall(f"<{event} (.*?)>", done.stdout)]
        for event in ("killed", "started", "restored")
    }
    if done.returncode or len(times["restored"]) != ranks:
        sys.exit(f"the job on {side} did not recover:\n{done.stderr}")
    restored = max(times["restored"])
    return restored - times["killed"][0], restored - max(times["started"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--ranks", type=int, default=4, help="at least 2")
    parser.add_argument("--rounds", type=int, default=5, help="how many jobs each side runs")
    parser.add_argument("--as-rank-of", choices=("pyc10d", "gloo"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank_of:
        rank_of_pyc10d() if options.as_rank_of == "pyc10d" else rank_of_gloo()
        return 0
    if options.ranks < 2 or options.rounds < 1:
        parser.error("it takes at least 2 ranks and 1 round")
    names = {"pyc10d": "pyc10d run --respawn", "gloo": "torchrun on Gloo"}
    if importlib.util.find_spec("torch") is None:
        print("torch is not installed, so torchrun is left out")
        del names["gloo"]
    print(f"{options.ranks} ranks; seconds, as the median of {options.rounds}")
    print(f"{'':22}{'from the kill':>15}{'beyond the start':>18}")
    medians = {}
    for side, name in names.items():
        rounds = [measure(side, options.ranks) for _ in range(options.rounds)]
        medians[side] = total, beyond = [*map(statistics.median, zip(*rounds, strict=True))]
        print(f"{name:22}{total:15.3f}{beyond:18.3f}", flush=True)
    if "gloo" in medians:
        print(f"pyc10d recovers {medians['gloo'][0] / medians['pyc10d'][0]:.1f} times as fast")
    return int(medians["pyc10d"][1] > MOST_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
