"""Process groups, and the functions that act on the default one.

As in torch, `pyc10d.group.WORLD` is the default group, or None before there is one.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    if name != "WORLD":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pyc10d.group import world

    return world.default
