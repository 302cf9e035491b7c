"""What the system allows this process: CPU time and descriptors."""

import contextlib
import resource
from collections.abc import Iterator
from pathlib import Path

# For each other rank: a control link, and links for collectives and transfers with their memory.
_DESCRIPTORS_PER_RANK, _OTHER_DESCRIPTORS = 4, 64


def raise_descriptor_limit(size: int) -> None:
    """Only if so many ranks may need it, since select() fails for descriptors past 1,023."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _DESCRIPTORS_PER_RANK * size + _OTHER_DESCRIPTORS
    if soft < min(needed, hard):
        with contextlib.suppress(OSError, ValueError):  # a sandbox may forbid it
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + needed, hard), hard))


def _cpu_cgroups(process: Path) -> Iterator[Path]:
    """The folders of this process's cgroup, of either version, and of its ancestors in sight."""
    paths = {}
    for line in (process / "cgroup").read_text(errors="surrogateescape").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in (process / "mountinfo").read_text(errors="surrogateescape").splitlines():
        fields = line.split(" ")
        root, mount, kind, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
        has_cpu = kind == "cgroup2" or "cpu" in options
        if kind in paths and has_cpu and paths[kind].is_relative_to(root):
            inside = paths[kind].relative_to(root)
            yield from (mount / folder for folder in (inside, *inside.parents))


def _quota(folder: Path) -> float:
    """In CPUs. Negative, or an error, if the cgroup has none."""
    names = (
        ["cpu.max"] if (folder / "cpu.max").exists() else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    )
    quota, period = " ".join((folder / name).read_text() for name in names).split()
    return int(quota) / int(period)


def cpu_quotas(process: Path = Path("/proc/self")) -> dict[str, float]:
    """The CPUs that each limited cgroup of this process may use, by a name that only it has."""
    quotas = {}
    with contextlib.suppress(OSError, ValueError, IndexError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        for folder in _cpu_cgroups(process):
            with contextlib.suppress(OSError, ValueError):
                if (cpus := _quota(folder)) > 0:
                    quotas[f"{boot}/{folder.stat().st_ino}"] = cpus
    return quotas
