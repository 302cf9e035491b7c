"""On a free-threaded Python, pyc10d runs with the GIL or not at all."""

import os
import sysconfig

import pytest

from support.jobs import pyc10d_run, run_script

pytestmark = pytest.mark.skipif(
    not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="make check-free-threaded runs it"
)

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
