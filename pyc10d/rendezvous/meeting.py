"""A meeting lets the ranks swap a few small messages before the core connects them."""

import os
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from pyc10d._native import PROTOCOL_VERSION
from pyc10d._net.wire import Message
from pyc10d._version import __version__
from pyc10d.errors import MismatchError

_MOST_RANKS_SPELLED_OUT = 16


class Meeting(Protocol):
    key: bytes
    """Equal on all ranks. Empty if only they can read the messages."""

    def exchange(self, message: Message) -> list[Message]:
        """Every rank's message, in rank order."""

    def own_ip(self) -> str | None:
        """An address at which other hosts can reach this one. Known after an exchange."""

    def close(self) -> None: ...


def host_hint() -> str:
    """Equal wherever a Unix socket could connect, so that few are tried.

    It proves nothing: the clones of a virtual machine have the same.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.readlink('/proc/self/ns/net')}"
    except OSError:
        return ""


def introduction(rank: int, size: int) -> Message:
    return {
        "rank": rank,
        "size": size,
        "version": f"{__version__} (protocol {PROTOCOL_VERSION})",
        "label": f"pid {os.getpid()} on {socket.gethostname()}",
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
