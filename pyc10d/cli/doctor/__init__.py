"""``pyc10d doctor``: checks that a job can start and reduce, and says what will be slow."""

import argparse
import functools
import sys

from pyc10d._launcher import Job, launch
from pyc10d.cli import options
from pyc10d.errors import DistError

_GRACE_SECONDS = 1.0


def register(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check that ranks can meet, and what will be slow",
        description="Check that ranks can meet and reduce. Run it alone or under any launcher.",
        epilog="example: mpirun -n 2 pyc10d doctor",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-n", "--ranks", type=options.rank_count, help="start this many ranks, as pyc10d run does"
    )
    parser.add_argument(
        "--timeout",
        type=options.seconds,
        default=20.0,
        metavar="SECONDS",
        help="how long to wait for the other ranks (default: %(default)g)",
    )
    parser.set_defaults(execute=functools.partial(_execute, parser))


def _execute(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if arguments.timeout == 0:
        parser.error("--timeout must be more than 0 seconds")
    if arguments.ranks:
        command = [sys.executable, "-m", "pyc10d", "doctor", "--timeout", str(arguments.timeout)]
        return launch(Job(command, arguments.ranks, _GRACE_SECONDS))
    try:
        from pyc10d.cli.doctor.checkup import examine  # `pyc10d run` does without NumPy

        examine(arguments.timeout)
    except (DistError, ValueError, OSError, ImportError) as error:
        print(f"pyc10d doctor: failed with {type(error).__name__}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
