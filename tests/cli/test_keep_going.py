"""`pyc10d run --keep-going` and `--respawn`, and the example that trains through losses."""

import re
import runpy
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


def respawn(folder, size, count, source):
    program = "import os, sys, pyc10d\npyc10d.init_process_group()\n" + textwrap.dedent(source)
    return run_script(folder, program, [*pyc10d_run(size), "--respawn", str(count)])


def test_a_replacement_can_be_replaced_until_the_limit(tmp_path):
    source = """
        if pyc10d.get_rank() == 0:
            print("joined", pyc10d.group.WORLD.joined)
            pyc10d.barrier()
            os._exit(3)
        for turn in range(3):
            try:
                while True:
                    pyc10d.barrier()
            except pyc10d.PeerLostError:
                group = pyc10d.grow_group(replace=True) if turn < 2 else pyc10d.shrink_group()
        print("size", group.size())
    """
    done = respawn(tmp_path, 2, 2, source)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "[0] joined []\n[0] joined [0]\n[0] joined [0]\n[1] size 1\n"
    assert "replacing rank 0 (2 of 2)" in done.stderr and "not replacing rank 0" in done.stderr
    assert done.stderr.endswith("the job finished without rank 0\n")


@pytest.mark.parametrize("status", [0, 4])
def test_a_replacement_that_nobody_can_admit_is_not_waited_for(tmp_path, status):
    source = f"""
        import time
        if pyc10d.get_rank() == 0:
            os._exit(3)
        time.sleep(1)
        sys.exit({status})
    """
    done = respawn(tmp_path, 2, 5, source)
    assert done.returncode == (status and 3), done.stderr
    assert "killing rank 0: it waits to be admitted" in done.stderr


def test_an_admitted_replacement_may_outlive_the_others(tmp_path):
    source = """
        import time
        if pyc10d.group.WORLD.joined:
            pyc10d.destroy_process_group()
            time.sleep(2)
            print("saved")
        elif pyc10d.get_rank() == 0:
            os._exit(3)
        else:
            pyc10d.grow_group(replace=True)
    """
    done = respawn(tmp_path, 2, 1, source)
    assert (done.returncode, done.stdout) == (0, "[0] saved\n"), done.stderr
    assert "without" not in done.stderr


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


@pytest.mark.slow
def test_with_replacements_the_example_ends_with_the_weights_of_an_undisturbed_run():
    def checksums(*words):
        done = run_example(*pyc10d_run(3), "--respawn=2", EXAMPLE, "--steps=200", *words)
        assert done.returncode == 0, done.stderr
        return re.findall(r"weights (\w+)", done.stdout), done.stderr.count("replacing rank")

    expected, _ = checksums("--undisturbed")
    assert expected == expected[:1] * 3
    assert checksums("--replace", "--lose=0:100", "--lose=2:recovery") == (expected, 2)


@pytest.mark.slow
def test_the_recovery_benchmark_measures_a_replacement():
    total, beyond_start = runpy.run_path(str(EXAMPLE.parents[1] / "bench/recovery.py"))["measure"](
        "pyc10d", 2
    )
    assert 0 < beyond_start < total


def test_the_example_needs_a_survivor():
    done = run_example(sys.executable, EXAMPLE)
    assert done.returncode == 2
    assert "no rank would survive" in done.stderr
