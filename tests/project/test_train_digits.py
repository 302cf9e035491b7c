"""The digits example learns, and learns the same thing on any number of ranks."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/train_digits.py"

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("digits")]


def train(ranks, *arguments):
    launcher = ["-m", "pyc10d", "run", "-n", str(ranks)] if ranks > 1 else []
    command = [sys.executable, *launcher, EXAMPLE, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The output and the weights, by number of ranks."""
    results = {}
    for ranks in (1, 2, 3):
        path = tmp_path_factory.mktemp("digits") / "weights.npz"
        done = train(ranks, "--save", path)
        assert done.returncode == 0, done.stderr
        with np.load(path) as weights:
            results[ranks] = done.stdout, dict(weights)
    return results


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_shows_progress_and_reaches_95_percent(runs, ranks):
    output, _ = runs[ranks]
    assert f"world size {ranks}" in output
    losses = [float(loss) for loss in re.findall(r"epoch .* loss (\S+)", output)]
    assert len(losses) == 20
    assert losses[-1] < losses[0] / 5
    (accuracy,) = re.findall(r"test accuracy (\S+)%", output)
    assert float(accuracy) >= 95


@pytest.mark.parametrize("ranks", [2, 3])
def test_weights_match_a_lone_process(runs, ranks):
    (_, expected), (_, weights) = runs[1], runs[ranks]
    assert weights.keys() == expected.keys() == {"w1", "b1", "w2", "b2"}
    for name in expected:
        np.testing.assert_allclose(weights[name], expected[name], rtol=0, atol=2e-5)


def test_a_bad_save_path_is_refused_before_training(tmp_path):
    done = train(1, "--save", tmp_path / "missing/weights.npz")
    assert done.returncode == 2
    assert "create the directory" in done.stderr
    assert "epoch" not in done.stdout
