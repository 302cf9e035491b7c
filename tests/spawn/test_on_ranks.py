"""`pyc10d.testing`, in a user's own run of pytest."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from pyc10d.testing import on_ranks
from support.jobs import PATIENCE_S

USERS_TESTS = """
import pytest, pyc10d
from pyc10d.testing import on_ranks

def check(value):
    assert value == 0

@pytest.mark.parametrize("word", ["a"])
@on_ranks(1, 2)
def test_passes(rank, word, world_size, tmp_path):
    assert (rank, world_size) == (pyc10d.get_rank(), pyc10d.get_world_size())
    assert word == "a" and tmp_path.is_dir()

class TestClass:
    @on_ranks(2)
    def test_fails(self, rank):
        print("said by", rank)
        check(rank)
        pyc10d.barrier()

@on_ranks(1)
def test_does_not_raise():
    with pytest.raises(KeyError):
        pass

@on_ranks(1)
def test_skips():
    pytest.skip("not today")
"""


@pytest.mark.slow
def test_outcomes_reach_pytest(tmp_path):
    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    manual = (Path(__file__).parents[2] / "docs/spawn.md").read_text()
    (tmp_path / "test_example.py").write_text(re.search(r"# pytest .*?(?=```)", manual, re.S)[0])
    command = [sys.executable, "-m", "pytest", "-rs", "--import-mode=importlib", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, cwd=tmp_path)
    for words in (
        "2 failed, 4 passed, 1 skipped",
        "on rank 1: AssertionError: assert 1 == 0",
        "[1] said by 1",
        "DID NOT RAISE",
        "not today",
    ):
        assert words in done.stdout, done.stdout


def test_the_number_of_ranks_is_required():
    with pytest.raises(TypeError, match=r"@on_ranks\(2\)"):
        on_ranks(lambda: None)
