"""Lets the ranks agree on what they are about to do, where a signature cannot hold it."""

import hashlib
import pickle
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from pyc10d.errors import MismatchError
from pyc10d.group.communicator import Caller, Communicator

T = TypeVar("T")
# Takes all ranks' descriptions, and the ranks whose own differs from the first's.
Explanation = Callable[[Sequence[T], list[int]], MismatchError]


def agree(communicator: Communicator, call: Caller, own: T, explain: Explanation[T]) -> None:
    """Raises on every rank unless all descriptions have one `repr`. The group survives that."""
    digest = np.frombuffer(hashlib.blake2b(repr(own).encode(), digest_size=16).digest(), np.uint64)
    digests = np.empty((communicator.size, digest.size), digest.dtype)
    call("all_gather_into_tensor", digests, digest)
    if odd := np.flatnonzero((digests != digests[0]).any(axis=1)).tolist():
        pickled, sizes = pickle.dumps(own), np.empty(communicator.size, np.int64)
        call("all_gather_into_tensor", sizes, np.array([len(pickled)], np.int64))
        everyone = [np.empty(size, np.uint8) for size in sizes]
        call("all_gather", everyone, np.frombuffer(pickled, np.uint8))
        raise explain([pickle.loads(each.data) for each in everyone], odd)


def as_different_calls(communicator: Communicator, remedy: str) -> Explanation[str]:
    def explain(calls: Sequence[str], odd: list[int]) -> MismatchError:
        shown = {communicator.names[rank]: calls[rank] for rank in (0, odd[0])}
        lines = "".join(f"  rank {name}: {call}\n" for name, call in shown.items())
        return MismatchError(f"the ranks made different calls:\n{lines}{remedy}", sorted(shown))

    return explain
