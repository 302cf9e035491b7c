"""Lets one thread at a time use a leaf's `.grad`, or add to its gradient in a context.

One lock for all leaves would not do: DistributedDataParallel waits for other ranks under a claim.
"""

import os
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from pyc10d import _blocking

T = TypeVar("T")


# The ids of the leaves, the thread, and a lock that it holds.
_Claim = tuple[set[int], int, "threading.Lock"]

_claims: dict[int, _Claim] = {}
_lock = _blocking.short_lock()


def _wait_for(rival: _Claim) -> None:
    _, thread, held = rival
    if thread == threading.get_ident():
        raise RuntimeError(
            "a hook, finalizer or signal handler has started a backward pass to a leaf "
            "whose gradient its own thread is adding up. Start it after backward()."
        )
    _blocking.before_blocking()
    with held:
        pass


def run_claimed(leaves: Iterable[object], work: Callable[..., T], *arguments: object) -> T:
    """Takes all of the leaves at once, so that two claims cannot wait for each other.

    Ctrl-C could interrupt the `__exit__` of a context manager, and leave them claimed for good.
    """
    own = ids, _, held = set(map(id, leaves)), threading.get_ident(), threading.Lock()
    key = id(own)
    with held:
        try:
            while True:
                with _lock:
                    for rival in _claims.copy().values():
                        if not ids.isdisjoint(rival[0]):
                            break
                    else:
                        _claims[key] = own
                        break
                _wait_for(rival)
            return work(*arguments)
        finally:
            _claims.pop(key, None)


os.register_at_fork(after_in_child=_claims.clear)
