"""Decorators for functions that are called through RPC."""

from typing import TypeVar

__all__ = ["async_execution"]

F = TypeVar("F")


def async_execution(fn: F) -> F:
    """Says that `fn` returns a future, whose value is the call's result.

    The call holds no thread while that future is pending. This works above or below
    `@staticmethod` and `@classmethod`, and leaves local calls as they are.
    """
    vars(getattr(fn, "__func__", fn))["_returns_future"] = True
    return fn
