"""A real Slurm of one node, on a host of its own, and steps across hosts by their variables."""

import re
import shutil
import sys
import textwrap
import time
from pathlib import Path

import pytest

from pyc10d.rendezvous import launcher
from support.hosts import Network
from support.jobs import PATIENCE_S, require, sums_of_ranks, values_of
from support.reports import REPORT, TORCH_REPORT, reports
from support.torch_ranks import require_torch
from test_rendezvous import join_and_sum

CONFIGURATION = """
    ClusterName=test
    SlurmctldHost=n01(127.0.0.1)
    SlurmUser=root
    StateSaveLocation=/run/state
    SlurmdSpoolDir=/run/spool
    SlurmctldLogFile={folder}/slurmctld.log
    SlurmdLogFile={folder}/slurmd.log
    ProctrackType=proctrack/linuxproc
    TaskPlugin=task/none
    MpiDefault=none
    SlurmdParameters=config_overrides
    SchedulerParameters=batch_sched_delay=0
    NodeName=n01 NodeAddr=127.0.0.1 CPUs=4
    PartitionName=all Nodes=n01 Default=YES State=UP
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Runs a command on the node. The daemons end with the host."""
    for program in ("munged", "slurmctld", "slurmd", "srun"):
        require(shutil.which(program), f"{program} is not installed")
    folder = tmp_path_factory.mktemp("slurm")
    configuration = folder / "slurm.conf"
    configuration.write_text(textwrap.dedent(CONFIGURATION.format(folder=folder)))
    (folder / "program.py").write_text(textwrap.dedent(REPORT))
    # Left to itself, slurmd would look for the machine's control groups. With these it uses none.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    env = {"SLURM_CONF": str(configuration)}
    with Network(folder, 1) as network:
        network[0].shell(f"""
            mount -t tmpfs -o mode=755 tmpfs /run
            mkdir /run/munge /run/state /run/spool
            mungekey --keyfile=/run/munge/key
            munged --key-file=/run/munge/key --log-file=/run/munge/log --seed-file=/run/munge/seed
            export SLURM_CONF='{configuration}'
            slurmctld
            slurmd
        """)

        def run(*command):
            return network.run_commands([command], [0], env)[0]

        deadline = time.monotonic() + PATIENCE_S
        while run("sinfo", "--noheader", "--format=%t").stdout.strip() != "idle":
            assert time.monotonic() < deadline, (folder / "slurmd.log").read_text()
            time.sleep(0.1)
        yield run


@pytest.mark.xdist_group("slurm")
@pytest.mark.parametrize("mpi", ["none", "pmi2"])
@pytest.mark.slurm
def test_srun_needs_no_settings(cluster, mpi):
    done = cluster("srun", "-n3", f"--mpi={mpi}", sys.executable, "program.py")
    assert reports(done) == [f"{rank} of 3: 6" for rank in range(3)]


@pytest.mark.xdist_group("slurm")
@pytest.mark.torch
@pytest.mark.slurm
def test_srun_starts_the_torch_backend(cluster):
    require_torch()
    done = cluster("srun", "-n2", sys.executable, "-c", TORCH_REPORT, "pyc10d://")
    assert reports(done) == ["0 of 2: 3", "1 of 2: 3"]


@pytest.mark.xdist_group("slurm")
@pytest.mark.slurm
def test_a_batch_script_is_alone_until_it_starts_a_step(cluster):
    python = f"{sys.executable} program.py"
    cluster("sbatch", "-n2", "--wait", "--output=batch.log", f"--wrap={python}; srun {python}")
    assert reports(cluster("cat", "batch.log")) == ["0 of 1: 1", "0 of 2: 3", "1 of 2: 3"]


@pytest.mark.xdist_group("slurm")
@pytest.mark.slurm
def test_the_recipe_in_the_manual(cluster):
    page = (Path(__file__).parents[2] / "docs/clusters.md").read_text()
    script = re.search(r"```sh\n(#!.*?)```", page, re.S)[1].replace("train.py", "program.py")
    submit = 'printf %s "$1" | PATH="$2:$PATH" sbatch --nodes=1 --wait --output=recipe.log'
    cluster("sh", "-c", submit, "sh", script, Path(sys.executable).parent)
    assert reports(cluster("cat", "recipe.log")) == [f"{rank} of 4: 10" for rank in range(4)]


@pytest.mark.xdist_group("slurm")
@pytest.mark.slurm
def test_a_batch_script_that_a_step_has_submitted_is_alone(cluster):
    python = f"{sys.executable} program.py"
    submit = f"sbatch -n2 --output=inner.log --wrap='{python}; srun {python}; touch done'"
    cluster("srun", "-n2", "sh", "-c", f'[ "$SLURM_PROCID" = 1 ] || {submit}')
    cluster("sh", "-c", "until [ -e done ]; do sleep 0.1; done")
    assert reports(cluster("cat", "inner.log")) == ["0 of 1: 1", "0 of 2: 3", "1 of 2: 3"]


@pytest.mark.xdist_group("slurm")
@pytest.mark.slurm
def test_the_shell_of_srun_pty_is_alone_until_it_starts_a_step(cluster):
    python = f"{sys.executable} program.py"
    typed = f"{python}; srun --overlap -n2 {python} < /dev/null; exit\n"
    terminal = f"""if True:
        import os, pty
        pid, terminal = pty.fork()
        if pid == 0:
            os.execlp("srun", "srun", "-n2", "--pty", "sh")
        os.write(terminal, {typed.encode()!r})
        try:
            while shown := os.read(terminal, 4096):
                os.write(1, shown)
        except OSError:
            os.wait()
    """
    done = cluster(sys.executable, "-c", terminal)
    assert reports(done) == ["0 of 1: 1", "0 of 2: 3", "1 of 2: 3"]


STEP = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 3}


@pytest.mark.parametrize(
    "settings",
    [{}, {"PYC10D_PORT_RANGE": "50000-50001"}, {"MASTER_ADDR": "n01", "SLURM_STEP_NODELIST": "x"}],
)
def test_a_step_across_hosts(network, settings):
    layout = [0, 0, 1]
    step = STEP | {"SLURM_STEP_NODELIST": "n[01-02]", "SLURM_STEP_TASKS_PER_NODE": "2,1"} | settings
    outcomes = network.spawn(
        join_and_sum,
        layout,
        lambda rank: step | {"SLURM_PROCID": rank, "SLURM_NODEID": layout[rank]},
    )
    assert values_of(outcomes) == sums_of_ranks(3)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("n[01-03,7],m1", "n01"), ("m1,n[2-3]", "m1"), ("r[1,3]-n[08-10].lan", "r1-n08.lan")],
)
def test_node_lists(nodes, first):
    assert launcher.first_slurm_node(nodes) == first


def test_a_node_list_that_makes_no_sense():
    with pytest.raises(ValueError, match="set MASTER_ADDR"):
        launcher.first_slurm_node("n[01")


@pytest.mark.parametrize(("node", "tasks"), [(0, 2), (2, 2), (3, 1)])
def test_tasks_per_node(node, tasks, monkeypatch):
    given = {"SLURM_PROCID": 0, "SLURM_NODEID": node, "SLURM_STEP_TASKS_PER_NODE": "2(x3),1"}
    for name, value in (STEP | given).items():
        monkeypatch.setenv(name, str(value))
    assert launcher.detect().local_size == tasks
