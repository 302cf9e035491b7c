"""The manual's recipes for frameworks, which are in examples/frameworks/."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.jobs import PATIENCE_S, pyc10d_run, require

pytestmark = pytest.mark.torch

ROOT = Path(__file__).parents[2]
# Nothing may leave the machine. Lightning starts MPI, if it finds one, to ask for its size.
LOCAL = {
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "TORCHFT_USE_OTEL": "false",
    "OMPI_MCA_ess_singleton_isolated": "1",
    "OMPI_MCA_btl": "self",
}
PACKAGES = {"trainer": "transformers", "tensor_parallelism": "transformers"}


def run(package, folder, *command):
    require(importlib.util.find_spec(package), f"{package} is not installed")
    done = subprocess.run(
        command,
        env=os.environ | LOCAL | {"PYC10D_TRACE": str(folder)},
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=4 * PATIENCE_S,  # DeepSpeed compiles C++ as it first starts
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def results(name, folder, *flags, size=2):
    script = ROOT / f"examples/frameworks/with_{name}.py"
    output = run(PACKAGES.get(name, name), folder, *pyc10d_run(size), *flags, script)
    return sorted(re.findall("result: (.*)", output))


def result_on_pyc10d(name, folder):
    first, second = results(name, folder, "--replace-gloo")
    assert first == second
    traces = [json.loads(path.read_text()) for path in folder.glob("*-rank0.json")]
    assert sum(len(group["calls"]) for trace in traces for group in trace["groups"]) >= 16
    return first


@pytest.mark.parametrize("name", ["lightning", "trainer"])
def test_it_learns(name, tmp_path):
    """Untrained, both losses are above 2."""
    assert float(re.match(r"loss (\S+),", result_on_pyc10d(name, tmp_path))[1]) < 0.5


@pytest.mark.deep
@pytest.mark.parametrize(
    "name", ["lightning", "trainer", "accelerate", "tensor_parallelism", "deepspeed"]
)
def test_it_gives_gloos_numbers(name, tmp_path):
    expected = results(name, tmp_path)
    assert not list(tmp_path.glob("*-rank*.json"))
    assert expected == 2 * [result_on_pyc10d(name, tmp_path)]


@pytest.mark.deep
def test_torchft_goes_on_with_fewer_ranks(tmp_path):
    expected = 3 * ["quorum 0 has 3 ranks"] + 2 * ["quorum 1 has 2 ranks"]
    assert results("torchft", tmp_path, size=3) == expected


@pytest.mark.deep
def test_the_benchmark_generates_the_same_tokens_on_gloo(tmp_path):
    words = [sys.executable, ROOT / "bench/generation.py", "--tokens=4", "--turns=1"]
    assert "the tokens agree" in run("transformers", tmp_path, *words)
