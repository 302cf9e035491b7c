"""Each folder uses only those before it."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
C_LAYERS = ["include", "base", "reduce", "schedule", "transport", "host", "engine", "api"]
PYTHON_LAYERS = [
    *("_version", "errors", "_timeouts", "_blocking", "_torch", "_pickling", "reduce_op"),
    *("_context_vars", "futures", "_native"),
    *("_net", "store", "rendezvous", "group", "rpc", "tensor", "autograd", "optim", "nn"),
    *("parallel", "torch_backend"),
    *("_api", "__init__", "cli", "__main__"),
]


def relative(path):
    return str(path.relative_to(ROOT))


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_c_includes():
    for path in (ROOT / "csrc").rglob("*.[ch]"):
        own = C_LAYERS.index(path.relative_to(ROOT / "csrc").parts[0])
        for folder in re.findall(r'#include "(\w+)/', path.read_text()):
            assert C_LAYERS.index(folder) <= own, relative(path)


def test_python_imports():
    for path in (ROOT / "pyc10d").rglob("*.py"):
        layer = path.relative_to(ROOT / "pyc10d").parts[0].removesuffix(".py")
        for module in imported_modules(path):
            package, used, *_ = [*module.split("."), "__init__"]
            if package == "pyc10d":
                used = used if used in PYTHON_LAYERS else "__init__"
                assert PYTHON_LAYERS.index(used) <= PYTHON_LAYERS.index(layer), relative(path)
            assert layer == "_native" or "_native._core" not in module, relative(path)


def test_schedules_can_make_no_system_call():
    for path in (ROOT / "csrc/schedule").iterdir():
        assert set(re.findall("#include <(.*)>", path.read_text())) <= {"string.h"}, relative(path)


def test_the_list_of_sources_is_complete():
    core = ROOT / "csrc"
    listed = [line for line in (core / "sources.txt").read_text().splitlines() if line[0] != "#"]
    assert listed == sorted(str(path.relative_to(core)) for path in core.rglob("*.c"))


def test_the_binding_counts_references_to_constants():
    """From Python 3.12 on these macros do not, and a wheel built there must run on 3.11."""
    for path in (ROOT / "pyc10d/_native").glob("*.[ch]"):
        assert "Py_RETURN_" not in path.read_text(), relative(path)
