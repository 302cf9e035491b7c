"""Where a run took place, for those who read its results later."""

import contextlib
import os
import platform
import re
import time
from pathlib import Path
from typing import Any

import numpy as np

import pyc10d
from pyc10d._native import isa_name
from pyc10d.cli import wording
from pyc10d.group import world

_PROBE_S = 0.1
# With less of a CPU than this, a rank is stopped often enough to change even a median.
_LEAST_SHARE = 0.8


def _processor() -> str:
    with contextlib.suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return match[1]
    return platform.machine()


def describe(launcher: str) -> dict[str, Any]:
    """Collective. The hardware is this rank's; host names are left out, as results get shared."""
    cpus: list[Any] = [None] * pyc10d.get_world_size()
    pyc10d.all_gather_object(cpus, wording.spans(os.sched_getaffinity(0)))
    everyone = world.world_of(world.resolve(None))
    return {
        "processor": _processor(),
        "isa": isa_name(),
        "cpus": os.cpu_count(),
        "system": platform.platform(),
        "launcher": launcher,
        "ranks": len(cpus),
        "hosts": len({everyone.host_of(rank) for rank in range(len(cpus))}),
        "cpus_by_rank": cpus,
    }


def _share_of_a_cpu() -> float:
    start, used = time.perf_counter(), time.thread_time()
    while (elapsed := time.perf_counter() - start) < _PROBE_S:
        pass
    return (time.thread_time() - used) / elapsed


def why_too_busy() -> str | None:
    """Collective. All ranks compute at once, and each sees how much of that time it ran.

    Unlike the load average, that is of this moment and of the CPUs that the ranks may use.
    """
    shares = np.zeros(pyc10d.get_world_size())
    # Ranks that have woken each other may share a CPU at first, until the kernel moves one.
    for _ in range(2):
        pyc10d.barrier()
        pyc10d.all_gather_into_tensor(shares, np.array([_share_of_a_cpu()]))
        if shares.min() >= _LEAST_SHARE:
            return None
    return f"rank {shares.argmin()} got only {shares.min():.0%} of a CPU"


def versions() -> dict[str, str]:
    python = platform.python_version()
    return {"pyc10d": pyc10d.__version__, "python": python, "numpy": np.__version__}
