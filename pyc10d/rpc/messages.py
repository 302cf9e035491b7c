"""What the active messages of RPC hold, and their packing and unpacking.

The parts are a pickle and its arrays. A marked message has one more: the forks of the references
inside, so that they are counted even if the pickle cannot be loaded, or is lost in a reset.
"""

import functools
import importlib
import math
import pickle
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from pyc10d import _pickling
from pyc10d._native.active_messages import (
    FIRST_KIND,
    FOREVER_NS,
    KEEP_LAST,
    MARKED,
    RESET,
    TOO_LARGE,
)
from pyc10d.errors import DistNetworkError
from pyc10d.rpc import call_context
from pyc10d.rpc.failures import RemoteError
from pyc10d.rpc.reference_counts import ForkData
from pyc10d.rpc.references import References
from pyc10d.rpc.workers import Workers

# The bits outside KIND_BITS are the core's.
CALL, CREATE, TASK, RESULT, FAILURE, COUNTS, CREATED, WAKE, WAVE, BYE, MEMBERS = range(
    FIRST_KIND, 12 * FIRST_KIND, FIRST_KIND
)
KIND_BITS = KEEP_LAST - FIRST_KIND

F = TypeVar("F", bound=Callable[..., Any])
# A function, its arguments and its keyword arguments.
Request = tuple[Any, Any, Any]


@functools.lru_cache(maxsize=16)
def nanoseconds(timeout_s: float) -> int:
    return FOREVER_NS if timeout_s * 1e9 >= FOREVER_NS else math.ceil(timeout_s * 1e9)


own_names: dict[int, str] = {}  # by the id of the function


def by_own_name(function: F) -> F:
    """For the library's frequent calls. Pickle would run the import machinery at both ends."""
    own_names[id(function)] = f"{function.__module__}:{function.__name__}"
    return function


@functools.cache
def own_function(name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(module), attribute)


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


class Codec:
    """`fork_of` and `handle_for` convert between an RRef and what travels of it."""

    def __init__(
        self,
        workers: Workers,
        references: References,
        fork_of: Callable[[Any], ForkData],
        handle_for: Callable[[ForkData, int], Any],
    ) -> None:
        self._workers, self._references = workers, references
        self._fork_of, self._handle_for = fork_of, handle_for

    def pack(
        self, peer: int, kind: int, value: Any, handles: list[Any]
    ) -> tuple[int, list[Any], list[ForkData]]:
        """The kind, the parts, and the forks to withdraw if the message is not sent after all.

        The references in `value` are added to `handles`, which all go along.
        """
        override = None
        if kind == CALL and id(value[0]) in own_names:
            value = own_names[id(value[0])], value[1], value[2]
        if (context := call_context.current.get()) is not None and kind != FAILURE:
            override = functools.partial(context.reduce, peer, kind == RESULT)
            if kind != RESULT and (name := context.leave_for(peer)):
                value = (*value, *name)
        outer = _scope.leaving
        try:
            _scope.leaving = handles
            parts = _pickling.pack_buffers(value, override)
        finally:
            _scope.leaving = outer
        if not handles:
            return kind, parts, []
        forks = self._references.share(list(map(self._fork_of, handles)), peer)
        return kind | MARKED | KEEP_LAST, [*parts, pickle.dumps(list(map(tuple, forks)))], forks

    def take_references(self, peer: int, kind: int, parts: list[Any]) -> list[Any]:
        """Takes the forks off a marked message, and returns their handles."""
        forks = [ForkData(*each) for each in pickle.loads(parts.pop())] if parts else []
        self._references.arrive(forks, peer, kind & KIND_BITS == CREATE)
        return [self._handle_for(fork, peer) for fork in forks]

    def unpack(self, peer: int, kind: int, parts: list[Any], handles: list[Any]) -> Any:
        if kind & TOO_LARGE or not parts:
            raise self._loss_error(peer, kind)
        outer = _scope.arriving
        try:
            _scope.arriving = handles
            return pickle.loads(parts[0]) if len(parts) == 1 else _pickling.unpack(parts)
        except MemoryError as error:
            raise self._loss_error(peer, TOO_LARGE) from error
        except Exception as error:
            here, there = map(self._workers.describe, (self._workers.rank, peer))
            raise RemoteError(
                f"{here} cannot unpickle a message from {there}: {error!r}. Functions and classes "
                "go by name, so both must be able to import them."
            ) from error
        finally:
            _scope.arriving = outer

    def _loss_error(self, peer: int, kind: int) -> Exception:
        here, there = map(self._workers.describe, (self._workers.rank, peer))
        if kind & RESET:
            is_reply = kind & KIND_BITS in (RESULT, FAILURE)
            return DistNetworkError(
                f"the network reset the connection from {there} to {here}, and this call's "
                f"{'result' if is_reply else 'request'} was lost. The function "
                f"{'has run' if is_reply else 'has not run'}, and further calls will work.",
                self._workers.ids([peer, self._workers.rank]),
            )
        if kind & TOO_LARGE:
            return MemoryError(f"{here} has no memory for a message from {there}")
        return MemoryError(f"{there} has no memory for its reply to {here}")
