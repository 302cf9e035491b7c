"""What the rendezvous server, which is rank 0, and its clients say to each other.

A rendezvous lets the ranks swap a few small JSON messages before the core connects them. Each
client authenticates, sends its hello, and is answered once all have come. Then come rounds of
`exchange`.
"""

import hmac
import json
import os
import socket
import struct
from collections.abc import Iterable
from typing import Any, Protocol

from pyc10d import errors
from pyc10d._native import PROTOCOL_VERSION
from pyc10d._net import addresses, wire
from pyc10d._net.authenticate import Service
from pyc10d._net.endpoints import Endpoint, TcpEndpoint
from pyc10d._version import __version__
from pyc10d.errors import MismatchError

_LENGTH = struct.Struct("<I")
MAX_MESSAGE_BYTES = 64 << 20

Message = dict[str, Any]
# Rank 0 gives up first, and says who is missing.
GRACE_S = 2.0
SERVICE = Service("rank 0", b"pyc10d meet\0", 2, GRACE_S, greets_within_s=10, ranks=(0,))

_MOST_RANKS_SPELLED_OUT = 16


class Rendezvous(Protocol):
    key: bytes
    """Equal on all ranks. Empty if only they can read the messages."""

    def exchange(self, message: Message) -> list[Message]:
        """Every rank's message, in rank order."""

    def own_ip(self) -> str | None:
        """An address at which other hosts can reach this one. Known after an exchange."""

    def close(self) -> None: ...


def encode(message: Message) -> bytes:
    body = json.dumps(message).encode()
    return _LENGTH.pack(len(body)) + body


def send(connection: socket.socket, message: Message, deadline: float) -> None:
    wire.write(connection, encode(message), deadline)


def receive(connection: socket.socket, deadline: float) -> Message:
    (length,) = _LENGTH.unpack(wire.read_exactly(connection, _LENGTH.size, deadline))
    if length > MAX_MESSAGE_BYTES:
        raise ConnectionError(f"a message of {length} bytes is past the limit")
    message: Message = json.loads(wire.read_exactly(connection, length, deadline))
    return message


def pack_error(error: errors.DistError) -> Message:
    return {"error": type(error).__name__, "message": str(error), "ranks": error.ranks}


def raise_if_error(message: Message) -> None:
    if "error" in message:
        kind = getattr(errors, message["error"], errors.DistError)
        raise kind(message["message"], message["ranks"])


def key_of(address: Message, job_key: bytes) -> bytes:
    """Opens this rendezvous alone, so a stale address leads into no later one on the same port."""
    return hmac.digest(job_key, f"rendezvous {address['id']}".encode(), "sha256")


def own_label() -> str:
    return f"pid {os.getpid()} on {socket.gethostname()}"


def hello(rank: int, size: int) -> Message:
    return {
        "rank": rank,
        "size": size,
        "version": f"{__version__} (protocol {PROTOCOL_VERSION})",
        "label": own_label(),
    }


def name(rank: Message) -> str:
    return f"rank {rank['rank']} ({rank['label']})"


def name_all(ranks: Iterable[int]) -> str:
    names = [f"rank {rank}" for rank in ranks]
    unnamed = len(names) - _MOST_RANKS_SPELLED_OUT
    return ", ".join(names[:_MOST_RANKS_SPELLED_OUT]) + (f" and {unnamed} more" * (unnamed > 0))


def check_agreement(first: Message, other: Message, field: str, what: str) -> None:
    if first[field] != other[field]:
        raise MismatchError(
            f"{name(first)} has the {what} {first[field]}, but {name(other)} has {other[field]}. "
            f"Start every rank with the same {what}.",
            sorted({first["rank"], other["rank"]}),
        )


def claimed_twice(rank: int, one_label: str, other_label: str) -> MismatchError:
    return MismatchError(
        f"two processes claim rank {rank}: {one_label} and {other_label}. Give each process a "
        "rank of its own, and each job a port, file or store of its own.",
        [rank],
    )


def check_newcomer(present: dict[int, Message], newcomer: Message) -> None:
    check_agreement(present[0], newcomer, "version", "pyc10d version")
    check_agreement(present[0], newcomer, "size", "world size")
    if "master_port" in present[0]:
        check_agreement(present[0], newcomer, "master_port", "MASTER_PORT")
    if (rank := newcomer["rank"]) in present:
        raise claimed_twice(rank, present[rank]["label"], newcomer["label"])


def hint_for(endpoint: Endpoint, is_rank_0: bool) -> str:
    """The likeliest reason why ranks that were started wait at different endpoints."""
    if not isinstance(endpoint, TcpEndpoint):
        return " MASTER_PORT names the job, so it must be the same for all ranks."
    if endpoint.is_on_one_host:
        return ""
    # Some cluster operators give rank 0 alone the address localhost.
    remedy = "give every rank, rank 0 too, a MASTER_ADDR by which other hosts reach rank 0's."
    if not addresses.is_loopback(endpoint.host):
        return "" if is_rank_0 else f" If rank 0 was given a loopback address, {remedy}"
    return f" {endpoint.host} is a loopback address, so if the job spans hosts, {remedy}"
