"""What the messages of RPC hold.

The parts are a pickle and its arrays. A marked message has one more: the forks of the references
inside, so that they are counted even if the pickle cannot be loaded, or is lost in a reset.
"""

import pickle
import threading
from typing import Any

from pyc10d import _pickling
from pyc10d._native.active_messages import FIRST_KIND, KEEP_LAST

# The bits outside KIND_BITS are the core's.
CALL, CREATE, TASK, RESULT, FAILURE, COUNTS, CREATED, NUDGE, WAVE, BYE = range(
    FIRST_KIND, 11 * FIRST_KIND, FIRST_KIND
)
KIND_BITS = KEEP_LAST - FIRST_KIND

# A function, its arguments and its keyword arguments.
Request = tuple[Any, Any, Any]


class _Scope(threading.local):
    """The references of the message that this thread is pickling or unpickling."""

    leaving: list[Any] | None = None
    arriving: list[Any] | None = None


_scope = _Scope()


def _arrived(index: int) -> Any:
    if _scope.arriving is None:
        raise RuntimeError("an RRef can be unpickled only as part of the RPC that it was sent in")
    return _scope.arriving[index]


def reduce_reference(reference: object) -> tuple[Any, ...]:
    if _scope.leaving is None:
        raise RuntimeError("an RRef can be pickled only by RPC; pass it as an argument or a result")
    _scope.leaving.append(reference)
    return _arrived, (len(_scope.leaving) - 1,)


def pack(value: object, references: list[Any], override: _pickling.Override | None) -> list[Any]:
    """Adds the references that it finds."""
    outer, _scope.leaving = _scope.leaving, references
    try:
        return _pickling.pack_buffers(value, override)
    finally:
        _scope.leaving = outer


def unpack(parts: list[Any], references: list[Any]) -> Any:
    outer, _scope.arriving = _scope.arriving, references
    try:
        return pickle.loads(parts[0], buffers=parts[1:])
    finally:
        _scope.arriving = outer
