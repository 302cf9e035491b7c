"""Reading and writing a socket until a deadline, and asking who is at its other end."""

import contextlib
import os
import select
import socket
import struct
import time

from pyc10d._timeouts import SIGNAL_CHECK_S


def peer_of(descriptor: int) -> tuple[int, int]:
    """The process and the user at the other end of a Unix socket."""
    credentials = struct.Struct("3I")
    # With this flag the object never changes the descriptor's own mode.
    borrowed = socket.socket(
        socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, descriptor
    )
    try:
        answer = borrowed.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    finally:
        borrowed.detach()
    pid, user, _ = credentials.unpack(answer)
    return pid, user


def is_own_user(connection: socket.socket) -> bool:
    return peer_of(connection.fileno())[1] == os.geteuid()


def _becomes_ready(connection: socket.socket, event: int, deadline: float) -> bool:
    poller = select.poll()
    poller.register(connection, event)
    while (left_s := deadline - time.monotonic()) > 0:
        if poller.poll(1000 * min(left_s, SIGNAL_CHECK_S)):
            return True
    return bool(poller.poll(0))


def becomes_readable(connection: socket.socket, deadline: float) -> bool:
    return _becomes_ready(connection, select.POLLIN, deadline)


def read_exactly(connection: socket.socket, count: int, deadline: float) -> bytes:
    """Raises TimeoutError at the deadline, and ConnectionError if the other end goes.

    Here and in `write`, the socket is non-blocking.
    """
    received = bytearray()
    while len(received) < count:
        if not becomes_readable(connection, deadline):
            raise TimeoutError("timed out")
        with contextlib.suppress(BlockingIOError):
            if not (part := connection.recv(min(count - len(received), 1 << 20))):
                raise ConnectionResetError("the connection was closed")
            received += part
    return bytes(received)


def read_buffer(connection: socket.socket, count: int, deadline: float) -> bytearray:
    """As `read_exactly`, without a copy. It takes all the memory at once, so trust the count."""
    missing = memoryview(received := bytearray(count))
    while missing:
        if not becomes_readable(connection, deadline):
            raise TimeoutError("timed out")
        with contextlib.suppress(BlockingIOError):
            if not (length := connection.recv_into(missing)):
                raise ConnectionResetError("the connection was closed")
            missing = missing[length:]
    return received


def write(connection: socket.socket, content: bytes, deadline: float) -> None:
    unsent = memoryview(content)
    while unsent:
        with contextlib.suppress(BlockingIOError):
            unsent = unsent[connection.send(unsent, socket.MSG_NOSIGNAL) :]
        if unsent and not _becomes_ready(connection, select.POLLOUT, deadline):
            raise TimeoutError("timed out")
