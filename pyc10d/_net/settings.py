"""Environment variables as people type them: any case, stray spaces, empty for unset."""

import os
import re

from pyc10d._native import TRANSPORTS

_LAST_PORT = 65535


def text(variable: str) -> str | None:
    return os.environ.get(variable, "").strip() or None


def number(variable: str) -> int | None:
    value = text(variable)
    if value is not None and not re.fullmatch(r"\+?[0-9]+", value):
        raise ValueError(f"{variable} must be a whole number, 0 or more, not {value!r}")
    return None if value is None else int(value)


def port(variable: str) -> int | None:
    value = number(variable)
    if value is not None and not 0 < value <= _LAST_PORT:
        raise ValueError(f"{variable} must be a port from 1 to {_LAST_PORT}, not {value}")
    return value


def transport(argument: object) -> str:
    source = "PYC10D_TRANSPORT" if argument is None else "transport"
    value = (text(source) or "auto") if argument is None else argument
    name = str(value).strip().lower()
    if name not in TRANSPORTS:
        raise ValueError(f"{source} must be one of {', '.join(TRANSPORTS)}, not {value!r}")
    return name


def port_range() -> tuple[int, int]:
    """The first and the last port to listen on; zeros for any."""
    value = text("PYC10D_PORT_RANGE")
    if value is None:
        return 0, 0
    match = re.fullmatch(r"([0-9]+)(?:\s*[-:\u2013]\s*([0-9]+))?", value)
    first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 0 < first <= last <= _LAST_PORT:
        raise ValueError(
            f"PYC10D_PORT_RANGE must be two ports from 1 to {_LAST_PORT}, the lower first, "
            f"as in 50000-50100, not {value!r}"
        )
    return first, last
