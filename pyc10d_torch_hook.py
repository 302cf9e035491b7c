"""Registers pyc10d's backend with torch, which calls `register` at the end of every import.

It lies outside the package so that programs which never use the backend load nothing more.
"""

import functools
import importlib
import logging
import os
from collections.abc import Callable
from typing import Any


def _lazy(module: str, function: str, *first: Any) -> Callable[..., Any]:
    def call(*given: Any, **named: Any) -> Any:
        loaded = importlib.import_module(f"pyc10d.torch_backend.{module}")
        return getattr(loaded, function)(*first, *given, **named)

    return call


def _replacement(function: str, original: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(original)(_lazy("replace_gloo", function, original))


def _register() -> None:
    distributed: Any = importlib.import_module("torch.distributed")
    if not distributed.is_available() or hasattr(distributed.Backend, "PYC10D"):
        return
    distributed.Backend.register_backend(
        "pyc10d", _lazy("creation", "create_group"), extended_api=True, devices=["cpu"]
    )
    distributed.register_rendezvous_handler("pyc10d", _lazy("creation", "meet"))
    # The value is checked as a group is made, where an error can be raised.
    if os.environ.get("PYC10D_REPLACE_GLOO", "").strip() not in ("", "0"):
        c10d = distributed.distributed_c10d
        c10d._new_process_group_helper = _replacement("make_group", c10d._new_process_group_helper)
        c10d.monitored_barrier = _replacement("monitored_barrier", c10d.monitored_barrier)
        distributed.monitored_barrier = c10d.monitored_barrier


def register() -> None:
    try:
        _register()
    except Exception as error:  # it would break `import torch`, as a warning can too
        logging.getLogger("pyc10d").warning(
            "pyc10d could not add its backend to this version of torch: %r. "
            "Install a tested version with: pip install 'pyc10d[torch]'",
            error,
        )
