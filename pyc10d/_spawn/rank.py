"""A rank's side: runs the caller's task, and leaves the process as it found it."""

import contextlib
import json
import math
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

from pyc10d._net import addresses, settings
from pyc10d._spawn import messages
from pyc10d._spawn.interruption import Interrupter
from pyc10d._spawn.messages import Ticket
from pyc10d._spawn.task import Task
from pyc10d.errors import DistError, DistNetworkError, PeerLostError
from pyc10d.group import world
from pyc10d.group.process_group import ProcessGroup
from pyc10d.rendezvous import client, protocol
from pyc10d.rendezvous.protocol import Message
from pyc10d.store import lifetime

# What `serve` returns. After the last two, the caller submits the task again.
SERVED, TAKEN, FAR = "served", "taken", "far"

_DIAL_S = 30.0


class _Process:
    def __init__(self) -> None:
        self.after_fork()
        lifetime.watch_forks(self)

    def after_fork(self) -> None:
        self.has_rank = threading.Lock()  # there is only one default group
        self.loading_thread: int | None = None


_process = _Process()


def is_loading_task() -> bool:
    return _process.loading_thread == threading.get_ident()


def _free_port() -> int | None:
    """For MASTER_PORT. From the range's end, since the ranks take their own from its start."""
    first, last = settings.port_range()
    for port in range(last, first - 1, -1):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            return int(probe.getsockname()[1])
    return None


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    # With torchrun's variables, this would be taken for a rank of the job that started the worker.
    hidden = [name for name in os.environ if name.startswith("TORCHELASTIC_")]
    before = {name: os.environ.pop(name, None) for name in (*hidden, *variables)}
    try:
        os.environ.update(variables)
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _rpc_agent() -> Any:
    return getattr(sys.modules.get("pyc10d.rpc.current"), "agent", None)


def _torch_group() -> Any:
    return getattr(getattr(sys.modules.get("torch.distributed"), "group", None), "WORLD", None)


class _Rank:
    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._sending = connection, threading.Lock()
        self._interrupter, self._task = Interrupter(), Task()
        self._worlds_before = world.worlds()
        self._closing: list[ProcessGroup] = []  # in no world any more, but their work may be stuck
        self._agent_before, self._torch_group_before = _rpc_agent(), _torch_group()
        lifetime.watch_forks(self)

    def after_fork(self) -> None:
        """Or the child would hide this rank's death from the caller."""
        self._connection.close()

    def serve(self) -> None:
        hello = protocol.hello(settings.number("RANK") or 0, 0) | {
            "versions": messages.VERSIONS,
            "host": socket.gethostname(),
            "port": _free_port(),
        }
        if self._connection.family != socket.AF_UNIX:
            hello["ip"] = addresses.plain(self._connection.getsockname()[0])
        self._send(hello)
        try:
            order, (packed,) = messages.receive(self._connection, math.inf)
        except OSError:  # the caller has given up
            return
        watcher = threading.Thread(target=self._watch, name="pyc10d-spawn", daemon=True)
        watcher.start()
        try:
            with _environment(order["environment"]), contextlib.closing(self._task):
                self._run(order, packed)
        finally:
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_RD)
            watcher.join()

    def _send(self, header: Message, parts: list[Any] | None = None) -> None:
        with self._sending, contextlib.suppress(OSError):
            messages.send(self._connection, header, parts or [], math.inf)

    def _run(self, order: Message, packed: bytearray) -> None:
        try:
            value = self._interrupter.run(lambda: self._call(order, packed))
            self._leave()  # where no Stopped can leave it half done
            self._send({"kind": "result"}, self._task.pack_result(value))
        except BaseException as error:
            # Before the peers can notice, so that the caller hears of the cause first.
            if not self._interrupter.has_fired:
                header = {"kind": "error", "follows": isinstance(error, PeerLostError)}
                self._send(header, self._task.pack_error(error, order["rank"]))
            self._abort_groups()
            with contextlib.suppress(DistError):
                self._leave()

    def _call(self, order: Message, packed: bytearray) -> object:
        _process.loading_thread = threading.get_ident()
        try:
            fn, args = self._task.load(packed)
        finally:
            _process.loading_thread = None
        packed.clear()
        world.init_process_group(timeout=order["timeout_s"])
        try:
            return fn(order["rank"], *args)
        except SystemExit as request:
            if request.code:
                raise
            return None

    def _own_worlds(self) -> list[world.World]:
        """The default group's, and those that torch or `pyc10d.MPI` have made in this job."""
        return [each for each in world.worlds() if each not in self._worlds_before]

    def _destroy_groups(self) -> None:
        with contextlib.ExitStack() as destroying:
            for each in self._own_worlds():
                destroying.callback(world.destroy_process_group, each.first)

    def _own_groups(self) -> list[ProcessGroup]:
        return [group for each in self._own_worlds() for group in list(each.groups)]

    def _leave(self) -> None:
        self._closing = self._own_groups()
        with contextlib.ExitStack() as leaving:
            if mpi := sys.modules.get("pyc10d.MPI.communicators"):
                leaving.callback(mpi.forget_ended_job)
            leaving.callback(self._destroy_groups)
            if _torch_group() not in (None, self._torch_group_before):
                leaving.callback(sys.modules["torch.distributed"].destroy_process_group)
            if _rpc_agent() not in (None, self._agent_before):
                leaving.callback(sys.modules["pyc10d.rpc"].shutdown, graceful=False)

    def _abort_groups(self) -> None:
        for group in self._own_groups() + self._closing:
            with contextlib.suppress(ValueError):  # the rank's thread has just destroyed it
                group.abort()

    def _watch(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                messages.receive(self._connection, math.inf)
                self._send({"kind": "stack", "text": self._stack()})
        self._interrupter.fire(self._abort_groups)

    def _stack(self) -> str:
        frames = traceback.extract_stack(sys._current_frames()[self._interrupter.thread])
        ours = [index for index, frame in enumerate(frames) if frame.filename == __file__]
        return "".join(traceback.format_list(frames[max(ours, default=-1) + 1 :] or frames[-1:]))


def serve(ticket: Ticket) -> str:
    """Makes this process a rank, until the job has ended."""
    if "port" not in ticket.address and not client.is_near(ticket.address):
        return FAR
    if not (has_rank := _process.has_rank).acquire(blocking=False):
        return TAKEN
    # The connection closes last, which tells the caller that this process is free again.
    with contextlib.ExitStack() as closing:
        try:
            connection = closing.enter_context(_dial(ticket))
            messages.keep_alive(connection)
            _Rank(connection).serve()
        finally:
            has_rank.release()
    return SERVED


def _dial(ticket: Ticket) -> socket.socket:
    try:
        return client.dial(ticket.address, os.fsencode(ticket.key), time.monotonic() + _DIAL_S)
    except OSError as problem:
        raise DistNetworkError(
            f"a worker on {socket.gethostname()} cannot connect to the process that called spawn: "
            f"{problem}. Call spawn on a host that the workers can reach."
        ) from None


def main(address: str, *argv: str) -> None:
    """The program of a rank under the supervisor."""
    sys.argv[:] = argv
    with contextlib.suppress(DistNetworkError):  # the caller has given up, and says why
        serve(Ticket(json.loads(address), os.environ["PYC10D_JOB_KEY"]))
