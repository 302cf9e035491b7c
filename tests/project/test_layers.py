"""Each folder uses only those before it."""

import ast
import graphlib
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
C_LAYERS = [
    *("include", "base", "reduce", "schedule", "transport", "wireup", "msg", "fault"),
    *("intranode", "coll", "p2p", "am", "api"),
]
PYTHON_LAYERS = [
    *("_version", "errors", "_timeouts", "_blocking", "_torch", "_pickling", "reduce_op"),
    *("_context_vars", "futures", "_native"),
    *(
        "_net",
        "_launcher",
        "store",
        "rendezvous",
        "group",
        "rpc",
        "tensor",
        "autograd",
        "optim",
        "nn",
    ),
    *("parallel", "torch_backend", "MPI", "_spawn", "testing"),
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


@pytest.fixture(scope="module")
def c_symbols(tmp_path_factory):
    """By source file, the global symbols that its object defines, and those that it uses."""
    core, target = ROOT / "csrc", tmp_path_factory.mktemp("objects") / "file.o"
    symbols = {}
    for path in core.rglob("*.c"):
        # Unoptimised, so that no call is left out. Inlining the kernels would take a minute.
        flags = ["-std=c11", "-O0", "-w", "-Dalways_inline=unused", "-D_GNU_SOURCE", f"-I{core}"]
        subprocess.run(["cc", *flags, "-c", path, "-o", target], check=True)
        listing = subprocess.check_output(["nm", "--extern-only", "-P", target], text=True)
        kinds = dict(line.split()[:2] for line in listing.splitlines())
        used = {name for name, kind in kinds.items() if kind == "U"}
        symbols[path.relative_to(core)] = (kinds.keys() - used, used)
    return symbols


@pytest.mark.slow
@pytest.mark.xdist_group("c_symbols")
def test_c_files_use_no_later_folder_and_form_no_circle(c_symbols):
    home = {name: path for path, (defined, _) in c_symbols.items() for name in defined}
    uses = {path: used & home.keys() for path, (_, used) in c_symbols.items()}
    assert any(uses.values())
    for path, names in uses.items():
        for name in names:
            assert C_LAYERS.index(home[name].parts[0]) <= C_LAYERS.index(path.parts[0]), (
                path,
                name,
            )
    graph = {path: {home[name] for name in names} for path, names in uses.items()}
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which names the files


@pytest.mark.slow
@pytest.mark.xdist_group("c_symbols")
def test_public_symbols_are_defined_in_api(c_symbols):
    headers = "".join(path.read_text() for path in (ROOT / "csrc/include").iterdir())
    public = set(re.findall(r"\b(pyc_\w+)\(", headers))
    in_api = [defined for path, (defined, _) in c_symbols.items() if path.parts[0] == "api"]
    elsewhere = public - set().union(*in_api)
    # Lower folders use these themselves, or they only open a struct of one.
    allowed = r"pyc_(last_error|\w+_name|op_supports|collective_has_algorithm|shared_\w+)"
    assert [name for name in elsewhere if not re.fullmatch(allowed, name)] == []


def test_python_imports():
    for path in (ROOT / "pyc10d").rglob("*.py"):
        layer = path.relative_to(ROOT / "pyc10d").parts[0].removesuffix(".py")
        for module in imported_modules(path):
            package, used, *_ = [*module.split("."), "__init__"]
            if package == "pyc10d":
                used = used if used in PYTHON_LAYERS else "__init__"
                assert PYTHON_LAYERS.index(used) <= PYTHON_LAYERS.index(layer), relative(path)
            assert layer == "_native" or "_native._core" not in module, relative(path)


def test_only_the_binding_touches_cffi():
    for path in (ROOT / "pyc10d").rglob("*.py"):
        if path.parent.name != "_native":
            modules = (each for each in imported_modules(path) if not each.startswith("numpy."))
            used = {part for module in modules for part in module.split(".")}
            assert not used & {"cffi", "_cffi_backend", "_core", "ffi", "lib"}, relative(path)


def attributes(path):
    return [node for node in ast.walk(ast.parse(path.read_text())) if type(node) is ast.Attribute]


@pytest.mark.parametrize("layer", ["rpc", "parallel", "torch_backend", "MPI"])
def test_upper_layers_use_no_private_member_of_a_process_group(layer):
    own = attributes(ROOT / "pyc10d/group/process_group.py")
    private = {node.attr for node in own if re.match("_[^_]", node.attr)}
    assert "_communicator" in private
    for path in (ROOT / "pyc10d" / layer).rglob("*.py"):
        for node in attributes(path):
            is_own = ast.unparse(node.value) == "self"
            assert is_own or node.attr not in private, f"{relative(path)}:{node.lineno}"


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
