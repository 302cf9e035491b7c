"""Where a run took place, for those who read its results later."""

import contextlib
import os
import platform
import re
from pathlib import Path
from typing import Any

import numpy as np

import pyc10d
from pyc10d._native import isa_name
from pyc10d.cli import wording
from pyc10d.group import world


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


def versions() -> dict[str, str]:
    python = platform.python_version()
    return {"pyc10d": pyc10d.__version__, "python": python, "numpy": np.__version__}
