import os

import pytest

import pyc10d
from pyc10d.group import world
from pyc10d.rendezvous import limits
from support.jobs import launch, sum_of_ranks, values_of

CGROUPS = {
    "version 2": (
        "0::/pod/job",
        "/ {} rw shared:4 - cgroup2 cgroup2 rw",
        {"pod/cpu.max": "150000 100000", "pod/job/cpu.max": "max 100000"},
    ),
    "version 1, in a container": (
        "3:cpuset:/\n2:cpu,cpuacct:/docker/a1\n0::/",
        "/docker/a1 {} rw - cgroup cgroup rw,cpu,cpuacct",
        {"cpu.cfs_quota_us": "75000", "cpu.cfs_period_us": "50000"},
    ),
}


@pytest.mark.parametrize(("cgroup", "mount", "files"), CGROUPS.values(), ids=CGROUPS)
def test_quotas_are_found(cgroup, mount, files, tmp_path):
    files = files | {"cgroup": cgroup, "mountinfo": "30 23 0:26 " + mount.format(tmp_path)}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(limits.cpu_quotas(tmp_path).values()) == [1.5]
    assert limits.cpu_quotas(tmp_path / "absent") == {}


@pytest.mark.parametrize(
    ("quotas", "is_short"),
    [
        ([{"pod": 1.5}, {"pod": 1.5}], True),
        ([{"a": 1.0}, {"b": 0.5}], True),
        ([{"a": 1.0, "pod": 2.0}, {"b": 1.0, "pod": 2.0}], False),
    ],
)
def test_ranks_that_outnumber_their_quota_are_oversubscribed(quotas, is_short):
    def body(rank):
        limits.cpu_quotas = lambda: quotas[rank]
        pyc10d.init_process_group()
        return world.world_of(pyc10d.group.WORLD).job.is_oversubscribed, sum_of_ranks()[2]

    is_short |= len(os.sched_getaffinity(0)) < 2
    assert values_of(launch(body, 2)) == [(is_short, 3)] * 2
