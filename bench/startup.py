"""From launch to the first all_reduce on two ranks, and a rank's resident memory by then.

    python bench/startup.py

The programs take turns under `pyc10d run`. A figure is the median of the worst rank's.
"""

import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TURNS = 7
PROGRAMS = {
    "NumPy alone": "import numpy",
    "pyc10d": (
        "import numpy, pyc10d; pyc10d.init_process_group(); pyc10d.all_reduce(numpy.ones(1))"
    ),
    "Gloo": (
        "import torch, torch.distributed as dist; dist.init_process_group('gloo'); "
        "dist.all_reduce(torch.ones(1)); "
        "import atexit; atexit.register(dist.destroy_process_group)"
    ),
}
REPORT = """
import time
print(time.time(), open("/proc/self/status").read().split("VmRSS:")[1].split()[0])
"""


def launch(program: Path) -> tuple[float, float]:
    """Seconds and MiB."""
    command = [sys.executable, "-m", "pyc10d", "run", "-n", "2", str(program)]
    start = time.time()
    output = subprocess.check_output(
        command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, text=True
    )
    ends, sizes = zip(*(map(float, line.split()[-2:]) for line in output.splitlines()), strict=True)
    return max(ends) - start, max(sizes) / 1024


def main() -> None:
    names = [name for name in PROGRAMS if name != "Gloo" or importlib.util.find_spec("torch")]
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "program.py"
        for name in names * TURNS:
            program.write_text(PROGRAMS[name] + REPORT)
            samples[name].append(launch(program))
    for name, turns in samples.items():
        seconds, mebibytes = map(statistics.median, zip(*turns, strict=True))
        print(f"{name:12} {seconds:6.2f} s {mebibytes:7.1f} MiB")


if __name__ == "__main__":
    main()
