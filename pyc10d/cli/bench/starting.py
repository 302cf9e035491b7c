"""Starts ranks when no launcher has, and brings rank 0's events back.

A launcher labels its ranks' lines and hides the terminal from them, so the process that the user
started does the showing and the saving.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys

from pyc10d._launcher.outcome import shell_status
from pyc10d.cli.bench.errors import RefusalError
from pyc10d.cli.bench.reporter import Event, Listener

_MARK = "pyc10d-bench-event "


def relay(event: Event) -> None:
    print(_MARK + json.dumps(event), flush=True)


def _mpirun(asked: str | None, ranks: int) -> tuple[list[str], dict[str, str]]:
    """The command, and defaults for its environment."""
    program = shutil.which(asked) if asked else shutil.which("mpirun") or shutil.which("mpiexec")
    if program is None:
        raise RefusalError(
            f"--compare mpi needs {asked or 'mpirun'}, which was not found: "
            "install Open MPI or MPICH, or name its launcher with --mpirun"
        )
    # Variables rather than flags, since other MPIs ignore them. Ranks are left unbound, as by
    # pyc10d run, because binding would pin Gloo's threads to the core of their caller.
    defaults = {
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "OMPI_MCA_oob_tcp_if_include": "lo",
        "OMP_NUM_THREADS": "1",
    }
    if ranks > len(os.sched_getaffinity(0)):
        # Open MPI counts the machine's cores, not ours, and would spin against its own peers.
        defaults["OMPI_MCA_mpi_yield_when_idle"] = "1"
    return [program, "-n", str(ranks)], defaults


def run_ranks(
    arguments: argparse.Namespace, words: list[str], ranks: int, listener: Listener
) -> int:
    pyc10d = [sys.executable, "-m", "pyc10d"]
    if "mpi" in arguments.compare:
        prefix, defaults = _mpirun(arguments.mpirun, ranks)
    else:
        prefix, defaults = [*pyc10d, "run", "-n", str(ranks)], {}
    with subprocess.Popen(
        [*prefix, *pyc10d, "bench", "--relay", *words],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        env=defaults | dict(os.environ),
        errors="replace",
        # So that Ctrl-C reaches it once, from us: a second signal makes mpirun skip its clean-up.
        process_group=0,
    ) as job:
        assert job.stdout is not None
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: sys.exit(128 + number))
        try:
            for line in job.stdout:
                _, mark, event = line.partition(_MARK)
                if mark:
                    listener(json.loads(event))
                else:
                    sys.stderr.write(line)
        except BaseException:
            job.terminate()
            job.communicate()
            raise
    return shell_status(job.returncode)
