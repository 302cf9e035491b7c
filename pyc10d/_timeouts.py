"""Timeouts as users give them, and polling until a deadline."""

import math
import numbers
import time
from collections.abc import Iterator
from datetime import timedelta

Timeout = timedelta | float

DEFAULT_TIMEOUT_S = 30 * 60.0
# Ten years stand for "no limit", and leave room to add a clock reading in 64-bit nanoseconds.
LONGEST_TIMEOUT_S = 10 * 365 * 86400.0
# A signal that lands on another thread does not wake the main one, which alone runs the handlers.
SIGNAL_CHECK_S = 0.1


def to_seconds(timeout: object, default: float = DEFAULT_TIMEOUT_S) -> float:
    if timeout is None:
        return default
    if isinstance(timeout, timedelta):
        seconds = timeout.total_seconds()
    elif isinstance(timeout, numbers.Real) and not isinstance(timeout, bool):
        try:
            seconds = float(timeout)
        except OverflowError:
            seconds = -math.inf if timeout < 0 else math.inf
    else:
        raise TypeError(f"timeout must be a timedelta or a number of seconds, not {timeout!r}")
    if not seconds > 0:
        raise ValueError(f"timeout must be longer than zero, not {timeout!r}")
    return min(seconds, LONGEST_TIMEOUT_S)


def backoff(
    deadline: float = math.inf, first_s: float = 0.001, longest_s: float = 0.05
) -> Iterator[None]:
    """Yields at once, and then after growing pauses; for the last time at the deadline.

    The deadline is a reading of `time.monotonic`.
    """
    pause_s = first_s
    yield
    while (left_s := deadline - time.monotonic()) > 0:
        time.sleep(min(pause_s, left_s))
        pause_s = min(1.4 * pause_s, longest_s)
        yield
