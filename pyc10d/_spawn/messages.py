"""What passes between the caller and a rank, once the rank has proved the job's key.

rank -> caller   hello
caller -> rank   the task, with the rank's number and environment
rank -> caller   "result" or "error"

Meanwhile the caller may ask "where", which the rank answers with its "stack".
"""

import os
import platform
import socket
from collections.abc import Sequence
from typing import Any

from pyc10d._net import wire
from pyc10d._version import __version__
from pyc10d.rendezvous import protocol
from pyc10d.rendezvous.protocol import Message

# Functions travel as bytecode, which differs between Python's minor versions.
VERSIONS = f"pyc10d {__version__} on Python {platform.python_version().rpartition('.')[0]}"

_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 10}


class Ticket:
    """Lets a process into the job. Executors log their tasks' arguments, so it has no repr."""

    def __init__(self, address: Message, key: str) -> None:
        self.address, self.key = dict(address), key
        self._nonce = os.urandom(16)  # an executor may run equal tasks only once


def keep_alive(connection: socket.socket) -> None:
    """A host that loses power closes no connection. This notices it within a minute."""
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (_KEEPALIVE | {socket.TCP_NODELAY: 1}).items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)


def send(connection: socket.socket, header: Message, parts: Sequence[Any], deadline: float) -> None:
    protocol.send(connection, header | {"sizes": list(map(len, parts))}, deadline)
    for part in parts:
        wire.write(connection, part, deadline)


def receive(connection: socket.socket, deadline: float) -> tuple[Message, list[bytearray]]:
    header = protocol.receive(connection, deadline)
    sizes = header["sizes"]
    return header, [wire.read_buffer(connection, size, deadline) for size in sizes]
