"""Whole torch programs that import nothing of ours. test_slurm.py has the one under srun."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.jobs import PATIENCE_S, free_port, mpirun, pyc10d_run, run_script
from support.reports import TORCH_REPORT, reports
from support.torch_ranks import require_torch

pytestmark = pytest.mark.torch

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def with_torch():
    require_torch()


def run(*command):
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=PATIENCE_S
    )


def test_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    master = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    done = run_script(tmp_path, TORCH_REPORT, torchrun + master)
    assert reports(done) == ["0 of 2: 3", "1 of 2: 3"]


@pytest.mark.parametrize("program", ["mpirun", "mpirun.mpich"])
@pytest.mark.mpi
def test_mpirun(program):
    done = run(*mpirun(2, program), sys.executable, "-c", TORCH_REPORT, "pyc10d://")
    assert reports(done) == ["0 of 2: 3", "1 of 2: 3"]


def test_an_uncaught_error_in_backward_ends_in_a_traceback(tmp_path):
    """A thread that is still inside torch when the interpreter ends would abort the process."""
    source = """
        import os, torch, torch.distributed as dist
        from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
        dist.init_process_group("pyc10d", "pyc10d://")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
        model.register_comm_hook(power.PowerSGDState(None, 1, 2), power.powerSGD_hook)
        for step in range(9):
            if (step, dist.get_rank()) == (4, 1):
                os._exit(0)
            model(torch.ones(64)).sum().backward()
    """
    done = run_script(tmp_path, source, pyc10d_run(2))
    assert done.returncode == 1, done.stderr
    assert re.search(r"PeerLostError: .*rank 1", done.stderr), done.stderr


def test_the_exit_waits_for_a_callback_that_it_sets_off(tmp_path):
    """Also if pyc10d's own group came first, and so its exit hook runs after later modules'."""
    source = """
        import time, pyc10d, torch, torch.distributed as dist
        pyc10d.init_process_group()
        dist.init_process_group("pyc10d", store=dist.HashStore(), rank=0, world_size=1)
        never = dist.group.WORLD.recv([torch.ones(1)], 0, 0).get_future()
        never.then(lambda _: (time.sleep(0.5), print("called back", flush=True)))
    """
    done = run_script(tmp_path, source, pyc10d_run(1))
    assert done.returncode == 0 and "called back" in done.stdout, done.stderr


def test_the_example_learns_the_same_on_one_rank_and_two():
    losses = []
    for launcher in ([sys.executable], pyc10d_run(2)):
        done = run(*launcher, ROOT / "examples/torch_digits.py")
        assert done.returncode == 0, done.stderr
        assert float(re.search(r"test accuracy (\S+)%", done.stdout)[1]) >= 95
        losses.append([float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)])
    assert len(losses[0]) == 20
    assert losses[1] == pytest.approx(losses[0], abs=2e-4)


def test_the_benchmark_finds_the_same_losses_on_gloo(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    done = run(*pyc10d_run(2), ROOT / "bench/ddp.py", "--steps=3")
    assert done.returncode == 0, done.stderr
    assert "the losses agree" in done.stdout
