"""torch modules that live on another worker. Only their use imports torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyc10d.nn.remote_module import RemoteModule

__all__ = ["RemoteModule"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("pyc10d.nn.remote_module"), name)
