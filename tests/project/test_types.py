"""What a type checker makes of a user's program."""

import ast
import importlib.util
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

from pyc10d.tensor import Tensor
from support.jobs import PATIENCE_S, require

ROOT = Path(__file__).parents[2]
# A line that mypy must reject ends with the error's code.
PROGRAM = """
from typing import assert_type

import numpy as np

import pyc10d
from pyc10d.parallel import average
from pyc10d.tensor import Tensor, no_grad

pyc10d.init_process_group(timeout=60)
x = np.ones(3)
pyc10d.all_reduce(x, pyc10d.ReduceOp.MAX)
pyc10d.all_reduce(x, async_op=True).wait()
pyc10d.broadcast(x, src=0, async_op=True).get_future().wait()
works: list[pyc10d.Work] = [pyc10d.isend(x, 0), pyc10d.irecv(x), pyc10d.barrier(async_op=True)]
if (work := pyc10d.reduce(x, 0, async_op=bool(x[0]))) is not None:
    work.wait()
assert_type(pyc10d.get_rank(), int)
assert_type(pyc10d.new_subgroups()[0], pyc10d.ProcessGroup)
assert_type(average({"loss": 1.0}), dict[str, float])
pyc10d.rpc.rpc_async("worker1", np.add, args=(x, 1)).wait()


def on(group: pyc10d.ProcessGroup) -> None:
    group.all_reduce(x, async_op=True).wait()


a, b = Tensor(np.ones((2, 2)), requires_grad=True), Tensor(np.ones((2, 2)))
assert_type(a + b, Tensor)
assert_type(a @ b, Tensor)
assert_type(-(2 * a - 1) ** 2 / x[:2], Tensor)
assert_type(a.relu().softmax(-1).sum(dim=(0, 1), keepdim=True), Tensor)
assert_type((a > 0) & (a == b), Tensor)
with no_grad():
    a -= 0.1 * b
gradients = {a: b}

a.reluu()  # attr-defined
a.sum(axis=0)  # call-arg
a.softmax()  # call-arg
a + None  # operator
pyc10d.all_reduse(x)  # attr-defined
pyc10d.all_reduce(x, asynch=True)  # call-arg
pyc10d.all_reduce(x, async_op=True).wiat()  # union-attr
pyc10d.broadcast(x, src="0")  # arg-type
"""


@pytest.mark.slow
def test_mypy_rejects_the_mistakes_and_nothing_else(tmp_path):
    require(importlib.util.find_spec("mypy"), "mypy is not installed")
    (tmp_path / "program.py").write_text(PROGRAM)
    # Reading torch's types would take most of a minute.
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nstrict = True\nfollow_imports = silent\nmypy_path = {ROOT}\n"
        "[mypy-torch.*,jax.*]\nfollow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    command = [sys.executable, "-m", "mypy", "program.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE_S)
    found = re.findall(r"^program.py:(\d+): error: .*\[([\w-]+)\]$", done.stdout, re.M)
    expected = [
        (str(number), line.rpartition("  # ")[2])
        for number, line in enumerate(PROGRAM.split("\n"), 1)
        if "  # " in line
    ]
    assert found == expected, done.stdout + done.stderr


def test_the_stub_declares_the_generated_methods_of_tensors():
    def body_of(file, name):
        nodes = ast.parse((ROOT / "pyc10d/tensor" / file).read_text()).body
        return next(node.body for node in nodes if getattr(node, "name", None) == name)

    def functions(body):
        return {node.name: node.args for node in body if isinstance(node, ast.FunctionDef)}

    written = functions(body_of("tensor.py", "Tensor"))
    generated = {
        name: [(each.name, each.default) for each in inspect.signature(method).parameters.values()]
        for name, method in vars(Tensor).items()
        if inspect.isfunction(method) and method.__name__ not in written
    }
    declared = {}
    for name, given in functions(body_of("generated.pyi", "GeneratedMethods")).items():
        names = [each.arg for each in given.posonlyargs + given.args]
        required = [inspect.Parameter.empty] * (len(names) - len(given.defaults))
        defaults = [*required, *map(ast.literal_eval, given.defaults)]
        declared[name] = list(zip(names, defaults, strict=True))
    assert declared == generated
