"""What one rank can find out about where it runs."""

import contextlib
import os
import resource
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pyc10d._native import isa_name
from pyc10d._net import settings
from pyc10d.rendezvous.join import Job, choose_transport

_CGROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Quota:
    cgroup: str
    cpus: float


@dataclass(frozen=True)
class Facts:
    rank: int
    host: int  # equal for ranks that can share memory
    host_name: str
    address: str
    transport: str
    cpus: frozenset[int]
    cores: frozenset[str]  # the hardware threads of a core count once
    quota: Quota | None
    isa: str
    blas_threads: int
    file_limit: int
    has_single_copy: bool


def _core_of(cpu: int) -> str:
    try:
        return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)


def _own_cgroups() -> Iterator[Path]:
    """With their ancestors, whose limits bind too."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(name.lstrip("/"))
                yield from (_CGROUPS / controllers / each for each in (own, *own.parents))


def _quotas() -> Iterator[Quota]:
    for folder in _own_cgroups():
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # no limit reads as "max" or -1
                words = " ".join((folder / name).read_text() for name in names).split()
                allowed, period = map(int, words)
                if allowed > 0:
                    yield Quota(str(folder), allowed / period)


def _blas_threads(cpu_count: int) -> int:
    """The more that OpenBLAS or MKL would start, of those that have been given a number."""

    def read(variable: str) -> int:
        first = (settings.text(variable) or "").partition(",")[0]
        return int(first) if first.isdecimal() else 0

    asked = max(read("OPENBLAS_NUM_THREADS"), read("MKL_NUM_THREADS")) or read("OMP_NUM_THREADS")
    return min(asked or cpu_count, cpu_count)


def collect(job: Job, has_single_copy: bool) -> Facts:
    own, cpus = job.peers[job.rank], frozenset(os.sched_getaffinity(0))
    ip = f"[{own.ip}]" if ":" in own.ip else own.ip
    return Facts(
        rank=job.rank,
        host=own.host,
        host_name=socket.gethostname(),
        address=f"{ip}:{own.port}" if own.port else "none",
        transport=choose_transport(None),
        cpus=cpus,
        cores=frozenset(map(_core_of, cpus)),
        quota=min(_quotas(), key=lambda quota: quota.cpus, default=None),
        isa=isa_name(),
        blas_threads=_blas_threads(len(cpus)),
        file_limit=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        has_single_copy=has_single_copy,
    )


def by_host(everyone: list[Facts]) -> list[list[Facts]]:
    hosts: dict[int, list[Facts]] = {}
    for facts in everyone:
        hosts.setdefault(facts.host, []).append(facts)
    return list(hosts.values())
