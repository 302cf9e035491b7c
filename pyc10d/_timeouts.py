"""Timeouts as users give them."""

import numbers
from datetime import timedelta

Timeout = timedelta | float

DEFAULT_TIMEOUT_S = 30 * 60.0
# Ten years stand for "no limit", and leave room to add a clock reading in 64-bit nanoseconds.
LONGEST_TIMEOUT_S = 10 * 365 * 86400.0


def to_seconds(timeout: object, default: float = DEFAULT_TIMEOUT_S) -> float:
    if timeout is None:
        return default
    if isinstance(timeout, timedelta):
        seconds = timeout.total_seconds()
    elif isinstance(timeout, numbers.Real) and not isinstance(timeout, bool):
        seconds = float(timeout)
    else:
        raise TypeError(f"timeout must be a timedelta or a number of seconds, not {timeout!r}")
    if not seconds > 0:
        raise ValueError(f"timeout must be longer than zero, not {timeout!r}")
    return min(seconds, LONGEST_TIMEOUT_S)
