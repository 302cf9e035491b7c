"""A process's connections to a TCPStore's server: one for each call that is under way."""

import contextlib
import socket
import time

from pyc10d import errors
from pyc10d._net import authenticate, wire
from pyc10d._net.endpoints import TcpEndpoint
from pyc10d._net.stall_log import StallLog
from pyc10d._timeouts import backoff
from pyc10d.store import lifetime, limits, messages
from pyc10d.store.messages import Code, Message

_READ_BYTES = 1 << 18
_MAX_IDLE = 8
_WAITING_CODES = (Code.GET, Code.WAIT, Code.POP, Code.BARRIER)


def _send(connection: socket.socket, request: Message, deadline: float) -> None:
    wire.write(connection, b"".join(request.parts()), deadline)


def _receive(connection: socket.socket, deadline: float) -> Message:
    parser = messages.Parser(of_replies=True)
    while True:
        part = wire.read_exactly(connection, min(parser.wanted, _READ_BYTES), deadline)
        try:
            if reply := parser.feed(part):
                return reply
        except ValueError as problem:
            raise ConnectionError(problem) from None


class Client:
    def __init__(self, endpoint: TcpEndpoint, key: bytes, name: str) -> None:
        self._endpoint, self._key, self._name = endpoint, key, name
        self._server_identity: bytes | None = None
        # Each step on these is atomic. A lock could be left held by a fork, or by Ctrl-C.
        self._open: set[socket.socket] = set()
        self._idle: list[socket.socket] = []
        self._is_closed = False
        lifetime.watch_forks(self)

    def join(self, timeout_s: float) -> None:
        """Waits for the server to start, and is counted as one of its users."""
        try:
            self._idle.append(self._connect(Code.JOIN, time.monotonic() + timeout_s))
        except OSError as problem:
            raise errors.DistNetworkError(
                f"timed out after {timeout_s:g} s connecting to {self._name} ({problem}). Check "
                "that a process has opened it with is_master=True, and that no other program has "
                "the port."
            ) from None

    def ask(self, request: Message, wait_s: float) -> Message:
        deadline = time.monotonic() + wait_s
        try:
            reply = self._exchange(request, deadline)
        except OSError as problem:
            self._check_open()
            if isinstance(problem, TimeoutError):
                raise errors.StoreTimeoutError(
                    f"the server of {self._name} did not answer in {wait_s + limits.GRACE_S:g} s: "
                    "its process is frozen, or cut off."
                ) from None
            raise errors.DistNetworkError(
                f"lost the server of {self._name} ({problem}). The process that opened it with "
                "is_master=True has ended or let go of it; keep it until all others are done."
            ) from None
        if reply.code in (Code.INVALID, Code.FULL):
            refusal = ValueError if reply.code is Code.INVALID else errors.DistStoreError
            raise refusal(reply.values[0].decode())
        return reply

    def close(self) -> None:
        self._is_closed = True
        for connection in list(self._open):
            with contextlib.suppress(OSError):  # wakes the thread that has it, which closes it
                connection.shutdown(socket.SHUT_RDWR)
        while idle := self._take_idle():
            self._discard(idle)

    def after_fork(self) -> None:
        self._idle.clear()
        for connection in list(self._open):
            self._discard(connection)

    def _check_open(self) -> None:
        if self._is_closed:
            raise errors.DistStoreError(f"{self._name} has been closed; open a new one") from None

    def _take_idle(self) -> socket.socket | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _discard(self, connection: socket.socket) -> None:
        self._open.discard(connection)
        connection.close()

    def _exchange(self, request: Message, deadline: float) -> Message:
        self._check_open()
        last_moment = deadline + limits.GRACE_S
        connection = self._take_idle() or self._connect(Code.IDENTIFY, last_moment)
        is_reusable = False
        try:
            _send(connection, request, last_moment)
            if request.code in _WAITING_CODES and not wire.becomes_readable(connection, deadline):
                _send(connection, Message(Code.GIVE_UP), last_moment)
            reply = _receive(connection, last_moment)
            is_reusable = len(self._idle) < _MAX_IDLE and not self._is_closed
            return reply
        finally:
            if is_reusable:
                self._idle.append(connection)
            else:
                self._discard(connection)

    def _connect(self, hello: Code, deadline: float) -> socket.socket:
        stall_log = StallLog()
        for _ in backoff(deadline):
            try:
                return self._dial(hello, deadline)
            except OSError as problem:
                # A server that is flooded drops some handshakes. One that has gone refuses them.
                is_gone = self._server_identity and isinstance(problem, ConnectionRefusedError)
                if is_gone or time.monotonic() >= deadline:
                    raise
                stall_log.check(f"for the server of {self._name} ({problem}).")
        raise TimeoutError("timed out")

    def _dial(self, hello: Code, deadline: float) -> socket.socket:
        connection = self._endpoint.connect(deadline)
        try:
            self._open.add(connection)
            self._check_open()
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Later connections need no name server.
            ip, *_ = socket.getnameinfo(
                connection.getpeername(), socket.NI_NUMERICHOST | socket.NI_NUMERICSERV
            )
            authenticate.as_client(
                connection, self._key, messages.SERVICE, self._endpoint, deadline
            )
            _send(connection, Message(hello), deadline + limits.GRACE_S)
            (identity,) = _receive(connection, deadline + limits.GRACE_S).values
            if self._server_identity not in (None, identity):
                raise ConnectionRefusedError("another store has its port now")
        except BaseException:
            self._discard(connection)
            raise
        self._server_identity, self._endpoint = identity, TcpEndpoint(ip, self._endpoint.port)
        return connection
