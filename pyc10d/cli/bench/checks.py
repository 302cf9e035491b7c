"""Finds what would spoil a run, before the run."""

import argparse
import os
import tempfile
from importlib.util import find_spec
from pathlib import Path

from pyc10d.cli.bench.errors import RefusalError
from pyc10d.cli.bench.sizes import format_size

# Input, its original, output, the expected output, and one for temporaries and shared arrays.
_ARRAYS_A_RANK = 5


def _require(module: str, purpose: str, extra: str) -> None:
    if find_spec(module) is None:
        raise RefusalError(f"{purpose} needs {module}: pip install 'pyc10d[{extra}]'")


def _check_writable(flag: str, path: Path) -> None:
    """Leaves an earlier file as it is, in case this run fails."""
    try:
        if not path.exists():
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
        elif not path.is_fifo():  # closing a pipe would end its reader
            path.open("a").close()
    except OSError as error:
        raise RefusalError(
            f"cannot write {flag} {path}: {error.strerror}. "
            "Name a file in a folder that exists and that you may write to."
        ) from None


def check_outputs(arguments: argparse.Namespace) -> None:
    taken = {os.path.realpath(arguments.source): "--from"} if arguments.source else {}
    for name in ("json", "csv", "plot"):
        if path := getattr(arguments, name):
            flag = f"--{name}"
            if (other := taken.setdefault(os.path.realpath(path), flag)) != flag:
                raise RefusalError(f"{other} and {flag} both name {path}: give each its own file")
            _check_writable(flag, path)
    if arguments.plot:
        if arguments.plot.suffix.lower() not in (".png", ".svg"):
            raise RefusalError(f"--plot {arguments.plot} must end in .png or .svg")
        _require("matplotlib", "--plot", "bench")


def check_host(arguments: argparse.Namespace, local_ranks: int) -> None:
    if "bfloat16" in arguments.dtype:
        _require("ml_dtypes", "--dtype bfloat16", "bench")
    if "mpi" in arguments.compare:
        _require("mpi4py", "--compare mpi", "mpi")
    if "gloo" in arguments.compare:
        _require("torch", "--compare gloo", "torch")
    largest = max(arguments.sizes)
    needed = largest * _ARRAYS_A_RANK * local_ranks
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory and arguments.collective != ["barrier"]:
        raise RefusalError(
            f"arrays of {format_size(largest)} would take {needed / 2**30:.1f} GiB of this host's "
            f"{memory / 2**30:.1f} GiB of memory: lower --sizes, or use fewer ranks"
        )
