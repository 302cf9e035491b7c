"""Locks on single bytes of a file. They belong to one opening of it, and end with its process."""

import enum
import fcntl
import functools
import os
import struct
from collections.abc import Callable, Iterator

from pyc10d._timeouts import backoff

_FLOCK = struct.Struct("hhqqi4x")


class Byte(enum.IntEnum):
    TURN = 0  # held alone, to read or write
    PRESENCE = 1  # shared by all who have the store open


def _control(descriptor: int, command: int, kind: int, byte: Byte) -> int:
    answer = fcntl.fcntl(descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0))
    return int(_FLOCK.unpack(answer)[0])


def try_lock(descriptor: int, byte: Byte) -> bool:
    kind = fcntl.F_WRLCK if byte is Byte.TURN else fcntl.F_RDLCK
    try:
        _control(descriptor, fcntl.F_OFD_SETLK, kind, byte)
    except (BlockingIOError, PermissionError):
        return False
    return True


def unlocker(descriptor: int, byte: Byte) -> Callable[[], object]:
    """The result runs no Python code, so Ctrl-C cannot come between calling it and the unlock."""
    request = _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, byte, 1, 0)
    return functools.partial(fcntl.fcntl, descriptor, fcntl.F_OFD_SETLK, request)


def is_alone(descriptor: int) -> bool:
    return _control(descriptor, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, Byte.PRESENCE) == fcntl.F_UNLCK


def polls(deadline: float) -> Iterator[None]:
    """A lock that blocks has no deadline, and a write on another host sends no notice."""
    return backoff(deadline, first_s=0.0002, longest_s=0.02)
