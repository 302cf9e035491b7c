"""The manual's Python blocks run, what it names exists, and it covers the public names."""

import importlib.util
import inspect
import re
from pathlib import Path

import pytest

import pyc10d
import pyc10d.autograd
import pyc10d.nn
import pyc10d.optim
import pyc10d.parallel
import pyc10d.rpc
import pyc10d.tensor
from support.jobs import mpirun, pyc10d_run, require, run_script

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def libraries_of(source):
    return [name for name in ("torch", "jax") if f"import {name}" in source]


def marks_of(source, number):
    """Each block is a job of its own, so the quick tier has only the first of each page."""
    return [getattr(pytest.mark, name) for name in libraries_of(source) + ["slow"] * (number > 0)]


def launches_of(source):
    """A first line may give the command. A program with one of its flags needs `pyc10d run`."""
    if source.startswith("# python\n"):
        return ["python"]
    needs_torchs_variables = 'dist.init_process_group("pyc10d")' in source
    if needs_torchs_variables or re.match(r"# pyc10d run -n \d+ -", source):
        return ["run"]
    return ["run", "mpirun"] + ["python"] * ("init_rpc(" in source)


LAUNCH_MARKS = {"run": [], "mpirun": [pytest.mark.mpi], "python": [pytest.mark.slow]}
EXAMPLES = [
    pytest.param(
        source,
        launch,
        id=f"{page.name}-{number}-{launch}",
        marks=marks_of(source, number) + LAUNCH_MARKS[launch],
    )
    for page in PAGES
    for number, source in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
    for launch in launches_of(source)
]


@pytest.mark.parametrize(("source", "launch"), EXAMPLES)
def test_example(source, launch, tmp_path):
    for name in libraries_of(source):
        require(importlib.util.find_spec(name), f"{name} is not installed")
    size, *flags = (re.match(r"# pyc10d run -n (.*)", source) or [None, "2"])[1].split()
    prefix = [] if launch == "python" else {"run": pyc10d_run, "mpirun": mpirun}[launch](size)
    done = run_script(tmp_path, source, prefix + flags)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_every_public_name_and_variable_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    sources = "".join(path.read_text() for path in (ROOT / "pyc10d").rglob("*.py"))
    names = {
        *pyc10d.__all__,
        *pyc10d.nn.__all__,
        *pyc10d.optim.__all__,
        *pyc10d.parallel.__all__,
        *pyc10d.rpc.__all__,
        *pyc10d.autograd.__all__,
        *pyc10d.tensor.__all__,
        *re.findall(r"PYC10D_[A-Z_]+", sources),
    } - {"__version__"}
    assert not {name for name in names if not re.search(rf"\b{name}\b", manual)}


REFERENCE_MODULES = re.findall(r"^## `(.*)`$", (ROOT / "docs/reference.md").read_text(), re.M)


def test_the_reference_has_every_public_module():
    """`make docs` then fails if a name in the `__all__` of one of them gets no entry."""
    public = {"pyc10d"}
    for path in (ROOT / "pyc10d").rglob("*.py"):
        if re.search(r"^__all__ =", path.read_text(), re.M):
            parts = path.relative_to(ROOT).with_suffix("").parts
            public.add(".".join(parts).removesuffix(".__init__"))
    # `pyc10d` has the stores' names too.
    internal = {name for name in public if re.match(r"pyc10d\.(_|cli|store)", name)}
    assert public - internal <= set(REFERENCE_MODULES)


def is_ours(member):
    function = member.fget if isinstance(member, property) else member
    module_name = getattr(function, "__module__", None) or ""
    return inspect.isroutine(function) and module_name.startswith("pyc10d")


@pytest.mark.parametrize(
    "module_name",
    [
        pytest.param(name, marks=[pytest.mark.torch] * (name == "pyc10d.nn"))
        for name in REFERENCE_MODULES
    ],
)
def test_every_public_name_has_a_docstring(module_name):
    if module_name == "pyc10d.nn":
        require(importlib.util.find_spec("torch"), "torch is not installed")
    module = importlib.import_module(module_name)
    assert module.__doc__
    missing = []
    for name in getattr(module, "__all__", []):
        value = getattr(module, name)
        if inspect.ismodule(value):
            assert value.__name__ in REFERENCE_MODULES
        elif not (value.__doc__ if callable(value) else f"`{name}`" in module.__doc__):
            missing.append(name)
        if inspect.isclass(value):
            missing += [
                f"{name}.{member_name}"
                for member_name, member in inspect.getmembers(value, is_ours)
                if not member_name.startswith("_") and not inspect.getdoc(member)
            ]
    assert not missing


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_exist(page):
    folders = "csrc|pyc10d|tests|bench|examples|docs|tools|cmake|\\.ci"
    for path in re.findall(rf"`((?:{folders})/[\w./-]*)`", page.read_text()):
        assert (ROOT / path).exists(), path


def test_the_recipes_name_what_is_in_their_files():
    """In a step, each name in code that comes after a path is in that file."""
    steps = re.findall(r"^\d\. .*(?:\n   .*)*", (ROOT / "docs/contributing.md").read_text(), re.M)
    assert steps
    for step in steps:
        path = None
        for code in re.findall(r"`([^`]+)`", step):
            if "/" in code:
                path = ROOT / code
            elif path and path.is_file() and code.isidentifier():
                assert re.search(rf"\b{code}\b", path.read_text()), f"{code} in {path}"
