"""Every Python block in the manual is a whole program, and runs."""

import importlib.util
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
from jobs import pyc10d_run, require, run_script

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = [
    pytest.param(source, id=f"{page.name}-{number}")
    for page in PAGES
    for number, source in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
]


@pytest.mark.parametrize("source", EXAMPLES)
def test_example(source, tmp_path):
    if "import torch" in source:
        require(importlib.util.find_spec("torch"), "torch is not installed")
    size, *flags = (re.match(r"# pyc10d run -n (.*)", source) or [None, "2"])[1].split()
    done = run_script(tmp_path, source, pyc10d_run(size) + flags)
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
