"""Lets one thread at a time use a leaf's `.grad`, or add to its gradient in a context.

One lock for all leaves would not do: DistributedDataParallel waits for other ranks under a claim.
"""

import os
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from pyc10d import _blocking

T = TypeVar("T")


class _Claim(NamedTuple):
    leaves: set[int]
    thread: int
    held: "threading.Lock"


_claims: dict[int, _Claim] = {}
_lock = _blocking.short_lock()


def _rival_of(own: _Claim) -> _Claim | None:
    """If there is none, the claim is entered."""
    with _lock:
        for other in _claims.copy().values():
            if not own.leaves.isdisjoint(other.leaves):
                return other
        _claims[id(own)] = own
    return None


def run_claimed(leaves: Iterable[object], work: Callable[[], T]) -> T:
    """Takes all of the leaves at once, so that two claims cannot wait for each other.

    Ctrl-C could interrupt the `__exit__` of a context manager, and leave them claimed for good.
    """
    own = _Claim(set(map(id, leaves)), threading.get_ident(), threading.Lock())
    key = id(own)
    with own.held:
        try:
            while rival := _rival_of(own):
                if rival.thread == own.thread:
                    raise RuntimeError(
                        "a hook, finalizer or signal handler has started a backward pass to a leaf "
                        "whose gradient its own thread is adding up. Start it after backward()."
                    )
                _blocking.before_blocking()
                with rival.held:
                    pass
            return work()
        finally:
            _claims.pop(key, None)


os.register_at_fork(after_in_child=_claims.clear)
