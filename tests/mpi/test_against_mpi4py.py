"""The same programs give the same output on pyc10d.MPI and on mpi4py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.jobs import PATIENCE_S, mpirun, pyc10d_run, run_script

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"
# Open MPI's ranks would otherwise spin on cores that they share.
YIELDING = os.environ | {"OMPI_MCA_mpi_yield_when_idle": "1"}

pytestmark = pytest.mark.mpi


def logs_of(library, launcher, folder, seed, steps, **variables):
    folder.mkdir()
    program = [sys.executable, HERE / "random_mpi_programs.py", library, folder, seed, steps]
    done = subprocess.run(
        list(map(str, launcher + program)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
        env=YIELDING | variables,
    )
    assert done.returncode == 0, done.stderr
    return [path.read_text().splitlines() for path in sorted(folder.iterdir())]


@pytest.mark.parametrize(
    ("size", "seed", "steps", "variables"),
    [
        (3, 1, 400, {}),
        (4, 2, 200, {"PYC10D_TRANSPORT": "tcp", "PYC10D_BINDING": "cffi"}),
        *(pytest.param(2 + n % 5, n, 1500, {}, marks=pytest.mark.deep) for n in range(6, 18)),
    ],
)
def test_random_programs(size, seed, steps, variables, tmp_path):
    theirs = logs_of("mpi4py", mpirun(size), tmp_path / "theirs", seed, steps)
    ours = logs_of("pyc10d", pyc10d_run(size), tmp_path / "ours", seed, steps, **variables)
    assert len(ours) == size and len(ours[0]) > steps
    differences = [
        f"rank {rank}, line {number}:\n{own[:600]}\n{other[:600]}"
        for rank, logs in enumerate(zip(ours, theirs, strict=True))
        for number, (own, other) in enumerate(zip(*logs, strict=True))
        if own != other
    ]
    assert not differences, "\n".join(differences[:8])


@pytest.mark.parametrize(
    ("name", "expected"), [("stencil", "settled after"), ("task_farm", "6057 primes below 60000")]
)
def test_example(name, expected, tmp_path):
    source = (EXAMPLES / f"mpi_{name}.py").read_text()
    original = source.replace("from pyc10d import MPI", "from mpi4py import MPI")
    assert original != source
    ours, theirs = (run_script(tmp_path, s, mpirun(4), env=YIELDING) for s in (source, original))
    assert (ours.returncode, theirs.returncode) == (0, 0), ours.stderr + theirs.stderr
    assert ours.stdout == theirs.stdout and expected in ours.stdout


def test_no_real_mpi_is_loaded_and_one_can_join_the_process(tmp_path):
    source = """
        import sys
        from pyc10d import MPI
        assert MPI.COMM_WORLD.allreduce(1) == 2
        assert "mpi4py" not in sys.modules and "libmpi" not in open("/proc/self/maps").read()
        from mpi4py import MPI as REAL
        assert REAL.COMM_WORLD.allgather(MPI.COMM_WORLD.rank) == [0, 1]
        assert MPI.COMM_WORLD.allgather(REAL.COMM_WORLD.rank) == [0, 1]
    """
    done = run_script(tmp_path, source, mpirun(2))
    assert done.returncode == 0, done.stderr
