"""Environment variables as people type them: any case, stray spaces, empty for unset."""

import os
import re

from pyc10d._timeouts import LONGEST_TIMEOUT_S

# Start-up sends every rank a few hundred bytes about each, in one message.
MAX_WORLD_SIZE = 1 << 16
LAST_PORT = 65535
_STALL_S = 60


def text(variable: str) -> str | None:
    return os.environ.get(variable, "").strip() or None


def number(variable: str) -> int | None:
    value = text(variable)
    if value is not None and not re.fullmatch(r"\+?[0-9]+", value):
        raise ValueError(f"{variable} must be a whole number, 0 or more, not {value!r}")
    return None if value is None else int(value)


def port(variable: str) -> int | None:
    value = number(variable)
    if value is not None and not 0 < value <= LAST_PORT:
        raise ValueError(f"{variable} must be a port from 1 to {LAST_PORT}, not {value}")
    return value


def stall_seconds() -> float:
    """Zero for never."""
    value = number("PYC10D_STALL_SECONDS")
    return _STALL_S if value is None else min(value, LONGEST_TIMEOUT_S)


def port_range() -> tuple[int, int]:
    """The first and the last port to listen on; zeros for any."""
    value = text("PYC10D_PORT_RANGE")
    if value is None:
        return 0, 0
    match = re.fullmatch(r"([0-9]+)(?:\s*[-:\u2013]\s*([0-9]+))?", value)
    first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 0 < first <= last <= LAST_PORT:
        raise ValueError(
            f"PYC10D_PORT_RANGE must be two ports from 1 to {LAST_PORT}, the lower first, "
            f"as in 50000-50100, not {value!r}"
        )
    return first, last
