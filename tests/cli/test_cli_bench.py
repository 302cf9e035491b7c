"""`pyc10d bench`, alone and under launchers."""

import argparse
import contextlib
import csv
import importlib.util
import json
import os
import pty
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from pyc10d.cli import main
from pyc10d.cli.bench import timing
from pyc10d.cli.bench.cases import Case
from pyc10d.cli.bench.catalog import COLLECTIVES
from pyc10d.cli.bench.errors import WrongResultError
from pyc10d.cli.bench.sides import own
from pyc10d.cli.bench.sizes import parse_sizes
from support import jobs
from support.jobs import PATIENCE_S, mpirun, pyc10d_run, require

BENCH = [sys.executable, "-m", "pyc10d", "bench", "--turns", "1", "--turn-seconds", "0"]
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def bench(folder, words, prefix=(), **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    command = [*prefix, *BENCH, *words.split()]
    environment = os.environ | AS_ROOT | {"TERM": "xterm"}
    return subprocess.run(
        command, cwd=folder, env=environment, text=True, timeout=PATIENCE_S, **options
    )


def saved(folder, words, prefix=()):
    done = bench(folder, f"{words} --json run.json", prefix)
    assert done.returncode == 0, done.stderr
    assert "\x1b" not in done.stderr + done.stdout
    return done.stdout, json.loads((folder / "run.json").read_text())


def needs(*modules):
    for module in modules:
        require(importlib.util.find_spec(module), f"{module} is not installed")


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    words = "-n 3 --collective all --sizes 1,40K --dtype float32,bfloat16 --csv run.csv"
    return folder, *saved(folder, words)


@pytest.mark.xdist_group("bench")
@pytest.mark.slow
def test_every_collective(everything):
    folder, output, run = everything
    assert output.startswith("3 ranks on 1 host")
    assert "all_reduce_shared, float32, sum (pyc10d on shared_empty; others make" in output
    assert (run["format"], run["format_version"]) == ("pyc10d-bench", 1)
    assert {result["collective"] for result in run["results"]} == set(COLLECTIVES)
    factors = {"all_reduce": 4 / 3, "broadcast": 1, "reduce": 1}
    factors |= {"ping_pong": 1, "stream": 1, "all_to_all_uneven": 5 / 6}
    for result in run["results"]:
        factor = factors.get(COLLECTIVES[result["collective"]].kind, 2 / 3)
        assert 0 < result["min_us"] <= result["p50_us"] <= result["p90_us"] <= result["p99_us"]
        algbw = result["bytes"] / result["p50_us"] / 1e3
        assert result["algbw_gb_s"] == pytest.approx(algbw, rel=1e-3)
        assert result["busbw_gb_s"] == pytest.approx(algbw * factor, rel=1e-3)
    gathered = [r["bytes"] for r in run["results"] if r["collective"] == "all_gather"]
    assert gathered == [12, 40956, 6, 40956]
    with open(folder / "run.csv", newline="") as file:
        assert list(csv.DictReader(file)) == [
            {"format_version": "1"} | {key: "" if v is None else str(v) for key, v in r.items()}
            for r in run["results"]
        ]


@pytest.mark.xdist_group("bench")
@pytest.mark.slow
def test_a_saved_run_is_shown_and_drawn(everything, tmp_path, capsys):
    needs("matplotlib")
    folder, output, run = everything
    assert main(["bench", f"--from={folder}/run.json", f"--plot={tmp_path}/all.svg"]) == 0
    assert capsys.readouterr().out == output
    assert all(name in (tmp_path / "all.svg").read_text() for name in COLLECTIVES)
    # One point, saved again as Windows would.
    one = tmp_path / "one.json"
    one.write_text(json.dumps(run | {"results": run["results"][:1]}), encoding="utf-16")
    assert main(["bench", f"--from={one}", f"--plot={tmp_path}/one.PNG"]) == 0
    assert (tmp_path / "one.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.xdist_group("bench")
@pytest.mark.slow
def test_a_damaged_file_is_refused(everything, tmp_path, capsys):
    *_, run = everything
    for text, words in [
        ("a,b\n", "not JSON"),
        ("[]", "does not have"),
        (json.dumps(run | {"format_version": 2}), "format version is 2"),
        (json.dumps(run | {"results": [run["results"][0] | {"p50_us": "1"}]}), "'p50_us'"),
    ]:
        (tmp_path / "bad.json").write_text(text)
        assert main(["bench", "--from", str(tmp_path / "bad.json")]) == 2
        assert words in capsys.readouterr().err


def test_transports_and_algorithms_take_turns_under_a_launcher(tmp_path):
    words = "--collective allreduce scatter --sizes 1K --transport shm,tcp --algorithm auto ring"
    output, run = saved(tmp_path, f"{words} --op avg --dtype float16", pyc10d_run(3))
    assert [result["label"].removeprefix("pyc10d ") for result in run["results"]] == [
        *("shm", "shm ring", "tcp", "tcp ring"),
        *("shm", "tcp"),
    ]
    assert output.count("scatter without pyc10d tcp ring") == 1


@pytest.mark.mpi
def test_beside_mpi(tmp_path):
    needs("mpi4py")
    require(shutil.which("mpirun"), "mpirun is not installed")
    words = "--compare mpi --collective all --sizes 1K --dtype int32,float16 --op product"
    output, run = saved(tmp_path, words)
    assert "thread level single" in run["libraries"]["MPI through mpi4py"]
    assert "reduce without MPI through mpi4py: standard MPI cannot reduce float16" in output
    assert {r["collective"] for r in run["results"] if r["library"] == "mpi"} == set(COLLECTIVES)


@pytest.mark.torch
def test_beside_gloo(tmp_path):
    needs("torch")
    _, run = saved(tmp_path, "--compare gloo --collective all --sizes 1K --dtype bfloat16")
    assert {r["collective"] for r in run["results"] if r["library"] == "gloo"} == set(COLLECTIVES)


def test_progress_shows_on_a_terminal(tmp_path):
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as reader, open(terminal, "wb") as writer:
        done = bench(tmp_path, "--sizes 8,16", stderr=writer)
        assert done.returncode == 0
        os.write(terminal, b"end")
        shown = b""
        while not shown.endswith(b"end"):
            shown += reader.read(4096)
    assert b"] 1/2 all_reduce float32 16 B\r\x1b[K" in shown


def test_a_wrong_result_stops_every_rank():
    def with_a_faulty_rank(rank, size):
        (side,) = own.start(["auto"], ["auto"], PATIENCE_S, contextlib.ExitStack())

        def measure(name, faulty_rank, array):
            case = Case(COLLECTIVES[name], 64, "int8", "sum", rank, size)
            binding = sound = side.bind(case)

            def faulty():
                case.input[-1] += array == "input"
                sound.call()
                case.output[-1:] += array == "output"

            if rank == faulty_rank:
                binding = replace(sound, call=faulty)
            timing.measure(case, [replace(side, bind=lambda _: binding)], 1, 0)

        for name, faulty_rank, array, wronged in [
            ("all_gather", 1, "output", "rank 1"),
            ("all_to_all_uneven", 0, "input", "rank 1"),
            ("ping_pong", 0, "input", "rank 1"),
            ("ping_pong", 1, "input", "rank 0"),
            ("stream", 0, "input", "rank 1"),
            ("all_gather_object", 1, "input", "ranks 0.*1"),
            ("broadcast_object", 0, "input", "ranks 0.*1"),
        ]:
            with pytest.raises(WrongResultError, match=f"gave {wronged} a wrong {name} of 64 B"):
                measure(name, faulty_rank, array)

    jobs.run(with_a_faulty_rank, 2)


def test_a_busy_machine_gets_a_warning_that_is_saved(tmp_path, capsys):
    one_cpu = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    done = bench(tmp_path, "--sizes 8 --json run.json", one_cpu)
    assert (done.returncode, done.stderr.count("too busy to time")) == (0, 1), done.stderr
    path = tmp_path / "run.json"
    assert main(["bench", f"--from={path}"]) == 0
    assert "too busy to time" in capsys.readouterr().err
    # As it was written before there were warnings.
    older = json.loads(path.read_text())
    del older["warnings"]
    path.write_text(json.dumps(older))
    assert main(["bench", f"--from={path}"]) == 0
    assert capsys.readouterr() == (done.stdout, "")


@pytest.mark.parametrize(
    ("launcher", "words", "message"),
    [
        (pyc10d_run, "--colour red", "unrecognized arguments"),
        (pyc10d_run, "--algorithm rong", "--algorithm rong fits no"),
        (pyc10d_run, "--compare mpi", "MPI cannot start under pyc10d run"),
        pytest.param(mpirun, "--csv missing/run.csv", "cannot write --csv", marks=pytest.mark.mpi),
    ],
)
def test_under_a_launcher_a_refusal_comes_once(tmp_path, launcher, words, message):
    done = bench(tmp_path, words, launcher(2))
    assert (done.returncode, done.stdout, done.stderr.count(message)) == (2, "", 1), done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--collective all_reduse", "is not one of all_reduce,"),
        ("--sizes 9000G", "lower --sizes"),
        ("--op band", "float32 has no band"),
        ("--op avg --dtype int8", "int8 has no avg"),
        ("-n 1", "two ranks or more"),
        ("--json .", "cannot write --json"),
        ("--json a --csv a", "both name a"),
        ("--plot a.gif", ".png or .svg"),
        ("--plot a.png", "pip install 'pyc10d[bench]'"),
        ("--from a.json --sizes 8", "drop --sizes"),
        ("--from a.json", "cannot read a.json"),
    ],
)
def test_refusals(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["bench", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert not os.listdir()


def test_sizes_as_people_type_them():
    assert parse_sizes("8, 1k,1 MiB,1.5KB,") == [8, 1024, 1 << 20, 1536]
    assert parse_sizes("8:40") == [8, 16, 32, 40]
    assert parse_sizes("1K:16K:4") == [1024, 4096, 16384]
    for text in ("", "0", "-8", "1,024", "1.024", "8X", "8:", "64:8", "8:64:1"):
        with pytest.raises(argparse.ArgumentTypeError):
            parse_sizes(text)


def test_other_commands_do_not_import_it():
    source = "import sys, pyc10d.cli; print(*(m for m in sys.modules if 'cli.bench.' in m))"
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "\n"
