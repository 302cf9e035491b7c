"""On a free-threaded Python, pyc10d runs with the GIL or not at all."""

import contextvars
import os

import pytest

from pyc10d._blocking import start_thread
from support.jobs import IS_FREE_THREADED, pyc10d_run, run_script

pytestmark = pytest.mark.skipif(not IS_FREE_THREADED, reason="make check-free-threaded runs it")

PROGRAM = """
    import sys
    import numpy as np
    import pyc10d

    pyc10d.init_process_group()
    x = np.ones(1)
    pyc10d.all_reduce(x)
    print(x[0], sys._is_gil_enabled())
"""


@pytest.mark.parametrize("setting", ["", "1"])
def test_the_gil_is_on(setting, tmp_path):
    done = run_script(tmp_path, PROGRAM, pyc10d_run(2), env=os.environ | {"PYTHON_GIL": setting})
    assert sorted(done.stdout.splitlines()) == ["[0] 2.0 True", "[1] 2.0 True"], done.stderr
    assert ("pyc10d._native._core" in done.stderr) == (not setting)


def test_it_refuses_to_run_without_the_gil(tmp_path):
    done = run_script(tmp_path, PROGRAM, env=os.environ | {"PYTHON_GIL": "0"})
    assert done.returncode == 1
    assert "ImportError: pyc10d needs the GIL" in done.stderr


def test_our_threads_inherit_no_context_variables():
    variable, seen = contextvars.ContextVar("variable", default="unset"), []
    variable.set("the starter's")
    start_thread("test", lambda: seen.append(variable.get()), lambda: None).join()
    assert seen == ["unset"]
