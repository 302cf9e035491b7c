"""`pyc10d run --keep-going`, and the example that trains through the loss of ranks."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from support.jobs import PATIENCE_S, pyc10d_run, run_script

EXAMPLE = Path(__file__).parents[2] / "examples/survive_failure.py"
PRELUDE = """\
import os, signal, sys, time
rank = int(os.environ["RANK"])
os.symlink(f"/proc/{os.getpid()}", f"rank{rank}")

def outlive(other):
    while not os.path.islink(f"rank{other}") or os.path.exists(f"rank{other}"):
        time.sleep(0.01)

"""


def keep_going(folder, size, source):
    program = PRELUDE + textwrap.dedent(source)
    return run_script(folder, program, [*pyc10d_run(size), "--keep-going"])


def test_survivors_outlive_a_death_and_a_failure(tmp_path):
    source = """
        if rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        outlive(rank - 1)
        if rank == 1:
            sys.exit(3)
        time.sleep(1.5)  # longer than a survivor has without the option
    """
    done = keep_going(tmp_path, 3, source)
    assert done.returncode == 0, done.stderr
    assert "rank 0 was killed by SIGKILL; 2 of 3 ranks still running" in done.stderr
    assert "rank 1 exited with status 3" in done.stderr
    assert done.stderr.endswith("the job finished without rank 0, rank 1\n")


@pytest.mark.parametrize(
    ("statuses", "expected"), [([0, 0], 0), ([3, 4], 3), ([0, 4], 4), ([3, 0, 4], 3)]
)
def test_status_of_ranks_that_end_in_order(tmp_path, statuses, expected):
    source = f"rank and outlive(rank - 1); sys.exit({statuses}[rank])"
    assert keep_going(tmp_path, len(statuses), source).returncode == expected


@pytest.mark.parametrize("status", [0, 3])
def test_a_stopped_rank_is_not_waited_for(tmp_path, status):
    source = f"os.kill(os.getpid(), signal.SIGSTOP) if rank else sys.exit({status})"
    done = keep_going(tmp_path, 2, source)
    assert done.returncode == status
    assert done.stderr.count("killing rank 1: it is stopped") == 1


def run_example(*words):
    return subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE_S)


@pytest.mark.parametrize(
    ("losses", "survivors"), [(["0:100", "2:recovery"], [1, 3]), (["1:799"], [0, 2])]
)
@pytest.mark.slow
def test_the_example_finishes_with_equal_weights(losses, survivors):
    launcher = [*pyc10d_run(len(losses) + len(survivors)), "--keep-going"]
    done = run_example(*launcher, EXAMPLE, *(f"--lose={loss}" for loss in losses))
    assert done.returncode == 0, done.stderr
    assert f"ranks {survivors} train from step {losses[0].partition(':')[2]}" in done.stdout
    results = re.findall(r"\[(\d)\] test accuracy (\S+)%, weights (\w+)", done.stdout)
    assert sorted(int(rank) for rank, _, _ in results) == survivors
    assert len({checksum for _, _, checksum in results}) == 1
    assert all(float(accuracy) >= 95 for _, accuracy, _ in results)


def test_the_example_needs_a_survivor():
    done = run_example(sys.executable, EXAMPLE)
    assert done.returncode == 2
    assert "no rank would survive" in done.stderr
