"""pip installs a working package from a wheel, an sdist and a git URL, away from the checkout."""

import importlib.metadata
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

CHECKOUT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
LEFTOVERS = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")

PROGRAM = """
import sys
import numpy as np
import pyc10d

assert pyc10d.__file__.startswith(sys.prefix), pyc10d.__file__
pyc10d.init_process_group()
x = np.arange(3.0) + 10 * pyc10d.get_rank()
pyc10d.all_reduce(x)
print(x.tolist())
"""

# As torch finds it, on every import of torch. So it must load nothing heavy.
FIND_HOOK = """
import importlib.metadata, sys

(hook,) = importlib.metadata.entry_points(group="torch.backends")
print(hook.load().__code__.co_filename)
assert not {"pyc10d", "numpy"} & set(sys.modules)
"""

# An object is reused if its source is the same after preprocessing, so each build needs every file.
COMPILER = """#!/bin/sh -e
compile() {{ {compiler} "$@" -Og -g0; }}
for word; do
    [ "$previous" != -o ] || output=$word
    previous=$word
done
case $output in *.o) ;; *) compile "$@"; exit ;; esac
compile "$@" -E -P
known=$(dirname "$0")/$(sha256sum < "$output" | cut -d ' ' -f 1)
[ ! -e "$known" ] || exec cp "$known" "$output"
compile "$@"
cp "$output" "$known.$$"
mv "$known.$$" "$known"
"""

pytestmark = [pytest.mark.installs, pytest.mark.xdist_group("install")]


def run(*command, cwd):
    # A git hook's variables would aim these commands at the real repository.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("GIT_", "PYTHONPATH"))}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def lend(requirements, site_packages):
    """Link our own copies of these packages into an environment, so that no index is needed."""
    for requirement in map(Requirement, requirements):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        distribution = importlib.metadata.distribution(requirement.name)
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site_packages / name).exists():
                (site_packages / name).symlink_to(distribution.locate_file(name))
        lend(distribution.requires or [], site_packages)


@pytest.fixture(scope="module", autouse=True)
def quick_compiler(tmp_path_factory):
    """Optimising is most of a build's time, and has no bearing on what gets packaged.

    CFLAGS would come before setup.py's -O3, and -O0 is slow on the kernels' forced inlining.
    """
    wrapper = tmp_path_factory.mktemp("compiler") / "cc"
    compiler = os.environ.get("CC") or sysconfig.get_config_var("CC")
    wrapper.write_text(COMPILER.format(compiler=compiler))
    wrapper.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", shlex.quote(str(wrapper)))
        yield


@pytest.fixture
def source(tmp_path):
    copy = shutil.copytree(CHECKOUT, tmp_path / "source", ignore=LEFTOVERS)
    shutil.copy(CHECKOUT / ".gitignore", copy)
    return copy


def build(source, kind):
    run(sys.executable, "-m", "build", "--no-isolation", kind, cwd=source)
    (artifact,) = (source / "dist").iterdir()
    return artifact


def check_install(target, source, tmp_path):
    prefix = tmp_path / "environment"
    venv.create(prefix, symlinks=True)
    (site_packages,) = prefix.glob("lib/python*/site-packages")
    lend(PYPROJECT["project"]["dependencies"], site_packages)
    lend(PYPROJECT["build-system"]["requires"], site_packages)

    pip = [sys.executable, "-m", "pip", "--python", prefix / "bin/python"]
    offline = ["--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    run(*pip, "install", *offline, "--no-cache-dir", target, cwd=tmp_path)
    shutil.rmtree(source)

    (tmp_path / "program.py").write_text(PROGRAM)
    output = run(prefix / "bin/pyc10d", "run", "-n", "2", "program.py", cwd=tmp_path)
    assert sorted(output.splitlines()) == [f"[{rank}] [10.0, 12.0, 14.0]" for rank in (0, 1)]
    assert (site_packages / "pyc10d/py.typed").exists()
    assert run(prefix / "bin/python", "-c", FIND_HOOK, cwd=tmp_path).startswith(str(site_packages))


def test_wheel(source, tmp_path):
    wheel = build(source, "--wheel")
    assert "-cp311-abi3-" in wheel.name
    check_install(wheel, source, tmp_path)


def test_sdist(source, tmp_path):
    check_install(build(source, "--sdist"), source, tmp_path)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_url(source, tmp_path):
    settings = ["user.name=test", "user.email=test@localhost", "commit.gpgsign=false"]
    git = ["git", *(word for setting in settings for word in ("-c", setting))]
    run(*git, "init", cwd=source)
    run(*git, "add", ".", cwd=source)
    run(*git, "commit", "--no-verify", "-m", "Snapshot", cwd=source)
    check_install(f"git+{source.as_uri()}", source, tmp_path)
