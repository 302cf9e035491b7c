"""The interface of all stores."""

from collections.abc import Iterable
from datetime import timedelta
from typing import NoReturn, Self

from pyc10d._timeouts import Timeout, to_seconds
from pyc10d.store import arguments, limits
from pyc10d.store.arguments import Key, Value


class Store:
    """Keys with values, and named queues, shared by threads or processes.

    A subclass defines the calls that it supports. `multi_get`, `multi_set` and `barrier` come
    with `set`, `get`, `add` and `wait`.
    """

    _timeout_s = limits.DEFAULT_TIMEOUT_S

    def _unsupported(self, call: str) -> NoReturn:
        raise NotImplementedError(
            f"{type(self).__name__} does not define {call}(). Define it in a subclass, or use a "
            "TCPStore, FileStore or HashStore."
        )

    @property
    def timeout(self) -> timedelta:
        """How long a call waits, unless it is given a timeout of its own."""
        return timedelta(seconds=self._timeout_s)

    def set_timeout(self, timeout: Timeout) -> None:
        """Changes `timeout`, for this handle alone."""
        self._timeout_s = to_seconds(timeout, limits.DEFAULT_TIMEOUT_S)

    def clone(self) -> Self:
        """Another handle on the same contents, with a timeout of its own."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def has_extended_api(self) -> bool:
        """Whether `append`, `multi_get` and `multi_set` each take a single request."""
        return False

    def set(self, key: Key, value: Value) -> None:
        """Gives the key a value, in place of any that it has."""
        self._unsupported("set")

    def get(self, key: Key) -> bytes:
        """Waits until the key has a value, and returns it."""
        self._unsupported("get")

    def add(self, key: Key, amount: int) -> int:
        """Adds to a counter, which starts at 0 and is kept as decimal digits. Returns the sum."""
        self._unsupported("add")

    def compare_set(self, key: Key, expected_value: Value, desired_value: Value) -> bytes:
        """Sets the key if it holds `expected_value`; an absent key counts as holding "".

        Returns the key's value afterwards, or `expected_value` if it is still absent.
        """
        self._unsupported("compare_set")

    def delete_key(self, key: Key) -> bool:
        """Returns whether the key had a value."""
        self._unsupported("delete_key")

    def check(self, keys: Iterable[Key]) -> bool:
        """Whether each key has a value, or names a queue that is not empty."""
        self._unsupported("check")

    def wait(self, keys: Iterable[Key], timeout: Timeout | None = None) -> None:
        """Waits until `check(keys)` is true."""
        self._unsupported("wait")

    def num_keys(self) -> int:
        """How many keys have values."""
        self._unsupported("num_keys")

    def list_keys(self) -> list[str]:
        """The keys that have values."""
        self._unsupported("list_keys")

    def queue_push(self, key: Key, value: Value) -> None:
        """Adds a value to the end of a queue, which is apart from the same key's value."""
        self._unsupported("queue_push")

    def queue_pop(self, key: Key, block: bool = True) -> bytes:
        """Takes the oldest value. Without `block`, an empty queue raises QueueEmptyError."""
        self._unsupported("queue_pop")

    def queue_len(self, key: Key) -> int:
        """How many values the queue holds."""
        self._unsupported("queue_len")

    def append(self, key: Key, value: Value) -> None:
        """Extends the key's value, or sets it if there is none."""
        self._unsupported("append")

    def multi_get(self, keys: Iterable[Key]) -> list[bytes]:
        """Waits until each key has a value, and returns the values in the keys' order."""
        return [self.get(key) for key in keys]

    def multi_set(self, keys: Iterable[Key], values: Iterable[Value]) -> None:
        """Gives each key the value at the same position."""
        for key, value in list(zip(keys, values, strict=True)):
            self.set(key, value)

    def barrier(self, key: Key, world_size: int, timeout: Timeout | None = None) -> None:
        """Waits until `world_size` callers have come with this key, which serves only once."""
        counter, gate = barrier_keys(key)
        world_size = arguments.whole_number("world_size", world_size, 1)
        patience = timedelta(seconds=to_seconds(timeout, self._timeout_s))
        if self.add(counter, 1) >= world_size:
            self.set(gate, b"")
        self.wait([gate], patience)


def barrier_keys(key: Key) -> tuple[str, str]:
    name = arguments.text(arguments.key_bytes(key))
    return f"{name}/num_members", f"{name}/last_member"
