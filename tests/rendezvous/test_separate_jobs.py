"""Jobs that look alike stay apart, and hosts that look alike do not pass for one."""

import os
import sys
import textwrap
import time

import pytest

import pyc10d
from pyc10d import AuthenticationError
from support.hosts import Network
from support.jobs import (
    free_port,
    launcher_variables,
    mpirun,
    pyc10d_run,
    spawn,
    sums_of_ranks,
    values_of,
)
from support.reports import reports
from test_rendezvous import join_and_sum


def srun_task(task):
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_PROCID": task}
    return step | {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_TASKS_PER_NODE": 2}


def mpirun_task(task):
    return {f"OMPI_COMM_WORLD_{name}": 2 for name in ("SIZE", "LOCAL_SIZE")} | {
        f"OMPI_COMM_WORLD_{name}": task for name in ("RANK", "LOCAL_RANK")
    }


@pytest.mark.parametrize(
    "task", [srun_task, mpirun_task, lambda task: launcher_variables(task, 2, "sweep")]
)
def test_tasks_that_start_jobs_on_different_ports(task):
    first = free_port()
    ports = [first, next(port for port in iter(free_port, None) if port != first)]

    def body(index):
        job, rank = divmod(index, 2)
        time.sleep(0.3 * (job != rank))
        pyc10d.init_process_group(rank=rank, world_size=2, timeout=60)
        pyc10d.all_gather_object(jobs := [None, None], job)
        return jobs

    outcomes = spawn(body, 4, lambda index: task(index // 2) | {"MASTER_PORT": ports[index // 2]})
    assert values_of(outcomes) == [[0, 0], [0, 0], [1, 1], [1, 1]]


CROSSED = """
    import os, pathlib, sys, time, pyc10d
    job = int(sys.argv[1])
    names = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
    rank = int(next(filter(None, map(os.getenv, names))))
    init = pyc10d.init_process_group
    pathlib.Path(f"ready-{job}-{rank}").touch()
    while len(list(pathlib.Path().glob("ready-*"))) < 4:
        time.sleep(0.01)
    time.sleep(0.5 * (job != rank))
    init(timeout=60)
    pyc10d.all_gather_object(jobs := [None, None], job)
    os.write(1, f"<{rank} of {jobs}>".encode())
"""


@pytest.mark.parametrize("program", ["mpirun", "mpirun.mpich", "pyc10d"])
def test_containers_that_share_a_network_but_not_their_pids(program, tmp_path):
    (tmp_path / "program.py").write_text(textwrap.dedent(CROSSED))
    container = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c"]
    container += ['mount -t tmpfs tmpfs "$TMPDIR" && "$@"', "sh"]
    start = pyc10d_run(2) if program == "pyc10d" else mpirun(2, program)
    commands = [[*container, *start, sys.executable, "program.py", job] for job in range(2)]
    with Network(tmp_path, 1) as network:
        done = network.run_commands(commands, [0, 0], {"TMPDIR": "/dev/shm"})
    assert list(map(reports, done)) == [[f"{r} of {[job] * 2}" for r in (0, 1)] for job in (0, 1)]


def test_slurm_jobs_that_derive_the_same_port(network, tmp_path):
    step = {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NODELIST": "n[01-02]"}
    step |= {"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "PYC10D_PORT_RANGE": "50000"}
    outcomes = network.spawn(
        join_and_sum,
        [0, 1],
        lambda rank: step | {"SLURM_JOB_ID": 7 + rank, "SLURM_PROCID": rank, "SLURM_NODEID": rank},
        stuck=[0],
    )
    assert isinstance(outcomes[1].error, AuthenticationError)


@pytest.mark.parametrize("scheme", ["env", "file"])
def test_clones_of_one_virtual_machine(network, tmp_path, scheme):
    url = "env://" if scheme == "env" else f"file://{tmp_path}/job"

    def body(rank):
        # Clones have one boot id, and the kernel numbers every first namespace alike.
        readlink = os.readlink
        os.readlink = lambda path: "net:[1]" if str(path).endswith("ns/net") else readlink(path)
        return join_and_sum(rank, init_method=url)

    assert values_of(network.launch(body, [0, 1, 0, 1])) == sums_of_ranks(4)
