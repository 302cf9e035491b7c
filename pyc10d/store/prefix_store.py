"""A part of another store's keys."""

import sys
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, Self

from pyc10d._timeouts import Timeout, to_seconds
from pyc10d.store import arguments, limits
from pyc10d.store.arguments import Key, Value
from pyc10d.store.base import Store


class PrefixStore(Store):
    """Puts `prefix/` before every key. `store` may be one of torch's, and keeps the timeout."""

    def __init__(self, prefix: str, store: Store | Any) -> None:
        torch_store = getattr(sys.modules.get("torch.distributed"), "Store", Store)
        if not isinstance(store, (Store, torch_store)):
            raise TypeError(f"store must be a Store, not {type(store).__name__}")
        self._prefix = arguments.text(arguments.key_bytes(prefix)) + "/"
        self._store: Store = store

    def __repr__(self) -> str:
        return f"PrefixStore({self._prefix[:-1]!r}, {self._store!r})"

    def _key(self, key: object) -> str:
        return self._prefix + arguments.text(arguments.key_bytes(key))

    def _keys(self, keys: Iterable[Key]) -> list[str]:
        return [self._key(key) for key in arguments.as_list("keys", keys)]

    @staticmethod
    def _if_given(timeout: Timeout | None) -> list[timedelta]:
        """Torch's stores take neither seconds nor None."""
        return [] if timeout is None else [timedelta(seconds=to_seconds(timeout))]

    @property
    def underlying_store(self) -> Store:
        """The store that this one wraps."""
        return self._store

    @property
    def timeout(self) -> timedelta:
        return self._store.timeout

    def set_timeout(self, timeout: Timeout) -> None:
        self._store.set_timeout(timedelta(seconds=to_seconds(timeout, limits.DEFAULT_TIMEOUT_S)))

    def clone(self) -> Self:
        twin = super().clone()
        twin._store = self._store.clone()
        return twin

    def has_extended_api(self) -> bool:
        return self._store.has_extended_api()

    def set(self, key: Key, value: Value) -> None:
        self._store.set(self._key(key), value)

    def multi_set(self, keys: Iterable[Key], values: Iterable[Value]) -> None:
        self._store.multi_set(self._keys(keys), values)

    def get(self, key: Key) -> bytes:
        return self._store.get(self._key(key))

    def multi_get(self, keys: Iterable[Key]) -> list[bytes]:
        return self._store.multi_get(self._keys(keys))

    def add(self, key: Key, amount: int) -> int:
        return self._store.add(self._key(key), amount)

    def append(self, key: Key, value: Value) -> None:
        self._store.append(self._key(key), value)

    def compare_set(self, key: Key, expected_value: Value, desired_value: Value) -> bytes:
        return self._store.compare_set(self._key(key), expected_value, desired_value)

    def delete_key(self, key: Key) -> bool:
        return self._store.delete_key(self._key(key))

    def check(self, keys: Iterable[Key]) -> bool:
        return self._store.check(self._keys(keys))

    def wait(self, keys: Iterable[Key], timeout: Timeout | None = None) -> None:
        self._store.wait(self._keys(keys), *self._if_given(timeout))

    def num_keys(self) -> int:
        """Counts all keys of the underlying store, as torch does."""
        return self._store.num_keys()

    def list_keys(self) -> list[str]:
        own = (key for key in self._store.list_keys() if key.startswith(self._prefix))
        return [key.removeprefix(self._prefix) for key in own]

    def barrier(self, key: Key, world_size: int, timeout: Timeout | None = None) -> None:
        self._store.barrier(self._key(key), world_size, *self._if_given(timeout))

    def queue_push(self, key: Key, value: Value) -> None:
        self._store.queue_push(self._key(key), value)

    def queue_pop(self, key: Key, block: bool = True) -> bytes:
        return self._store.queue_pop(self._key(key), block)

    def queue_len(self, key: Key) -> int:
        return self._store.queue_len(self._key(key))
