"""The handshake in which both ends of a connection prove the job's key.

    server -> client   greeting: magic, version, challenge
    client -> server   its own challenge, and proof
    server -> client   proof, or zeros

The client proves itself first, so a stranger gets nothing to test guesses of the key against.
"""

import contextlib
import hmac
import math
import os
import resource
import selectors
import socket
import struct
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pyc10d._net import keys, wire
from pyc10d._timeouts import SIGNAL_CHECK_S
from pyc10d.errors import AuthenticationError, DistNetworkError, MismatchError

NONCE_BYTES = 16
PROOF_BYTES = 32
GREETING = struct.Struct(f"<12sI{NONCE_BYTES}s")
REQUEST_BYTES = NONCE_BYTES + PROOF_BYTES
# Each proof covers its role, so that neither end can send the other's back.
CLIENT_ROLE, SERVER_ROLE = b"guest", b"host"

# A stranger can hold a socket only until this many more have come. A rank that is dropped redials.
MAX_UNPROVEN = 256
_HANDSHAKE_S = 10.0


@dataclass(frozen=True)
class Service:
    """A kind of server."""

    name: str
    magic: bytes  # of 12 bytes
    version: int
    grace_s: float  # how long past its deadline a client waits for the server's proof
    greets_within_s: float = math.inf  # a listener that is silent for longer is another program
    ranks: tuple[int, ...] = ()  # those that an error blames

    def greeting(self) -> bytes:
        return GREETING.pack(self.magic, self.version, os.urandom(NONCE_BYTES))


def proof(key: bytes, role: bytes, greeting: bytes, nonce: bytes) -> bytes:
    return hmac.digest(key, role + greeting + nonce, "sha256")


def _read_greeting(connection: socket.socket, service: Service, deadline: float) -> bytes | None:
    """None if it is another program's."""
    patience = time.monotonic() + service.greets_within_s
    if patience < deadline and not wire.becomes_readable(connection, patience):
        return None
    greeting = b""
    for expected in service.magic:  # another program may say less than a whole greeting
        greeting += wire.read_exactly(connection, 1, deadline)
        if greeting[-1] != expected:
            return None
    return greeting + wire.read_exactly(connection, GREETING.size - len(greeting), deadline)


def as_client(
    connection: socket.socket, key: bytes, service: Service, where: object, deadline: float
) -> socket.socket:
    """Returns the connection once each end has proved the key, and otherwise closes it.

    An OSError means that dialling again may help, and a DistError that it will not.
    """
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(connection)
        if (greeting := _read_greeting(connection, service, deadline)) is None:
            raise DistNetworkError(
                f"what listens at {where} is not {service.name}. If another program has the "
                "port, choose a free one."
            )
        if (version := GREETING.unpack(greeting)[1]) != service.version:
            raise MismatchError(
                f"{service.name} at {where} speaks version {version} of the protocol, and this "
                f"process version {service.version}. Install the same pyc10d version everywhere.",
                service.ranks,
            )
        nonce = os.urandom(NONCE_BYTES)
        wire.write(connection, nonce + proof(key, CLIENT_ROLE, greeting, nonce), deadline)
        answer = wire.read_exactly(connection, PROOF_BYTES, deadline + service.grace_s)
        if not hmac.compare_digest(answer, proof(key, SERVER_ROLE, greeting, nonce)):
            raise AuthenticationError(
                f"{service.name} at {where} has another key than this process, or belongs to "
                f"another job. {keys.REMEDY}",
                service.ranks,
            )
        on_failure.pop_all()
    return connection


def _most_unproven(newest: socket.socket) -> int:
    """At most an eighth of the process's descriptors, and about half of those that are free."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    # The kernel hands out the lowest free number, so all below the newest are in use.
    return max(2, min(MAX_UNPROVEN, limit // 8, limit - newest.fileno()))


@dataclass
class _Challenge:
    greeting: bytes
    deadline: float
    answer: bytes = b""


class Authenticator:
    """The server's side, for all connections at once. Junk and silence hold up nobody else."""

    def __init__(
        self,
        listener: socket.socket,
        key: bytes,
        service: Service,
        selector: selectors.BaseSelector | None = None,
    ) -> None:
        self.denied = 0
        self._key, self._service = key, service
        self._listeners: list[socket.socket] = []
        self._unproven: dict[socket.socket, _Challenge] = {}
        self._selector = selector or selectors.PollSelector()
        self.add_listener(listener)

    def add_listener(self, listener: socket.socket) -> None:
        self._listeners.append(listener)
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def wake_on(self, connection: socket.socket) -> None:
        """Has `select` report that socket too, and `close` close it. May be repeated."""
        with contextlib.suppress(KeyError):
            self._selector.register(connection, selectors.EVENT_READ)

    def select(self, timeout_s: float) -> list[socket.socket]:
        """The sockets that are ready. May return early, to drop one that has stayed silent."""
        if oldest := next(iter(self._unproven.values()), None):
            timeout_s = min(timeout_s, oldest.deadline - time.monotonic())
        events = self._selector.select(None if timeout_s == math.inf else timeout_s)
        ready = [event.fileobj for event, _ in events if isinstance(event.fileobj, socket.socket)]
        if oldest and time.monotonic() >= oldest.deadline:
            self.drop(next(iter(self._unproven)))
        return ready

    def readable(self, deadline: float) -> Iterator[socket.socket]:
        """Yields admitted connections whenever they can be read, until the deadline."""
        while (left_s := deadline - time.monotonic()) > 0:
            yield from filter(self.advance, self.select(min(left_s, SIGNAL_CHECK_S)))

    def advance(self, connection: socket.socket) -> bool:
        """Takes a ready socket's handshake one step on. True if it was admitted before."""
        if connection in self._listeners:
            self._accept(connection)
        elif connection in self._unproven:
            self._step(self._read_answer, connection)
        else:
            return connection.fileno() >= 0
        return False

    def drop(self, connection: socket.socket) -> None:
        with contextlib.suppress(KeyError, ValueError):  # a shortage may have kept it out
            self._selector.unregister(connection)
        connection.close()
        self._unproven.pop(connection, None)

    def close(self, keeping: set[socket.socket]) -> None:
        for event in list((self._selector.get_map() or {}).values()):
            if isinstance(event.fileobj, socket.socket) and event.fileobj not in keeping:
                event.fileobj.close()
        self._selector.close()

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:
            if not self._unproven:
                raise
            self.drop(next(iter(self._unproven)))  # frees a descriptor
            return
        self._step(self._send_greeting, connection)

    def _step(self, step: Callable[[socket.socket], None], connection: socket.socket) -> None:
        try:
            step(connection)
        except (MemoryError, OSError):
            self.drop(connection)  # the client dials again
            raise

    def _send_greeting(self, connection: socket.socket) -> None:
        most = _most_unproven(connection)
        while len(self._unproven) >= most:
            self.drop(next(iter(self._unproven)))
        # A registered connection that is not among these counts as admitted, so this comes first.
        challenge = _Challenge(self._service.greeting(), time.monotonic() + _HANDSHAKE_S)
        self._unproven[connection] = challenge
        connection.setblocking(False)
        self._selector.register(connection, selectors.EVENT_READ)
        is_stranger = connection.family == socket.AF_UNIX and not wire.is_own_user(connection)
        if is_stranger or not self._send(connection, challenge.greeting):
            self.drop(connection)

    @staticmethod
    def _send(connection: socket.socket, content: bytes) -> bool:
        try:
            return connection.send(content, socket.MSG_NOSIGNAL) == len(content)
        except OSError:
            return False

    def _read_answer(self, connection: socket.socket) -> None:
        challenge = self._unproven[connection]
        try:
            part = connection.recv(REQUEST_BYTES - len(challenge.answer))
        except BlockingIOError:
            return
        except OSError:
            part = b""
        challenge.answer += part
        if not part:
            self.drop(connection)
        elif len(challenge.answer) == REQUEST_BYTES:
            self._verify(connection, challenge)

    def _verify(self, connection: socket.socket, challenge: _Challenge) -> None:
        nonce, given = challenge.answer[:NONCE_BYTES], challenge.answer[NONCE_BYTES:]
        if not hmac.compare_digest(given, proof(self._key, CLIENT_ROLE, challenge.greeting, nonce)):
            self.denied += 1
            self._send(connection, bytes(PROOF_BYTES))
            self.drop(connection)
        elif self._send(connection, proof(self._key, SERVER_ROLE, challenge.greeting, nonce)):
            del self._unproven[connection]
        else:
            self.drop(connection)
