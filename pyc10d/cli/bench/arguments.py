"""The command line of ``pyc10d bench``."""

import argparse
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn

from pyc10d._native import TRANSPORTS
from pyc10d.cli import options
from pyc10d.cli.bench import catalog
from pyc10d.cli.bench.errors import RefusalError
from pyc10d.cli.bench.sizes import parse_sizes

_DEFAULT_SIZES = "8:64M:8"
_EXAMPLES = """\
A list takes commas or spaces. Examples:
  pyc10d bench --collective all_reduce,broadcast --compare mpi,gloo --plot times.png
  pyc10d bench --collective ping_pong,stream --compare mpi
  mpirun -n 8 pyc10d bench --sizes 1M:64M --algorithm auto,ring --json times.json
  pyc10d bench --from times.json --plot times.svg"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # Under a launcher every rank gets here, and only one may speak.
        raise RefusalError(f"{message}; see pyc10d bench --help")


class _Joined(argparse.Action):
    """Makes one list, without repeats, of all an option's words and of all its uses."""

    def __call__(self, _: object, namespace: Any, values: Any, option: object = None) -> None:
        earlier = getattr(namespace, self.dest)
        items = [] if earlier is self.default else earlier
        items += [item for word in values for item in word]
        setattr(namespace, self.dest, list(dict.fromkeys(items)))


def _names(choices: Collection[str] = (), has_all: bool = False) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = []
        for word in text.replace(",", " ").split() or [""]:
            name = word.lower().replace("-", "_")
            # allreduce and AllReduce are as common as all_reduce.
            meant = [each for each in choices if each.replace("_", "") == name.replace("_", "")]
            if has_all and name == "all":
                names += list(choices)
            elif meant or not choices:
                names += meant or [name]
            else:
                raise argparse.ArgumentTypeError(f"{word!r} is not one of {', '.join(choices)}")
        return names

    return parse


def _path(text: str) -> Path:
    try:
        return Path(text).expanduser()
    except RuntimeError as error:
        raise argparse.ArgumentTypeError(f"{text!r} starts with an unknown user's home") from error


def _parser() -> _Parser:
    parser = _Parser(
        prog="pyc10d bench",
        description="Time and check collectives and transfers. Run it alone or under any launcher.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument

    def add_list(flag: str, parse: Callable[[str], Any], default: str, text: str) -> None:
        add(
            flag,
            nargs="+",
            action=_Joined,
            type=parse,
            default=parse(default) if default else [],
            help=text + (f" (default: {default})" if default else ""),
        )

    def listed(names: Collection[str]) -> str:
        return ", ".join(names)

    add("-n", "--ranks", type=options.rank_count, help="without a launcher, start this many (2)")
    collectives, dtypes = catalog.COLLECTIVES, catalog.DTYPES
    add_list("--collective", _names(collectives, True), "all_reduce", f"{listed(collectives)}, all")
    add_list("--sizes", parse_sizes, _DEFAULT_SIZES, "bytes, as in 1MiB or FIRST:LAST[:FACTOR]")
    add_list("--dtype", _names(dtypes, True), "float32", f"{listed(dtypes)}, all")
    add("--op", type=str.lower, choices=catalog.OPS, default="sum", help="default: %(default)s")
    add_list("--transport", _names(TRANSPORTS), "", f"{listed(TRANSPORTS)}; several take turns")
    add_list("--algorithm", _names(), "auto", "ring, tree and so on; several take turns")
    add_list("--compare", _names(catalog.RIVALS), "", "mpi (MPI through mpi4py), gloo")
    add("--mpirun", metavar="PROGRAM", help="what starts the ranks for --compare mpi (mpirun)")
    add("--turns", type=options.rank_count, default=7, help="for each library and size (7)")
    add(
        "--turn-seconds",
        type=options.seconds,
        default=0.03,
        metavar="SECONDS",
        help="how long a turn aims to last (%(default)g)",
    )
    add(
        "--timeout",
        type=options.seconds,
        default=120.0,
        metavar="SECONDS",
        help="how long pyc10d and Gloo wait for a rank (%(default)g)",
    )
    add("--json", type=_path, metavar="FILE", help="save results, machine, versions and method")
    add("--csv", type=_path, metavar="FILE", help="save the results")
    add("--plot", type=_path, metavar="FILE", help="draw time against size, as .png or .svg")
    add("--from", dest="source", type=_path, metavar="FILE", help="show a saved --json instead")
    add("--relay", action="store_true", help=argparse.SUPPRESS)
    return parser


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    arguments = parser.parse_args(words)
    if arguments.source:
        for name, value in vars(arguments).items():
            is_allowed = name in ("source", "json", "csv", "plot")
            if not is_allowed and value != parser.get_default(name):
                parser.error(f"--from shows a whole saved run: drop --{name.replace('_', '-')}")
    if arguments.timeout == 0:
        parser.error("--timeout must be more than 0 seconds")
    if arguments.ranks == 1:
        parser.error("a collective needs two ranks or more: raise -n")
    if any(catalog.COLLECTIVES[name].reduces for name in arguments.collective):
        for dtype in arguments.dtype:
            if arguments.op in (catalog.BITWISE_OPS if "float" in dtype else ["avg"]):
                parser.error(f"{dtype} has no {arguments.op}: choose another --op or --dtype")
    arguments.sizes = sorted(arguments.sizes)
    return arguments
