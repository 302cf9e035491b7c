"""Starts the ranks as processes of this host, under the supervisor of `pyc10d run`."""

import codecs
import contextlib
import contextvars
import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from typing import IO, Any, TextIO

from pyc10d._launcher import Job, embedded
from pyc10d._launcher.outcome import describe_exit
from pyc10d._net import settings
from pyc10d._spawn.caller import Member
from pyc10d.errors import DistBackendError, PeerLostError
from pyc10d.rendezvous.server import Listeners
from pyc10d.store import lifetime

_GRACE_S = 1.0
# The supervisor needs the grace period, and a second each for the ranks' helpers and the output.
_LAST_S = _GRACE_S + 3
_FINISH_S = 0.05
# The caller's own job may be using these.
_NOT_INHERITED = ("MASTER_ADDR", "MASTER_PORT")


def _copy(pipe: IO[bytes], stream: TextIO) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with pipe:
        while data := os.read(pipe.fileno(), 1 << 16):
            with contextlib.suppress(OSError, ValueError):  # the ranks must not block
                stream.write(decoder.decode(data))
                stream.flush()


def _destination(stream: TextIO | None, original: TextIO | None) -> int | None:
    """Output follows sys.stdout into a notebook's cell or a test's report."""
    if stream is None or getattr(stream, "closed", False):
        return subprocess.DEVNULL
    stream.flush()
    return None if stream is original else subprocess.PIPE


class Processes:
    def __init__(self, size: int) -> None:
        self.key = settings.text("PYC10D_JOB_KEY") or os.urandom(32).hex()
        self._size = size
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._copiers: list[threading.Thread] = []
        self._reports = b""
        self._codes: dict[int, int] = {}

    def after_fork(self) -> None:
        """The supervisor learns of this process's death when the channel closes."""
        self._channel.close()

    def start(self, listeners: Listeners) -> None:
        address = json.dumps(listeners.address)
        command = embedded.python_command("pyc10d._spawn.rank", address, *sys.argv)
        job = json.dumps(dataclasses.asdict(Job(command, self._size, _GRACE_S)))
        inherited = {name: os.environ[name] for name in os.environ.keys() - _NOT_INHERITED}
        self._channel, theirs = socket.socketpair()
        self._channel.setblocking(False)
        lifetime.watch_forks(self)
        with theirs:
            self._supervisor = subprocess.Popen(
                embedded.python_command(embedded.__name__, job, str(theirs.fileno())),
                env=inherited | {"PYC10D_JOB_KEY": self.key},
                stdin=subprocess.DEVNULL if sys.__stdin__ is None else None,
                stdout=_destination(sys.stdout, sys.__stdout__),
                stderr=_destination(sys.stderr, sys.__stderr__),
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that Ctrl-C reaches only the caller
            )
        self._copy(self._supervisor.stdout, sys.stdout)
        self._copy(self._supervisor.stderr, sys.stderr)

    def _copy(self, pipe: IO[bytes] | None, stream: Any) -> None:
        if pipe is not None:
            # Jupyter finds a line's cell through the context.
            run = contextvars.copy_context().run
            copier = threading.Thread(target=run, args=(_copy, pipe, stream), daemon=True)
            copier.start()
            self._copiers.append(copier)

    def _read_reports(self) -> bool:
        """True if the supervisor has ended, so that there will be no more."""
        has_ended = False
        try:
            while data := self._channel.recv(1 << 16):
                self._reports += data
            has_ended = True
        except BlockingIOError:
            pass
        *lines, self._reports = self._reports.split(b"\n")
        self._codes |= {int(rank): int(code) for rank, code in map(bytes.split, lines)}
        if has_ended and len(self._codes) < self._size:
            assert self._supervisor is not None
            raise DistBackendError(
                f"the job's supervisor {describe_exit(self._supervisor.wait())}. Its output may "
                "say why."
            )
        return has_ended

    def check_arrivals(self, members: list[Member], has_deadline: bool) -> None:
        self._read_reports()
        for rank, code in self._codes.items():
            raise DistBackendError(
                f"rank {rank} {describe_exit(code)} while it was starting. Its output may say why.",
                [rank],
            )

    def place(self, members: list[Member]) -> list[tuple[Member, dict[str, str]]]:
        return [(member, {}) for member in sorted(members, key=lambda each: each.hello["rank"])]

    def describe_end(self, rank: int, is_connected: bool) -> str | None:
        self._read_reports()
        if rank not in self._codes:
            return None
        return f"{describe_exit(self._codes[rank])} before its function had returned"

    def has_finished(self) -> bool:
        assert self._supervisor is not None
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._supervisor.wait(_FINISH_S)
        has_ended = self._read_reports()
        for rank, code in self._codes.items():
            if code:
                story = f"rank {rank} {describe_exit(code)} after its function had returned"
                raise PeerLostError(story, [rank], group_survived=False)
        return has_ended

    def close(self) -> None:
        if self._supervisor is None:  # after Ctrl-C there may be one, which ends with the channel
            if hasattr(self, "_channel"):
                self._channel.close()
            return
        try:
            # Even after a second Ctrl-C, closing the channel has the supervisor kill the ranks.
            with self._channel, contextlib.suppress(OSError, subprocess.TimeoutExpired):
                self._channel.send(bytes([signal.SIGTERM]), socket.MSG_NOSIGNAL)
                self._supervisor.wait(_LAST_S)
        finally:
            self._supervisor.wait()
        for copier in self._copiers:
            copier.join()
