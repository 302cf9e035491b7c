"""The caller's side: gathers the ranks, sends them the task, and decides how the job has ended."""

import contextlib
import math
import os
import selectors
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from pyc10d import _pickling
from pyc10d._spawn import messages, task
from pyc10d._spawn.rank import is_loading_task
from pyc10d._timeouts import DEFAULT_TIMEOUT_S
from pyc10d.errors import DistTimeoutError, MismatchError, PeerLostError
from pyc10d.rendezvous import protocol
from pyc10d.rendezvous.protocol import Message
from pyc10d.rendezvous.server import Listeners
from pyc10d.store import lifetime

_POLL_EVERY_S = 0.05
# How long ranks get to show the cause of a PeerLostError, to say where they are, and to stop.
_ANSWER_S = 1.0


@dataclass(eq=False)
class Member:
    connection: socket.socket
    hello: Message
    has_reported: bool = False
    result: list[bytearray] | None = None
    stack: str | None = None


class Starter(Protocol):
    """Makes processes call `rank.serve`."""

    key: str

    def start(self, listeners: Listeners) -> None: ...

    def check_arrivals(self, members: list[Member], has_deadline: bool) -> None:
        """Called while ranks are missing. Raises if they will not come."""

    def place(self, members: list[Member]) -> list[tuple[Member, dict[str, str]]]:
        """The members in rank order, each with the variables that it must set."""

    def describe_end(self, rank: int, is_connected: bool) -> str | None:
        """How the rank's process has ended, as in "was killed". None if that is not known yet."""

    def has_finished(self) -> bool:
        """Called once all results have come. Raises if a process fails after all."""

    def close(self) -> None:
        """Ends whatever still runs."""


class _Job:
    def __init__(self, size: int, starter: Starter, timeout_s: float | None) -> None:
        self._size, self._starter, self._timeout_s = size, starter, timeout_s
        self._deadline = time.monotonic() + (timeout_s or math.inf)
        self._members: list[Member] = []
        self._connected = selectors.PollSelector()
        self._errors: list[tuple[Message, list[bytearray]]] = []
        label = protocol.hello(0, 0)["label"]
        self._listeners = Listeners(os.fsencode(starter.key), label)
        lifetime.watch_forks(self)

    def after_fork(self) -> None:
        """A pool may fork its workers now, and they must not keep our sockets."""
        self._listeners.authenticator.close(keeping=set())
        for member in self._members:
            member.connection.close()

    def run(self, packed: bytes) -> list[Any]:
        self._starter.start(self._listeners)
        self._gather()
        placed = self._starter.place(self._members)
        self._members = [member for member, _ in placed]
        timeout_s = max(DEFAULT_TIMEOUT_S, self._timeout_s or 0)
        for rank, (member, environment) in enumerate(placed):
            order = {"rank": rank, "environment": environment, "timeout_s": timeout_s}
            with contextlib.suppress(OSError):  # it shows as a death, or as the timeout
                messages.send(member.connection, order, [packed], self._deadline)
        self._await_results()
        return [_pickling.unpack(member.result or []) for member in self._members]

    def _gather(self) -> None:
        authenticator = self._listeners.authenticator
        while len(self._members) < self._size:
            self._starter.check_arrivals(self._members, self._timeout_s is not None)
            if (now := time.monotonic()) >= self._deadline:
                started = f"{len(self._members)} of {self._size} ranks had started"
                raise DistTimeoutError(f"{self._describe_timeout()}: only {started}")
            if connection := next(authenticator.readable(now + _POLL_EVERY_S), None):
                self._admit(connection)
        authenticator.close(keeping={member.connection for member in self._members})

    def _admit(self, connection: socket.socket) -> None:
        try:
            hello, _ = messages.receive(connection, self._deadline)
        except OSError:  # its process has died, as the starter will find
            for member in [each for each in self._members if each.connection is connection]:
                self._members.remove(member)
                self._connected.unregister(connection)
            self._listeners.authenticator.drop(connection)
            return
        messages.keep_alive(connection)
        self._members.append(Member(connection, hello))
        self._connected.register(connection, selectors.EVENT_READ, self._members[-1])
        if hello["versions"] != messages.VERSIONS:
            raise MismatchError(
                f"a worker ({hello['label']}) has {hello['versions']}, but the caller has "
                f"{messages.VERSIONS}. Install the same versions everywhere."
            )

    def _hear(self, patience_s: float, deadline: float) -> bool:
        """Takes a message from each rank that has one. False if none had."""
        ready = self._connected.select(patience_s)
        for key, _ in ready:
            member = key.data
            try:
                header, parts = messages.receive(member.connection, deadline)
            except OSError:
                self._connected.unregister(member.connection)
                continue
            if header["kind"] == "stack":
                member.stack = header["text"]
                continue
            member.has_reported = True
            if header["kind"] == "result":
                member.result = parts
            else:
                self._errors.append((header, parts))
        return bool(ready)

    def _hear_until(self, is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _ANSWER_S
        while not is_done() and time.monotonic() < deadline:
            self._hear(_POLL_EVERY_S, deadline)

    def _is_connected(self, member: Member) -> bool:
        return member.connection in self._connected.get_map()

    def _unreported(self) -> dict[int, Member]:
        return {rank: each for rank, each in enumerate(self._members) if not each.has_reported}

    def _raise_first_cause(self) -> None:
        """A PeerLostError is none: it follows from what became of the peer."""
        ends = {
            rank: end
            for rank, member in self._unreported().items()
            if (end := self._starter.describe_end(rank, self._is_connected(member)))
        }
        while self._hear(0, self._deadline):  # what they said before they ended
            pass
        for header, parts in self._errors:
            if not header["follows"]:
                raise task.unpack_error(parts)
        if time.monotonic() < self._deadline and (lost := sorted(ends.keys() & self._unreported())):
            stories = [f"rank {r} ({self._members[r].hello['label']}) {ends[r]}" for r in lost]
            raise PeerLostError("; ".join(stories), lost, group_survived=False)

    def _await_results(self) -> None:
        give_up = math.inf
        while self._unreported() or self._errors or not self._starter.has_finished():
            self._raise_first_cause()
            now = time.monotonic()
            if self._errors:
                give_up = min(give_up, now + _ANSWER_S, self._deadline)
                if now >= give_up or not self._unreported():
                    raise task.unpack_error(self._errors[0][1])
            if now >= self._deadline:
                raise self._timeout_error()
            if self._unreported():
                self._hear(_POLL_EVERY_S, self._deadline)

    def _describe_timeout(self) -> str:
        return f"the job did not finish within its timeout of {self._timeout_s:g} s"

    def _timeout_error(self) -> DistTimeoutError:
        late = self._unreported()
        for member in late.values():
            with contextlib.suppress(OSError):
                messages.send(member.connection, {"kind": "where"}, [], 0)
        self._hear_until(lambda: all(member.stack for member in late.values()))
        places = [
            f"rank {rank} is at:\n{member.stack.rstrip()}"
            if member.stack
            else f"rank {rank} does not answer."
            for rank, member in late.items()
        ] or ["All ranks have returned, but a thread or an exit handler keeps a process alive."]
        text = "\n".join([f"{self._describe_timeout()}.", *places])
        return DistTimeoutError(text, late, group_survived=False)

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            closing.callback(self._starter.close)
            closing.callback(self.after_fork)
            for member in self._members:
                with contextlib.suppress(OSError):
                    member.connection.shutdown(socket.SHUT_WR)
            self._hear_until(lambda: not self._connected.get_map())


def run(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    size: int,
    starter: Starter,
    timeout_s: float | None,
) -> list[Any]:
    if is_loading_task():
        raise RuntimeError(
            "a rank called spawn while it imported the module of its function, which would never "
            "end. Move that call into a function, or under `if __name__ == '__main__':`."
        )
    packed = task.pack(fn, args)
    with contextlib.closing(_Job(size, starter, timeout_s)) as job:
        return job.run(packed)
