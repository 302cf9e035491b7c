"""`import pyc10d` loads its names on first use, and a program cannot tell."""

import pytest

from support.jobs import run_script

PROGRAMS = {
    "the command needs no NumPy": """
        import pyc10d.cli.run
        assert pyc10d.__version__ and not hasattr(pyc10d, "__wrapped__")
        assert "numpy" not in sys.modules
    """,
    "later lookups are plain": """
        assert pyc10d.all_reduce is vars(pyc10d)["all_reduce"]
        assert type(pyc10d) is type(sys) and "__getattr__" not in vars(pyc10d)
    """,
    "star": """
        from pyc10d import *
        assert ReduceOp is pyc10d.ReduceOp and "rpc" not in globals()
    """,
    "dir": """
        names = dir(pyc10d)
        assert names == sorted([*pyc10d.__all__, "autograd", "nn", "optim", "rpc"])
        import pydoc, pyc10d.tensor
        assert dir(pyc10d) == sorted([*names, "tensor"])
        text = pydoc.render_doc(pyc10d, renderer=pydoc.plaintext)
        assert "all_reduce(tensor:" in "".join(text.split())
    """,
    "a name that does not exist": """
        assert not hasattr(pyc10d, "all_reduse") and not hasattr(pyc10d, "a.b")
    """,
    "a pickle": """
        import pickle
        assert pickle.loads(b"cpyc10d\\nHashStore\\n.")().add("n", 2) == 2
    """,
    "threads": """
        from concurrent.futures import ThreadPoolExecutor
        names = ["barrier", "rpc", "TCPStore", "group", "optim", "futures", "autograd", "Work"]
        with ThreadPoolExecutor(len(names)) as pool:
            found = list(pool.map(lambda name: getattr(pyc10d, name), names))
        assert [each.__name__.removeprefix("pyc10d.") for each in found] == names
    """,
    "subpackages first": """
        assert pyc10d.rpc is sys.modules["pyc10d.rpc"] and pyc10d.is_available()
    """,
    "subpackages last": """
        import pickle
        assert pyc10d.is_available()
        from pyc10d import rpc
        assert not {"pyc10d.rpc", "pyc10d.autograd", "pyc10d.optim"} & set(sys.modules)
        rpc.marker = 7
        assert pyc10d.rpc is sys.modules["pyc10d.rpc"] is pickle.loads(pickle.dumps(rpc))
        assert pyc10d.rpc.marker == 7 and rpc.RRef is pyc10d.rpc.RRef and "remote" in dir(rpc)
        assert pyc10d.autograd.backward and pyc10d.optim.SGD and pyc10d.nn.__all__
        assert "torch" not in sys.modules
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_in_a_new_interpreter(name, tmp_path):
    done = run_script(tmp_path, "\n        import sys, pyc10d" + PROGRAMS[name])
    assert done.returncode == 0, done.stderr
