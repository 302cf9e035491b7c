"""``pyc10d bench``: times collectives, alone or beside MPI and Gloo.

    arguments, sizes, catalog   what was asked for
    command, checks, starting   refuses what cannot work, and starts ranks if no launcher has
    session, timing, cases      what each rank does
    sides/                      the libraries, one file each, and the patterns that they share
    reporter, table, progress   what the user sees
    record, plot                the files

The parser is made only once this command is chosen, so that the others do not wait for it.
"""

import argparse


def register(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    # No word can start with this prefix, so all of them reach `words`, --help too.
    parser = subparsers.add_parser(
        "bench", help="time collectives, beside MPI and Gloo", add_help=False, prefix_chars="\0"
    )
    parser.add_argument("words", nargs=argparse.REMAINDER)
    parser.set_defaults(execute=_execute)


def _execute(arguments: argparse.Namespace) -> int:
    from pyc10d.cli.bench.command import execute

    return execute(arguments.words)
