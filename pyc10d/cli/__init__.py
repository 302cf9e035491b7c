"""The ``pyc10d`` command.

Each subcommand is a module whose ``register`` adds a parser and sets ``execute`` on it.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

from pyc10d._version import __version__

_SUBCOMMANDS = ("run", "bench", "doctor", "trace")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="pyc10d", description="Collective communication for CPUs.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"pyc10d {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    argv = sys.argv[1:] if argv is None else argv
    # Loading the others would delay the start of every job.
    for name in argv[:1] if argv and argv[0] in _SUBCOMMANDS else _SUBCOMMANDS:
        importlib.import_module(f"pyc10d.cli.{name}").register(subparsers)
    arguments = parser.parse_args(argv)
    status: int = arguments.execute(arguments)
    return status
