"""What about a job's layout will make it slow, and the remedy."""

import collections
from collections.abc import Iterator

from pyc10d.cli import wording
from pyc10d.cli.doctor.facts import Facts, by_host

_SPARE_FILES, _FILES_A_PEER = 256, 4


def _ranks(some: list[Facts]) -> str:
    return wording.ranks([facts.rank for facts in some])


def _crowding(host: list[Facts]) -> Iterator[str]:
    name, cpus = host[0].host_name, len({cpu for facts in host for cpu in facts.cpus})
    if len(host) > cpus:
        yield (
            f"{name} has more ranks than CPUs for them ({len(host)} on {cpus}), so every call "
            "waits for the scheduler. Start fewer ranks, or allow more CPUs."
        )
    threads = sum(facts.blas_threads for facts in host)
    if threads > max(cpus, len(host)):
        yield (
            f"BLAS may start {threads} threads on {wording.count(cpus, 'CPU')} of {name}. Set "
            f"OMP_NUM_THREADS={max(1, cpus // len(host))}, and unset OPENBLAS_NUM_THREADS and "
            "MKL_NUM_THREADS."
        )
    for quota, count in collections.Counter(facts.quota for facts in host).items():
        if quota and quota.cpus < min(count, cpus):
            yield (
                f"the cgroup {quota.cgroup} on {name} has a quota of {quota.cpus:g} CPUs for "
                f"{wording.count(count, 'rank')}, and is paused whenever that is used up. Raise "
                "the quota, or start fewer ranks."
            )


def _binding(host: list[Facts]) -> Iterator[str]:
    on_core = collections.defaultdict(list)
    for facts in host:
        if len(facts.cores) == 1:
            on_core[facts.cores].append(facts)
    for sharers in on_core.values():
        if len(sharers) > 1:
            cpus = wording.spans({cpu for facts in sharers for cpu in facts.cpus})
            yield (
                f"{_ranks(sharers)} share one core (CPU {cpus}). Give each its own: check taskset "
                "and the launcher's binding."
            )


def _each_rank(everyone: list[Facts]) -> Iterator[str]:
    if len(everyone) > 1 and (bound := [facts for facts in everyone if len(facts.cores) == 1]):
        yield (
            f"{_ranks(bound)}: bound to one core, so background work (async_op=True) takes turns "
            "with the program. If you use it, allow more, as with mpirun --bind-to none."
        )
    if plain := [facts for facts in everyone if facts.isa == "baseline"]:
        yield (
            f"{_ranks(plain)}: only the baseline kernels can run, which reduce more slowly, above "
            "all in 16-bit floats. In a virtual machine, pass the host's CPU features through."
        )
    wanted = _SPARE_FILES + _FILES_A_PEER * len(everyone)
    if short := [facts for facts in everyone if 0 <= facts.file_limit < wanted]:
        yield (
            f"{_ranks(short)}: the limit of {min(facts.file_limit for facts in short)} open files "
            f"is low, since every group needs some for each peer. Raise ulimit -n to {wanted} or "
            "more."
        )


def warnings(everyone: list[Facts]) -> Iterator[str]:
    hosts = by_host(everyone)
    for host in hosts:
        yield from _crowding(host)
        yield from _binding(host)
    if everyone[0].transport == "tcp" and len(hosts) < len(everyone):
        yield "ranks use TCP within a host, where shared memory is faster. Unset PYC10D_TRANSPORT."
    for name, parts in collections.Counter(host[0].host_name for host in hosts).items():
        if parts > 1:
            yield (
                f"ranks use TCP within a host: those on {name} are in {parts} parts that cannot "
                "share memory. If they are containers, give them one network namespace."
            )
    yield from _each_rank(everyone)
