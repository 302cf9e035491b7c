"""`pyc10d doctor`, alone and under launchers."""

import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest

import pyc10d
from pyc10d.cli.doctor.advice import warnings
from pyc10d.cli.doctor.facts import Facts, Quota
from support.jobs import PATIENCE_S, launcher_variables, mpirun, pyc10d_run


def doctor(*words, prefix=(), env=None):
    command = [*prefix, sys.executable, "-m", "pyc10d", "doctor", *words]
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PATIENCE_S
    )


def report(*words, **options):
    done = doctor(*words, **options)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(f"pyc10d {pyc10d.__version__}") == 1
    assert re.search(r"all_reduce of 1 MiB: correct, [\d.]+ .?s", done.stdout)
    return done.stdout


def test_alone():
    assert "launcher: none, 1 rank\n" in report()


def test_starts_its_own_ranks():
    output = report("-n", "2")
    assert "launcher: pyc10d run, 2 ranks" in output
    assert "transport: shared memory between all ranks" in output
    assert "single copy: " in output
    assert re.search(r" 1 +\S+ +\S+ +[\d,-]+ +(avx2|avx512|neon|baseline)\n", output)


@pytest.mark.mpi
def test_under_mpirun():
    assert re.search(r"launcher: .*MPI.*, 2 ranks", report(prefix=mpirun(2)))


def test_warns_of_a_bad_layout():
    script = f'ulimit -n 200; exec taskset -c {min(os.sched_getaffinity(0))} "$@"'
    prefix = ["sh", "-c", script, "sh", *pyc10d_run(2)]
    output = report(prefix=prefix, env={"PYC10D_TRANSPORT": "tcp"})
    assert "transport: TCP between all ranks" in output
    for words in (
        "more ranks than CPUs",
        "ranks 0-1 share one core",
        "bound to one core",
        "TCP within a host",
        "limit of 200 open files",
    ):
        assert words in output


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"isa": "baseline"}, ["baseline kernels"]),
        ({"blas_threads": 4}, ["OMP_NUM_THREADS=2"]),
        ({"quota": Quota("/jobs", 1.5)}, ["quota of 1.5 CPUs for 2 ranks"]),
        ({"quota": Quota("/jobs", 2)}, []),
    ],
)
def test_advice_on_other_machines(change, expected):
    cpus, cores = frozenset(range(4)), frozenset("0123")
    good = Facts(0, 0, "node", "none", "auto", cpus, cores, None, "avx2", 2, 1024, True)
    found = list(warnings([replace(good, rank=rank, **change) for rank in range(2)]))
    assert all(words in text for words, text in zip(expected, found, strict=True))


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"PYC10D_TRANSPORT": "pigeon"}, "PYC10D_TRANSPORT must be"),
        (launcher_variables(0, 2, f"doctor{os.getpid()}"), "rank 1"),
    ],
)
def test_a_failure_is_explained(env, words):
    done = doctor("--timeout", "0.3", env=env)
    assert done.returncode == 1
    assert words in done.stderr
    assert "Traceback" not in done.stderr
