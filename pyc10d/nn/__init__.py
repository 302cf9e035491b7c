"""Collectives with gradients, and torch modules on other workers. Only those import torch."""

import importlib
from typing import TYPE_CHECKING, Any

from pyc10d.nn import functional
from pyc10d.nn.functional import (
    all_gather,
    all_reduce,
    all_to_all,
    all_to_all_single,
    broadcast,
    gather,
    reduce,
    reduce_scatter,
    scatter,
)

if TYPE_CHECKING:
    from pyc10d.nn.remote_module import RemoteModule

__all__ = [
    "RemoteModule",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "all_to_all_single",
    "broadcast",
    "functional",
    "gather",
    "reduce",
    "reduce_scatter",
    "scatter",
]


def __getattr__(name: str) -> Any:
    if name != "RemoteModule":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("pyc10d.nn.remote_module"), name)
