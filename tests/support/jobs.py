"""Runs a function on real processes, one a rank, and collects what became of each."""

import contextlib
import multiprocessing
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import textwrap
import time
import traceback
import uuid
from dataclasses import dataclass
from multiprocessing.connection import wait

import cloudpickle
import numpy as np
import pytest

import pyc10d

# A hang fails its test after this long. No test measures speed.
PATIENCE_S = 120

IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))

# Ranks fork from a server that has done the imports, and has no threads and no job of its own.
# Python 3.11's server lacks our sys.path and ignores what it cannot import, so name only packages.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["pyc10d._api", "pyc10d.rpc", "pytest", "hypothesis.strategies", "cloudpickle", "ml_dtypes"]
)


@dataclass
class Outcome:
    value: object = None
    error: BaseException | None = None
    trace: str = ""
    exit_code: int | None = None


def _rank_main(pickled, rank, environment, results):
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        outcome = Outcome(value=cloudpickle.loads(pickled)(rank))
    except pytest.fail.Exception as failure:
        outcome = Outcome(error=AssertionError(str(failure)), trace=traceback.format_exc())
    except BaseException as error:
        outcome = Outcome(error=error, trace=traceback.format_exc())
    results.send_bytes(cloudpickle.dumps(outcome))


def launcher_variables(rank, size, job):
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    return {"PYC10D_JOB_ID": job} | ranks


def spawn(function, count, env=lambda index: {}, stuck=()):
    """Runs function(index) on `count` processes. Those in `stuck` are killed after the others."""
    processes, readers = [], {}
    outcomes = [Outcome() for _ in range(count)]
    deadline = time.monotonic() + PATIENCE_S
    try:
        for index in range(count):
            reader, writer = _context.Pipe(duplex=False)
            environment = dict(os.environ) | {name: str(v) for name, v in env(index).items()}
            arguments = (cloudpickle.dumps(function), index, environment, writer)
            processes.append(_context.Process(target=_rank_main, args=arguments))
            processes[-1].start()
            writer.close()
            readers[reader] = index
        while awaited := [reader for reader, index in readers.items() if index not in stuck]:
            ready = wait(awaited, deadline - time.monotonic())
            assert ready, f"{sorted(readers.values())} hung\n" + "".join(o.trace for o in outcomes)
            for reader in ready:
                index = readers.pop(reader)
                with contextlib.suppress(EOFError), reader:
                    outcomes[index] = cloudpickle.loads(reader.recv_bytes())
        for index, process in enumerate(processes):
            if index not in stuck:
                process.join(deadline - time.monotonic())
                assert process.exitcode is not None, f"process {index} hung at exit"
                outcomes[index].exit_code = process.exitcode
    finally:
        for process in processes:
            process.kill()
            process.join()
        for reader in readers:
            reader.close()
    return outcomes


def values_of(outcomes):
    failures = [
        f"rank {i}: {o.trace or o.exit_code}"
        for i, o in enumerate(outcomes)
        if o.error or o.exit_code
    ]
    assert not failures, "\n".join(failures)
    return [outcome.value for outcome in outcomes]


def launch(function, size, env=None, stuck=()):
    """Like a launcher: each rank is told its place, and function(rank) does the rest."""
    job = uuid.uuid4().hex
    return spawn(function, size, lambda r: launcher_variables(r, size, job) | (env or {}), stuck)


def attempt(function, size, transport="auto", *, timeout=PATIENCE_S / 2, env=None, stuck=()):
    """Runs function(rank, size) in a job, and returns each rank's Outcome."""

    def in_job(rank):
        pyc10d.init_process_group(transport=transport, timeout=timeout)
        return function(rank, size)

    return launch(in_job, size, env, stuck)


def run(function, size, transport="auto", **options):
    """The same for a job that must succeed; returns each rank's value."""
    return values_of(attempt(function, size, transport, **options))


def held():
    """How many descriptors, threads and shared mappings this process has."""
    with open("/proc/self/maps") as maps:
        shared = maps.read().count("memfd:pyc10d")
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), shared


def await_file(path):
    while not path.exists():
        time.sleep(0.01)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def sum_of_ranks():
    total = np.array([pyc10d.get_rank() + 1])
    pyc10d.all_reduce(total)
    return pyc10d.get_rank(), pyc10d.get_world_size(), int(total[0])


def sums_of_ranks(size):
    return [(rank, size, size * (size + 1) // 2) for rank in range(size)]


def free_port():
    """Below the range from which the kernel hands ports to whoever asks next.

    Tests that run side by side draw from different ports.
    """
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    while True:
        port = random.SystemRandom().randrange(21000 + worker, 32000, workers)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def require(condition, reason):
    """Skips where something optional is missing, but never in CI, which installs it all."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def mpirun(size, program="mpirun"):
    require(shutil.which(program), f"{program} is not installed")
    version = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    flags = ["--oversubscribe", "--allow-run-as-root"] if "open-mpi" in version.lower() else []
    return [program, *flags, "-n", str(size)]


def pyc10d_run(size):
    return [sys.executable, "-m", "pyc10d", "run", "-n", str(size)]


def run_script(folder, source, prefix=(), **options):
    """Runs a whole program behind a launcher's command, and returns the finished process."""
    path = folder / "program.py"
    path.write_text(textwrap.dedent(source))
    command = [*prefix, sys.executable, str(path)]
    options = {"stdin": subprocess.DEVNULL, "timeout": PATIENCE_S, "cwd": folder} | options
    return subprocess.run(command, capture_output=True, text=True, **options)
