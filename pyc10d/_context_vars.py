"""Keeps finalizers out of the operations on context variables.

Python 3.11 may collect garbage in the middle of one. A finalizer that then sets a variable, as
`no_grad()` and an autograd context do, frees the mapping in use, and the interpreter crashes.
"""

import functools
import gc
import operator
import sys
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def uninterrupted(operation: Callable[..., T], *arguments: Any) -> T:
    """For `ContextVar.set`, `ContextVar.reset` and `copy_context`."""
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return operation(*arguments)
    steps: Any = gc.disable, functools.partial(operation, *arguments), gc.enable
    try:
        # No bytecode runs between the steps, so no other thread sees the collector turned off.
        result: T
        _, result, _ = map(operator.call, steps)
        return result
    except BaseException:
        gc.enable()
        raise
