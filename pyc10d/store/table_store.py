"""A store's calls as requests to a table, wherever that is kept."""

import abc
from collections.abc import Iterable, Sequence

from pyc10d._timeouts import Timeout, to_seconds
from pyc10d.errors import QueueEmptyError, StoreTimeoutError
from pyc10d.store import arguments, messages, reentry
from pyc10d.store.arguments import Key, Value
from pyc10d.store.base import Store, barrier_keys
from pyc10d.store.messages import Code, Message

_KEYS_NAMED = 10


def _request(code: Code, keys: Iterable[Key] = (), values: Iterable[Value] = ()) -> Message:
    reentry.check_may_call()
    request = Message(
        code,
        [arguments.key_bytes(key) for key in arguments.as_list("keys", keys)],
        [arguments.value_bytes(value) for value in arguments.as_list("values", values)],
    )
    size = sum(map(len, request.keys)) + sum(map(len, request.values))
    messages.check_request(code, len(request.keys), len(request.values), size)
    return request


def _name(keys: Sequence[bytes]) -> str:
    named = ", ".join(repr(arguments.text(key)) for key in keys[:_KEYS_NAMED])
    return named + (f" and {len(keys) - _KEYS_NAMED} more" if len(keys) > _KEYS_NAMED else "")


class TableStore(Store, abc.ABC):
    @abc.abstractmethod
    def _ask(self, request: Message, wait_s: float) -> Message:
        """The table's reply, which is MISSING if keys are still absent after `wait_s`."""

    def _call(
        self,
        code: Code,
        keys: Iterable[Key] = (),
        values: Iterable[Value] = (),
        timeout: Timeout | None = None,
    ) -> Message:
        request, wait_s = _request(code, keys, values), to_seconds(timeout, self._timeout_s)
        reply = self._ask(request, wait_s)
        if reply.code is Code.MISSING:
            cause = {
                Code.BARRIER: "every member comes to the barrier",
                Code.POP: "something pushes to that queue",
            }.get(code, "whoever should set it is running")
            raise StoreTimeoutError(
                f"timed out after {wait_s:g} s waiting for {_name(reply.keys)} in {self!r}. "
                f"Check that {cause}, or raise the timeout."
            )
        return reply

    def __reduce_ex__(self, protocol: object) -> str:
        raise TypeError(
            f"a {type(self).__name__} cannot be pickled or copied. Open one in each process, or "
            "call clone()."
        )

    def has_extended_api(self) -> bool:
        return True

    def set(self, key: Key, value: Value) -> None:
        self._call(Code.SET, [key], [value])

    def multi_set(self, keys: Iterable[Key], values: Iterable[Value]) -> None:
        self._call(Code.SET, keys, values)

    def get(self, key: Key) -> bytes:
        return self._call(Code.GET, [key]).values[0]

    def multi_get(self, keys: Iterable[Key]) -> list[bytes]:
        return list(self._call(Code.GET, keys).values)

    def add(self, key: Key, amount: int) -> int:
        digits = b"%d" % arguments.whole_number("amount", amount, -(2**63))
        return int(self._call(Code.ADD, [key], [digits]).values[0])

    def append(self, key: Key, value: Value) -> None:
        self._call(Code.APPEND, [key], [value])

    def compare_set(self, key: Key, expected_value: Value, desired_value: Value) -> bytes:
        return self._call(Code.COMPARE_SET, [key], [expected_value, desired_value]).values[0]

    def delete_key(self, key: Key) -> bool:
        return bool(int(self._call(Code.DELETE, [key]).values[0]))

    def check(self, keys: Iterable[Key]) -> bool:
        return bool(int(self._call(Code.CHECK, keys).values[0]))

    def wait(self, keys: Iterable[Key], timeout: Timeout | None = None) -> None:
        self._call(Code.WAIT, keys, timeout=timeout)

    def num_keys(self) -> int:
        return int(self._call(Code.COUNT).values[0])

    def list_keys(self) -> list[str]:
        return [arguments.text(key) for key in self._call(Code.LIST).keys]

    def barrier(self, key: Key, world_size: int, timeout: Timeout | None = None) -> None:
        digits = b"%d" % arguments.whole_number("world_size", world_size, 1)
        self._call(Code.BARRIER, barrier_keys(key), [digits], timeout)

    def queue_push(self, key: Key, value: Value) -> None:
        self._call(Code.PUSH, [key], [value])

    def queue_pop(self, key: Key, block: bool = True) -> bytes:
        reply = self._call(Code.POP, [key]) if block else self._ask(_request(Code.POP, [key]), 0)
        if reply.code is Code.MISSING:
            raise QueueEmptyError(
                f"the queue {_name(reply.keys)} is empty. Pass block=True to wait for a value."
            )
        return reply.values[0]

    def queue_len(self, key: Key) -> int:
        return int(self._call(Code.QUEUE_LENGTH, [key]).values[0])
