"""The supervisor as a program of its own, for `spawn`, whose caller plays the front.

The caller may have threads, so it cannot fork a supervisor, and it keeps its signals to itself.
"""

import contextlib
import json
import os
import signal
import sys

from pyc10d._launcher.job import Job
from pyc10d._launcher.supervisor import STOP_SIGNALS, Supervisor


def python_command(module: str, *arguments: str) -> list[str]:
    """Calls the module's `main` in a new interpreter, which has the `sys.path` of this one."""
    path = [entry for entry in sys.path if isinstance(entry, str)]
    code = f"import sys; sys.path[:] = {path!a}; from {module} import main; main(*sys.argv[1:])"
    return [sys.executable, "-c", code, *arguments]


def main(job: str, channel: str) -> None:
    """The socket `channel` brings signals' numbers, and takes a line for each rank that ends."""
    descriptor = int(channel)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)

    def report(rank: int, code: int) -> None:
        with contextlib.suppress(ConnectionError):  # the supervisor is about to see why
            os.write(descriptor, f"{rank} {code}\n".encode())

    os._exit(Supervisor(Job(**json.loads(job)), descriptor, report).run())
