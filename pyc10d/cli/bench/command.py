"""Decides this process's part: to show a saved run, to start ranks, or to be one."""

import argparse
import contextlib
import os
import signal
import sys

from pyc10d.cli.bench import checks, record, session, starting
from pyc10d.cli.bench.arguments import parse
from pyc10d.cli.bench.errors import RefusalError, WrongResultError
from pyc10d.cli.bench.reporter import Reporter
from pyc10d.errors import DistError
from pyc10d.rendezvous import launcher
from pyc10d.rendezvous.join import choose_transport

_DEFAULT_RANKS = 2


def execute(words: list[str]) -> int:
    launch = None
    try:
        try:
            launch = launcher.detect()
            choose_transport(None)
        except ValueError as error:
            raise RefusalError(str(error)) from None
        return _dispatch(parse(words), words, launch)
    except (RefusalError, WrongResultError) as error:
        # The others leave with success, or the launcher might kill rank 0 before it has spoken.
        if launch and launch.rank > 0:
            return 0
        print(f"pyc10d bench: {error}", file=sys.stderr)
        return 2 if isinstance(error, RefusalError) else 1
    except BrokenPipeError:
        # Python flushes at exit, and would complain of the same pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (DistError, OSError, MemoryError) as error:
        print(f"pyc10d bench: failed with {type(error).__name__}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _dispatch(
    arguments: argparse.Namespace, words: list[str], launch: launcher.Launch | None
) -> int:
    with contextlib.closing(Reporter(arguments)) as reporter:
        if arguments.source:
            if launch is None or launch.rank == 0:
                checks.check_outputs(arguments)
                reporter.replay(record.load(arguments.source))
        elif launch is None:
            ranks = arguments.ranks or _DEFAULT_RANKS
            checks.check_outputs(arguments)
            checks.check_host(arguments, ranks)
            return starting.run_ranks(arguments, words, ranks, reporter)
        else:
            _check_launch(arguments, launch)
            session.take_part(arguments, launch, starting.relay if arguments.relay else reporter)
    return 0


def _check_launch(arguments: argparse.Namespace, launch: launcher.Launch) -> None:
    if launch.size < 2:
        raise RefusalError(f"{launch.launcher} gave this job one rank: start two or more")
    if arguments.ranks not in (None, launch.size):
        raise RefusalError(f"{launch.launcher} has started {launch.size} ranks already: drop -n")
    has_mpi = launch.is_mpi or (launch.launcher == launcher.SRUN)
    if "mpi" in arguments.compare and not has_mpi:
        raise RefusalError(
            f"MPI cannot start under {launch.launcher}: for --compare mpi, "
            "run pyc10d bench alone or under mpirun"
        )
