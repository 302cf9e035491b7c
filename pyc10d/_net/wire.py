"""A connection of the meeting: proof of the key in both directions, and then JSON messages.

    host -> guest   greeting: magic, version, challenge
    guest -> host   its own challenge, and proof
    host -> guest   proof, or zeros

The guest proves itself first, so a stranger gets nothing to test guesses of the key against.
"""

import contextlib
import hmac
import json
import os
import select
import socket
import struct
import time
from typing import Any

from pyc10d import errors
from pyc10d._timeouts import SIGNAL_CHECK_S

MAGIC = b"pyc10d meet\0"
VERSION = 2
NONCE_BYTES = 16
PROOF_BYTES = 32
GREETING = struct.Struct(f"<{len(MAGIC)}sI{NONCE_BYTES}s")
REQUEST_BYTES = NONCE_BYTES + PROOF_BYTES

_LENGTH = struct.Struct("<I")
MAX_MESSAGE_BYTES = 64 << 20

Message = dict[str, Any]


def greeting(magic: bytes = MAGIC, version: int = VERSION) -> bytes:
    return GREETING.pack(magic, version, os.urandom(NONCE_BYTES))


def proof(key: bytes, role: bytes, greeting: bytes, nonce: bytes) -> bytes:
    return hmac.digest(key, role + greeting + nonce, "sha256")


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


def write(connection: socket.socket, content: bytes, deadline: float) -> None:
    unsent = memoryview(content)
    while unsent:
        with contextlib.suppress(BlockingIOError):
            unsent = unsent[connection.send(unsent, socket.MSG_NOSIGNAL) :]
        if unsent and not _becomes_ready(connection, select.POLLOUT, deadline):
            raise TimeoutError("timed out")


def send(connection: socket.socket, message: Message, deadline: float) -> None:
    body = json.dumps(message).encode()
    write(connection, _LENGTH.pack(len(body)) + body, deadline)


def receive(connection: socket.socket, deadline: float) -> Message:
    (length,) = _LENGTH.unpack(read_exactly(connection, _LENGTH.size, deadline))
    if length > MAX_MESSAGE_BYTES:
        raise ConnectionError(f"a message of {length} bytes is past the limit")
    message: Message = json.loads(read_exactly(connection, length, deadline))
    return message


def pack_error(error: errors.DistError) -> Message:
    return {"error": type(error).__name__, "message": str(error), "ranks": error.ranks}


def raise_if_error(message: Message) -> None:
    if "error" in message:
        kind = getattr(errors, message["error"], errors.DistError)
        raise kind(message["message"], message["ranks"])
