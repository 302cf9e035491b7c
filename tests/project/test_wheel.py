"""What `make wheels` builds is portable, and trains the network where there is no compiler."""

import platform
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import pyc10d
from support.jobs import require

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / "build/conda/toolchain/bin"

pytestmark = [pytest.mark.deep, pytest.mark.xdist_group("wheel")]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel():
    require(TOOLS.exists() or shutil.which("micromamba"), "micromamba is not installed")
    run("make", "wheels", cwd=ROOT)
    (path,) = (ROOT / "dist").glob("*.whl")
    return path


def test_it_needs_only_an_old_glibc(wheel, tmp_path):
    tag = f"cp311-abi3-manylinux_2_28_{platform.machine()}"
    assert wheel.name == f"pyc10d-{pyc10d.__version__}-{tag}.whl"
    report = " ".join(run(TOOLS / "auditwheel", "show", wheel).split())
    assert int(re.search(r'platform tag: "manylinux_2_(\d+)_', report)[1]) <= 28, report
    with zipfile.ZipFile(wheel) as archive:
        (name,) = [name for name in archive.namelist() if ".so" in name]
        extension = archive.extract(name, tmp_path)
    # Nothing may be looked for in a folder of the machine that built it.
    assert not run(TOOLS / "patchelf", "--print-rpath", extension).strip()


def test_it_trains_without_a_compiler(wheel, tmp_path, monkeypatch):
    run(sys.executable, "-m", "venv", tmp_path / "environment")
    shutil.copy(ROOT / "examples/train_digits.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "environment/bin"))
    for name in ("CC", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)
    assert not any(map(shutil.which, ("cc", "gcc", "clang")))

    run("pip", "install", "--only-binary", ":all:", "--no-compile", f"{wheel}[examples]")
    assert run("python", "-c", "import pyc10d; print(pyc10d.__file__)").startswith(str(tmp_path))
    output = run("pyc10d", "run", "-n", "2", "train_digits.py")
    assert "world size 2" in output
    assert float(re.search(r"test accuracy (\S+)%", output)[1]) >= 95
