"""Lets one thread at a time use a leaf's `.grad`, or add to its gradient in a context.

One lock for all leaves would not do: DistributedDataParallel waits for other ranks under a claim.
"""

import os
import threading
from collections.abc import Iterable

_claimed: set[int] = set()
_changed = threading.Condition(threading.Lock())


class Claim:
    """Takes all of its leaves at once, so that two claims cannot wait for each other."""

    def __init__(self, leaves: Iterable[object]) -> None:
        self._ids = set(map(id, leaves))

    def __enter__(self) -> None:
        with _changed:
            while not _claimed.isdisjoint(self._ids):
                _changed.wait()
            _claimed.update(self._ids)

    def __exit__(self, *_: object) -> None:
        with _changed:
            _claimed.difference_update(self._ids)
            _changed.notify_all()


os.register_at_fork(after_in_child=_claimed.clear)
