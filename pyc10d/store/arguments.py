"""Keys, values and numbers as users give them."""

import operator
from collections.abc import Iterable
from typing import SupportsIndex

from pyc10d.store import limits

Key = str | bytes
Value = str | bytes | bytearray | memoryview


def _to_bytes(what: str, given: object, limit: int) -> bytes:
    if isinstance(given, str):
        limits.check_size(what, len(given), limit)
        given = given.encode(errors="surrogateescape")
    if not isinstance(given, bytes | bytearray | memoryview):
        raise TypeError(
            f"{what} in a store must be str or bytes, not {type(given).__name__}; convert it first"
        )
    limits.check_size(what, memoryview(given).nbytes, limit)
    return bytes(given)


def key_bytes(key: object) -> bytes:
    return _to_bytes("a key", key, limits.MAX_KEY_BYTES)


def value_bytes(value: object) -> bytes:
    return _to_bytes("a value", value, limits.MAX_VALUE_BYTES)


def text(key: bytes) -> str:
    return key.decode(errors="surrogateescape")


def as_list(name: str, items: Iterable[object]) -> list[object]:
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise TypeError(f"{name} must be a list, not {type(items).__name__}; put one in brackets")
    return list(items)


def whole_number(name: str, number: object, least: int, most: int = 2**63 - 1) -> int:
    if not isinstance(number, SupportsIndex):
        raise TypeError(f"{name} must be an int, not {number!r}")
    if not least <= (value := operator.index(number)) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
    return value


def user_count(world_size: object) -> int | None:
    """None where the number of users is left open, which a negative number also says."""
    if world_size is None or whole_number("world_size", world_size, -(2**63)) < 0:
        return None
    return whole_number("world_size", world_size, 1)
