import os
import re

import pytest

import pyc10d
from pyc10d.rendezvous import launcher
from support.jobs import mpirun, pyc10d_run, run_script
from support.reports import REPORT, reports


@pytest.fixture(params=["mpirun", "mpirun.mpich"])
def program(request):
    """The system's launcher, and MPICH's under the name that Debian gives it beside Open MPI."""
    return request.param


@pytest.mark.mpi
def test_mpirun_needs_no_arguments(program, tmp_path):
    assert reports(run_script(tmp_path, REPORT, mpirun(4, program))) == [
        f"{r} of 4: 10" for r in range(4)
    ]


@pytest.mark.mpi
def test_mpirun_through_a_wrapper_script(program, tmp_path):
    wrapper = ["sh", "-c", '"$@"; exit $?', "sh"]
    assert reports(run_script(tmp_path, REPORT, mpirun(2, program) + wrapper)) == [
        "0 of 2: 3",
        "1 of 2: 3",
    ]


@pytest.mark.parametrize("first", ["mpi4py", "pyc10d"])
@pytest.mark.mpi
def test_the_program_may_use_mpi4py_too(first, tmp_path):
    uses_mpi = "\n    from mpi4py import MPI\n    assert MPI.COMM_WORLD.allreduce(1) == 2\n"
    program = uses_mpi + REPORT if first == "mpi4py" else REPORT + uses_mpi
    assert reports(run_script(tmp_path, program, mpirun(2))) == ["0 of 2: 3", "1 of 2: 3"]


@pytest.mark.parametrize("start", ["pass", "pyc10d.init_process_group()"])
@pytest.mark.mpi
def test_a_rank_that_raises_ends_the_job(start, program, tmp_path):
    source = f"""
        import os, time, pyc10d
        {start}
        assert os.getenv("PMI_RANK", os.getenv("OMPI_COMM_WORLD_RANK")) != "1", "the cause"
        time.sleep(1000)
    """
    done = run_script(tmp_path, source, mpirun(3, program))
    assert done.returncode != 0 and "AssertionError: the cause" in done.stderr


OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "4"}
STEP = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "3"}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "RANK": "5", "WORLD_SIZE": "8"}


@pytest.mark.parametrize(
    ("variables", "arguments", "expected"),
    [
        ({}, (-1, -1), (0, 1)),
        ({"RANK": "", "WORLD_SIZE": " "}, (-1, -1), (0, 1)),
        ({"RANK": " 2 ", "WORLD_SIZE": "3\r"}, (-1, -1), (2, 3)),
        ({"WORLD_SIZE": "3"}, (1, -1), (1, 3)),
        (OPEN_MPI, (-1, -1), (1, 4)),
        (OPEN_MPI, (3, 4), (3, 4)),
        (OPEN_MPI | {"RANK": "1", "WORLD_SIZE": "4"}, (-1, -1), (1, 4)),
        (OPEN_MPI | TORCHRUN, (-1, -1), (5, 8)),
        (OPEN_MPI | {"PMI_RANK": "0", "PMI_SIZE": "2"}, (-1, -1), (1, 4)),
        ({"PMI_RANK": "0", "PMI_SIZE": "1", "RANK": "2", "WORLD_SIZE": "3"}, (-1, -1), (2, 3)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, (-1, -1), (0, 1)),
        (STEP | {"PMIX_RANK": "0"}, (-1, -1), (0, 3)),
        (STEP | {"SLURM_PTY_PORT": "4000"}, (-1, -1), (0, 1)),
        (STEP | {"SLURM_PTY_PORT": "4000", "SLURM_PROCID": "1"}, (-1, -1), (1, 3)),
        (STEP | {"ENVIRONMENT": "BATCH", "SLURM_NTASKS": "1"}, (-1, -1), (0, 1)),
        (STEP | {"ENVIRONMENT": "BATCH", "SLURM_NTASKS": "3"}, (-1, -1), (0, 3)),
        ({"PALS_RANKID": "1", "RANK": "1", "WORLD_SIZE": "2"}, (-1, -1), (1, 2)),
        ({"PALS_RANKID": "1"}, (0, 1), (0, 1)),
    ],
)
def test_precedence(variables, arguments, expected, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    launch = launcher.resolve(*arguments)
    assert (launch.rank, launch.size) == expected


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        (OPEN_MPI | {"RANK": "0", "WORLD_SIZE": "4"}, "RANK=0 contradicts Open MPI"),
        ({"RANK": "one", "WORLD_SIZE": "2"}, "RANK must be a whole number"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK=2 must be less than WORLD_SIZE=2"),
        ({"WORLD_SIZE": "2"}, "Set RANK"),
        ({"RANK": "0", "WORLD_SIZE": "4000000000"}, "4000000000 is past the limit"),
        ({"PMIX_RANK": "3"}, "PMIX_RANK=3.*Set RANK"),
        ({"PMI_ID": "1"}, "PMI_ID=1.*Set RANK"),
        ({"FLUX_TASK_RANK": "2"} | STEP | {"SLURM_STEP_NUM_TASKS": "1"}, "FLUX_TASK_RANK=2"),
        (
            {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "::1", "MASTER_PORT": "70000"},
            "MASTER_PORT",
        ),
        ({"PYC10D_TRANSPORT": "udp"}, "PYC10D_TRANSPORT must be one of auto, shm, tcp"),
        ({"PYC10D_PORT_RANGE": "60-50"}, "PYC10D_PORT_RANGE"),
        ({"PYC10D_SOCKET_IFNAME": "nonesuch"}, "PYC10D_SOCKET_IFNAME.*lo"),
    ],
)
def test_bad_settings_name_the_variable(variables, words, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=words):
        pyc10d.init_process_group()


@pytest.mark.parametrize(
    ("variable", "value", "is_logged"),
    [
        ("PALS_RANKID", "0", True),
        ("SLURM_PROCID", "2", True),
        ("ACME_WORLD_RANK", "5", True),
        ("LORA_RANK", "8", False),
    ],
)
def test_a_lone_process_speaks_of_what_looks_like_a_rank(
    variable, value, is_logged, monkeypatch, caplog
):
    monkeypatch.setenv(variable, value)
    assert launcher.resolve(None, None).size == 1
    assert (f"{variable}={value}" in caplog.text) == is_logged


def test_mpi_knows_the_size_under_a_launcher_that_sets_only_pmix_s_rank(tmp_path):
    unknown = ["sh", "-c", 'unset OMPI_COMM_WORLD_RANK; exec "$@"', "sh"]
    assert reports(run_script(tmp_path, REPORT, mpirun(2) + unknown)) == ["0 of 2: 3", "1 of 2: 3"]


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"WORLD_SIZE": "8"}, "WORLD_SIZE=8"),
        ({"NODE_RANK": "1", "WORLD_SIZE": "2"}, "NODE_RANK=1"),
        (OPEN_MPI, "OMPI_COMM_WORLD_SIZE=4"),
        ({"WORLD_SIZE": "2", "RANK": "0"}, None),
    ],
)
def test_pyc10d_run_warns_inside_a_larger_job(variables, words, tmp_path):
    done = run_script(tmp_path, "", pyc10d_run(2), env=os.environ | variables)
    assert done.returncode == 0
    assert re.search(f"{words}.*mpirun, torchrun or srun" if words else "^$", done.stderr)
