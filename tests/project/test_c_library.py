"""A C program gets libpyc10d by each way in the manual, and its example runs."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pyc10d
from support.hosts import Network
from support.jobs import PATIENCE_S, require

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/c"
PAGE = (ROOT / "docs/c-library.md").read_text()
RESULT = "3 ranks, whose numbers add up to 3\n"

# It has tests of its own, no build type, and flags that do not suit the core.
PARENT = """
cmake_minimum_required(VERSION 3.21)
project(parent LANGUAGES C)
include(CTest)
add_compile_options(-Wall -Wextra -Wpedantic -Werror -ffast-math)
add_subdirectory(pyc10d)
add_executable(all_reduce pyc10d/examples/c/all_reduce.c)
target_link_libraries(all_reduce PRIVATE pyc10d::pyc10d)
"""

pytestmark = [pytest.mark.installs, pytest.mark.xdist_group("c_library")]


def run(*command, **variables):
    """Its output. Compilers and CMake warn on the other stream, which must be empty."""
    env = os.environ | {name: str(value) for name, value in variables.items()}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and not done.stderr, done.stdout + done.stderr
    return done.stdout


def build(source, target, *options):
    run("cmake", "-S", source, "-B", target, *options)
    run("cmake", "--build", target, "--parallel", str(len(os.sched_getaffinity(0))))
    return target


def pipeline(program, hosts=(None, None, None)):
    prefixes = [" ".join(host.prefix) if host else "" for host in hosts]
    ranks = [f"{prefix} '{program}' {rank} {len(hosts)}" for rank, prefix in enumerate(prefixes)]
    return ["timeout", str(PATIENCE_S), "bash", "-o", "pipefail", "-c", " | ".join(ranks)]


def run_on_loopback(program, **variables):
    return run(*pipeline(program), PYC10D_SOCKET_IFNAME="lo", **variables)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    source = tmp_path_factory.mktemp("parent")
    (source / "CMakeLists.txt").write_text(PARENT)
    (source / "pyc10d").symlink_to(ROOT)
    return build(source, source / "build", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON")


@pytest.fixture(scope="module")
def prefix(parent, tmp_path_factory):
    """An installation that has been moved since."""
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", parent, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_add_subdirectory(parent):
    assert run_on_loopback(parent / "all_reduce") == RESULT
    assert "Total Tests: 0" in run("ctest", "--test-dir", parent, "--show-only")
    entries = json.loads((parent / "compile_commands.json").read_text())
    ours = [entry["command"] for entry in entries if "/csrc/" in entry["file"]]
    (theirs,) = [entry["command"] for entry in entries if "/csrc/" not in entry["file"]]
    assert ours and all(re.search("-ffast-math.* -fno-fast-math.* -O3", line) for line in ours)
    assert "-O3" not in theirs and "_GNU_SOURCE" not in theirs


def test_find_package(prefix, tmp_path):
    assert [path.name for path in (prefix / "include").iterdir()] == ["pyc10d.h"]
    built = build(EXAMPLE, tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    assert run_on_loopback(built / "all_reduce") == RESULT


def test_pkg_config(prefix, tmp_path):
    require(shutil.which("pkg-config"), "pkg-config is not installed")
    (folder,) = prefix.rglob("pkgconfig")
    version = run("pkg-config", "--modversion", "pyc10d", PKG_CONFIG_PATH=folder)
    assert version.strip() == pyc10d.__version__
    flags = run("pkg-config", "--cflags", "--libs", "pyc10d", PKG_CONFIG_PATH=folder).split()
    run("cc", EXAMPLE / "all_reduce.c", *flags, "-o", tmp_path / "all_reduce")
    assert run_on_loopback(tmp_path / "all_reduce", LD_LIBRARY_PATH=folder.parent) == RESULT


def test_the_page_shows_the_example():
    source = " ".join((EXAMPLE / "all_reduce.c").read_text().split())
    blocks = re.findall(r"```c\n(.*?)```", PAGE, re.S)
    assert blocks and RESULT in PAGE
    for block in blocks:
        assert " ".join(block.split()) in source
    header = (ROOT / "csrc/include/pyc10d.h").read_text()
    for name in re.findall(r"`((?:pyc|PYC)_\w+)", PAGE):
        assert re.search(rf"\b{name}\b", header), name


@pytest.mark.namespaces
@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_across_hosts(parent, family, tmp_path):
    """Each host's first address is a bridge's, which leads nowhere."""
    with Network(tmp_path, ipv4=family == "ipv4", ipv6=family == "ipv6") as network:
        hosts = [network[0], network[1], network[0]]
        assert run(*pipeline(parent / "all_reduce", hosts)) == RESULT
        assert run(*pipeline(parent / "all_reduce", hosts), PYC10D_PORT_RANGE="5000-5001") == RESULT
