"""Registers pyc10d's backend with torch, which calls `register` at the end of every import.

It lies outside the package so that programs which never use the backend load nothing more.
"""

import importlib
from typing import Any


def _create_group(*arguments: Any) -> Any:
    return importlib.import_module("pyc10d.torch_backend.creation").create_group(*arguments)


def _meet(url: str, **options: Any) -> Any:
    return importlib.import_module("pyc10d.torch_backend.creation").meet(url, **options)


def register() -> None:
    distributed = importlib.import_module("torch.distributed")
    if not distributed.is_available() or hasattr(distributed.Backend, "PYC10D"):
        return
    distributed.Backend.register_backend(
        "pyc10d", _create_group, extended_api=True, devices=["cpu"]
    )
    distributed.register_rendezvous_handler("pyc10d", _meet)
