"""The hook by which something above RPC goes along with calls, and sees what they carry.

Each request that is made while a call context is current names it, by a module and a number. The
callee imports that module and calls its `join(number)`. What that returns is current while the
function runs and its result is packed.
"""

import functools
import importlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

from pyc10d._native.active_messages import call_without_gc


class CallContext(Protocol):
    def leave_for(self, peer: int) -> tuple[str, int] | None:
        """Is told of each request, and gives its name if it goes along."""

    def reduce(self, peer: int, is_result: bool, value: object) -> Any:
        """As Pickler.reducer_override, for the objects of a message to `peer`."""


current: ContextVar[CallContext | None] = ContextVar("call_context", default=None)
switch: Callable[[CallContext | None], object] = functools.partial(call_without_gc, current.set)


@functools.cache
def joiner(module: str) -> Callable[[int], CallContext]:
    join: Callable[[int], CallContext] = importlib.import_module(module).join
    return join
