"""The hook by which something above RPC goes along with calls, and sees what they carry.

A call context is pickled into each request that is made while it is current, so the request names
the module that the callee needs. There it is current while the function runs and its result is
packed.
"""

from contextvars import ContextVar
from typing import Any, Protocol

from pyc10d._context_vars import uninterrupted


class CallContext(Protocol):
    def leave_for(self, peer: int) -> bool:
        """Is told of each request, and says whether it goes along."""

    def reduce(self, peer: int, is_result: bool, value: object) -> Any:
        """As Pickler.reducer_override, for the objects of a message to `peer`."""


current: ContextVar[CallContext | None] = ContextVar("call_context", default=None)


def switch(context: CallContext | None) -> None:
    uninterrupted(current.set, context)
