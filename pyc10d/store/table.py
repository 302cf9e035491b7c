"""What each request means. Every store keeps its contents in one of these, and adds the waiting."""

import enum
import re
from collections import deque
from collections.abc import Sequence

from pyc10d.errors import DistStoreError
from pyc10d.store import arguments, limits
from pyc10d.store.messages import Code, Message

_NUMBER = re.compile(rb"\s*[+-]?[0-9]{1,19}\s*")


class Need(enum.Enum):
    """What a key must have for a request to go on. Values and queues are named apart."""

    EITHER = enum.auto()
    VALUE = enum.auto()
    QUEUED = enum.auto()


_NEEDS = {Code.WAIT: Need.EITHER, Code.GET: Need.VALUE, Code.POP: Need.QUEUED}


class Call:
    """A request, and how far it has got."""

    def __init__(self, request: Message) -> None:
        self.request = request
        # Looking on from the key that was missing keeps a wait for many keys linear.
        self.position = 0

    @property
    def awaited(self) -> tuple[Need, bytes]:
        return _NEEDS[self.request.code], self.request.keys[self.position]


def _to_number(key: bytes, digits: bytes) -> int:
    if digits and not _NUMBER.fullmatch(digits):
        raise ValueError(
            f"cannot add to the key {arguments.text(key)!r}: {digits[:40]!r} is not a whole "
            "number. Keep counters under keys of their own."
        )
    return int(digits or 0)


def _done(number: int) -> Message:
    return Message(Code.DONE, values=[b"%d" % number])


class Table:
    """Not thread-safe. A request that is refused changes nothing.

    One that Ctrl-C or a MemoryError cuts short may have taken effect, and leaves the table sound.

    Attributes:
        changes: Grows whenever the contents change.
    """

    def __init__(self) -> None:
        self.changes = 0
        self._values: dict[bytes, bytes | bytearray] = {}
        self._queues: dict[bytes, deque[bytes]] = {}
        self._entries = self._bytes = 0
        self._is_midway = False  # the two totals may differ from the contents

    def has(self, need: Need, key: bytes) -> bool:
        return (need is not Need.QUEUED and key in self._values) or (
            need is not Need.VALUE and bool(self._queues.get(key))
        )

    def attempt(self, call: Call) -> Message | None:
        """The reply, or None if the call is to be attempted again once `call.awaited` is there."""
        if self._is_midway:
            self._recount()
        reply = self._attempt(call)
        self._is_midway = False
        return reply

    def _recount(self) -> None:
        self._queues = {key: queue for key, queue in self._queues.items() if queue}
        self._entries = len(self._values) + sum(map(len, self._queues.values()))
        self._bytes = sum(len(key) + len(value) for key, value in self._values.items()) + sum(
            len(key) + len(value) for key, queue in self._queues.items() for value in queue
        )

    def _attempt(self, call: Call) -> Message | None:
        if call.request.code is Code.BARRIER:
            call.request = self._arrive(*call.request.keys, *call.request.values)
        if need := _NEEDS.get(call.request.code):
            keys = call.request.keys
            for _ in keys:
                if not self.has(need, keys[call.position]):
                    return None
                call.position = (call.position + 1) % len(keys)
        return self._answer(call.request.code, call.request.keys, call.request.values)

    def give_up(self, call: Call) -> Message:
        need, _ = call.awaited
        return Message(Code.MISSING, [key for key in call.request.keys if not self.has(need, key)])

    def _answer(self, code: Code, keys: Sequence[bytes], values: Sequence[bytes]) -> Message:
        match code:
            case Code.SET:
                self._set(dict(zip(keys, values, strict=True)))
            case Code.APPEND:
                self._append(keys[0], values[0])
            case Code.PUSH:
                self._account(1, len(keys[0]) + len(values[0]))
                self._queues.setdefault(keys[0], deque()).append(values[0])
            case Code.GET:
                size = sum(len(self._values[key]) for key in keys)
                limits.check_size("a result", size, limits.MAX_CALL_BYTES)
                return Message(Code.DONE, values=[self._get(key) for key in keys])
            case Code.COMPARE_SET:
                return Message(Code.DONE, values=[self._compare_set(keys[0], *values)])
            case Code.POP:
                return Message(Code.DONE, values=[self._pop(keys[0])])
            case Code.LIST:
                return Message(Code.DONE, list(self._values))
            case Code.ADD:
                total = self._sum(keys[0], values[0])
                self._set({keys[0]: b"%d" % total})
                return _done(total)
            case Code.DELETE:
                return _done(self._delete(keys[0]))
            case Code.CHECK:
                return _done(all(self.has(Need.EITHER, key) for key in keys))
            case Code.COUNT:
                return _done(len(self._values))
            case Code.QUEUE_LENGTH:
                return _done(len(self._queues.get(keys[0], ())))
        return Message(Code.DONE)

    def _account(self, more_entries: int, more_bytes: int) -> None:
        """Comes before each change."""
        entries, size = self._entries + more_entries, self._bytes + more_bytes
        if entries > limits.MAX_ENTRIES or size > limits.MAX_STORE_BYTES:
            raise DistStoreError(
                f"the store is full: it would hold {entries} entries of {size} bytes in all, and "
                f"its limits are {limits.MAX_ENTRIES} and {limits.MAX_STORE_BYTES}. Delete the "
                "keys that are no longer needed."
            )
        self._is_midway, self._entries, self._bytes = True, entries, size
        self.changes += 1

    def _set(self, items: dict[bytes, bytes]) -> None:
        replaced = [len(key) + len(self._values[key]) for key in items if key in self._values]
        size = sum(len(key) + len(value) for key, value in items.items())
        self._account(len(items) - len(replaced), size - sum(replaced))
        self._values.update(items)

    def _get(self, key: bytes) -> bytes:
        # Kept as bytes, so that all who are reading it share one copy.
        value = self._values[key] = bytes(self._values[key])
        return value

    def _append(self, key: bytes, more: bytes) -> None:
        if (value := self._values.get(key)) is None:
            self._set({key: more})
            return
        limits.check_size("a value", len(value) + len(more), limits.MAX_VALUE_BYTES)
        self._account(0, len(more))
        if isinstance(value, bytes):
            value = self._values[key] = bytearray(value)
        value += more

    def _compare_set(self, key: bytes, expected: bytes, desired: bytes) -> bytes:
        if self._values.get(key, b"") == expected:
            self._set({key: desired})
        return self._get(key) if key in self._values else expected

    def _sum(self, key: bytes, amount: bytes) -> int:
        before = self._get(key) if key in self._values else b""
        total = _to_number(key, before) + _to_number(key, amount)
        if not -(2**63) <= total < 2**63:
            raise ValueError(
                f"cannot add to the key {arguments.text(key)!r}: {total} does not fit in 64 bits"
            )
        return total

    def _delete(self, key: bytes) -> bool:
        if (value := self._values.get(key)) is not None:
            self._account(-1, -len(key) - len(value))
            del self._values[key]
        return value is not None

    def _pop(self, key: bytes) -> bytes:
        self._account(-1, -len(key) - len(self._queues[key][0]))
        value = self._queues[key].popleft()
        if not self._queues[key]:
            del self._queues[key]
        return value

    def _arrive(self, counter: bytes, gate: bytes, world_size: bytes) -> Message:
        """One request both counts and waits, so that the server's process may exit once through."""
        arrived = self._sum(counter, b"1")
        is_last = arrived >= _to_number(counter, world_size)
        self._set({counter: b"%d" % arrived} | ({gate: b""} if is_last else {}))
        return Message(Code.WAIT, [gate])
