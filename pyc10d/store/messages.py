"""Requests and replies, and their bytes on a socket or in a file.

A message is a header (code, number of keys, number of values, their total bytes), the length of
each key and value, and then the keys and values themselves.
"""

import enum
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from pyc10d._net import authenticate
from pyc10d.store import limits

SERVICE = authenticate.Service("a TCPStore of pyc10d", b"pyc10d store", 1, limits.GRACE_S)
HEADER = struct.Struct("<BIII")
_LENGTH_BYTES = 4


class Code(enum.IntEnum):
    SET = 1
    GET = 2
    ADD = 3
    APPEND = 4
    COMPARE_SET = 5
    DELETE = 6
    WAIT = 7
    CHECK = 8
    COUNT = 9
    LIST = 10
    PUSH = 11
    POP = 12
    QUEUE_LENGTH = 13
    BARRIER = 14
    # About the users of a store, not its contents.
    JOIN = 32
    LEAVE = 33
    IDENTIFY = 34
    GIVE_UP = 35
    # Replies.
    DONE = 64
    MISSING = 65
    INVALID = 66
    FULL = 67


# The numbers of keys and of values in each request whose shape is fixed.
_SHAPES = {
    **dict.fromkeys([Code.ADD, Code.APPEND, Code.PUSH], (1, 1)),
    **dict.fromkeys([Code.DELETE, Code.POP, Code.QUEUE_LENGTH], (1, 0)),
    **dict.fromkeys([Code.COUNT, Code.LIST], (0, 0)),
    **dict.fromkeys([Code.JOIN, Code.LEAVE, Code.IDENTIFY, Code.GIVE_UP], (0, 0)),
    Code.COMPARE_SET: (1, 2),
    Code.BARRIER: (2, 1),
}


@dataclass(slots=True)
class Message:
    code: Code
    keys: Sequence[bytes] = ()
    values: Sequence[bytes] = ()

    def parts(self) -> list[bytes]:
        """To be written one after another. They share their memory with the message."""
        fields = [*self.keys, *self.values]
        lengths = [len(field) for field in fields]
        header = HEADER.pack(self.code, len(self.keys), len(self.values), sum(lengths))
        return [header + struct.pack(f"<{len(lengths)}I", *lengths), *filter(None, fields)]


def check_request(code: Code, key_count: int, value_count: int, size: int) -> None:
    if code >= Code.DONE:
        raise ValueError(f"{code.name} is not a request")
    expected = _SHAPES.get(code, (key_count, key_count if code is Code.SET else 0))
    if (key_count, value_count) != expected:
        raise ValueError(
            f"got {key_count} keys and {value_count} values, where {expected[0]} keys and "
            f"{expected[1]} values belong together"
        )
    if key_count > limits.MAX_CALL_KEYS:
        raise ValueError(
            f"{key_count} keys are past a store's limit of {limits.MAX_CALL_KEYS} in one call. "
            "Make several calls."
        )
    limits.check_size("a call", size, limits.MAX_CALL_BYTES)


def _check_reply(code: Code, key_count: int, value_count: int, size: int) -> None:
    if code < Code.DONE or key_count + value_count > limits.MAX_ENTRIES:
        raise ValueError(f"{code.name} with {key_count + value_count} fields is not a reply")
    limits.check_size("a reply", size, limits.MAX_STORE_BYTES)


class Parser:
    """Takes bytes as they come, and holds no more than have come. Junk is a ValueError."""

    def __init__(self, *, of_replies: bool = False) -> None:
        self._check = _check_reply if of_replies else check_request
        self._start()

    def _start(self) -> None:
        self._buffer = bytearray()
        self._header: tuple[Code, int, int] | None = None
        self._is_skipping = False
        self.wanted = HEADER.size

    @property
    def is_between_messages(self) -> bool:
        return self._header is None and self.wanted == HEADER.size

    def feed(self, part: bytes | memoryview) -> Message | None:
        """Takes at most `wanted` bytes, and returns the message if they complete one.

        A message that finds no memory is skipped, and its last part raises the MemoryError.
        """
        self.wanted -= len(part)
        try:
            if not self._is_skipping:
                self._buffer += part
        except MemoryError:
            if self._header is None:
                raise
            self._buffer.clear()
            self._is_skipping = True
        if not self.wanted and self._header is None:
            number, key_count, value_count, size = HEADER.unpack(self._buffer)
            self._check(Code(number), key_count, value_count, size)
            self._header = Code(number), key_count, value_count
            self._buffer.clear()
            self.wanted = _LENGTH_BYTES * (key_count + value_count) + size
        if self.wanted or self._header is None:
            return None
        header, body, is_skipped = self._header, self._buffer, self._is_skipping
        self._start()
        if is_skipped:
            raise MemoryError
        return _split(*header, memoryview(body))


def _split(code: Code, key_count: int, value_count: int, body: memoryview) -> Message:
    lengths = struct.unpack_from(f"<{key_count + value_count}I", body)
    offset = _LENGTH_BYTES * len(lengths)
    if offset + sum(lengths) != len(body):
        raise ValueError("the lengths in a message do not add up")
    limits.check_size("a key", max(lengths[:key_count], default=0), limits.MAX_KEY_BYTES)
    limits.check_size("a value", max(lengths[key_count:], default=0), limits.MAX_VALUE_BYTES)
    fields = []
    for length in lengths:
        fields.append(bytes(body[offset : offset + length]))
        offset += length
    return Message(code, fields[:key_count], fields[key_count:])


def parse_request(encoded: memoryview) -> Message:
    parser = Parser()
    message = parser.feed(encoded[: HEADER.size])
    if message is None and len(encoded) == HEADER.size + parser.wanted:
        message = parser.feed(encoded[HEADER.size :])
    if message is None:
        raise ValueError("a message is not as long as its header says")
    return message
