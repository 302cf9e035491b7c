"""``pyc10d run``: turns the command line into a job for the launcher."""

import argparse
import functools
import os
import shutil
import sys

from pyc10d._launcher import Job, launch
from pyc10d.cli import options


def register(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a program as several ranks on this host",
        description="Run a program as several ranks on this host. No MPI is needed.",
        usage="%(prog)s -n RANKS [options] (SCRIPT.py | -m MODULE | PROGRAM) [ARGUMENT ...]",
        epilog="example: pyc10d run -n 4 train.py --epochs 10",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-n", "--ranks", type=options.rank_count, required=True, help="how many ranks to start"
    )
    parser.add_argument(
        "-m", "--module", action="store_true", help="run a Python module, as python -m does"
    )
    parser.add_argument(
        "--grace",
        type=options.seconds,
        default=5.0,
        metavar="SECONDS",
        help="how long a rank that was told to stop has until it is killed (default: %(default)g)",
    )
    parser.add_argument(
        "--keep-going",
        action="store_true",
        help="let the other ranks live on when one dies or fails, so that they can shrink_group()",
    )
    parser.add_argument(
        "--respawn",
        type=_count,
        metavar="N",
        help="as --keep-going, and start up to N replacements, for grow_group(replace=True)",
    )
    parser.add_argument(
        "--replace-gloo",
        action="store_true",
        help="give a torch program pyc10d where it asks for Gloo; sets PYC10D_REPLACE_GLOO=1",
    )
    parser.add_argument(
        "--stdin",
        type=_rank_or_none,
        default=0,
        metavar="RANK",
        help="the rank that reads the standard input, as pdb does, or none (default: 0)",
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(execute=functools.partial(_execute, parser))


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"expected how many, as in --respawn 3, not {text!r}")
    return int(text)


def _rank_or_none(text: str) -> int | None:
    if text.strip().lower() == "none":
        return None
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"expected a rank's number or none, not {text!r}")
    return int(text)


def _execute(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        parser.error("nothing to run: name a script, module or program, as in -n 2 train.py")
    if (arguments.stdin or 0) >= arguments.ranks:
        parser.error(f"--stdin {arguments.stdin} names no rank: the last is {arguments.ranks - 1}")
    try:
        start = [sys.executable, "-m", words[0]] if arguments.module else _start_of(words[0])
    except ValueError as error:
        parser.error(str(error))
    if arguments.replace_gloo:
        os.environ["PYC10D_REPLACE_GLOO"] = "1"
    job = Job(
        [*start, *words[1:]],
        arguments.ranks,
        arguments.grace,
        keeps_going=arguments.keep_going or arguments.respawn is not None,
        respawns=arguments.respawn or 0,
        stdin_rank=arguments.stdin,
    )
    return launch(job)


def _start_of(name: str) -> list[str]:
    """The words that start `name`, checked here so that a typo is reported once."""
    if name.endswith((".py", ".pyz")):
        if not os.path.isfile(name):
            raise ValueError(f"there is no script {name!r}: check the path from {os.getcwd()}")
        return [sys.executable, name]
    if shutil.which(name):
        return [name]
    if os.path.isdir(name):
        raise ValueError(f"{name!r} is a directory: name a script in it, or use -m for a package")
    if not os.path.exists(name):
        raise ValueError(
            f"there is no program {name!r} here or on PATH: check the name, "
            "or put -m before a Python module"
        )
    if not os.access(name, os.X_OK):
        raise ValueError(f"{name!r} is not executable: chmod +x it, or name its interpreter first")
    return [os.path.join(os.curdir, name)]
