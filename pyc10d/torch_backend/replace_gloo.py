"""Under PYC10D_REPLACE_GLOO, makes pyc10d's groups where torch was about to make Gloo's."""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from pyc10d._net import addresses, settings
from pyc10d.torch_backend.group import TorchGroup
from pyc10d.torch_backend.versions import HAS_PYTHON_BACKEND

_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off")


def _is_on() -> bool:
    value = settings.text("PYC10D_REPLACE_GLOO") or "0"
    if value.lower() not in _ON + _OFF:
        raise ValueError(f"PYC10D_REPLACE_GLOO must be 1 or 0, not {value!r}")
    return value.lower() in _ON


@functools.cache
def _say_once(text: str) -> None:
    logging.getLogger("pyc10d").warning("PYC10D_REPLACE_GLOO: %s", text)


def _replacement(backend: str, config: Any) -> str | None:
    """The backend to ask torch for instead, if any."""
    devices = dict(config.device_backend_map)
    if backend == "undefined" and not torch.accelerator.is_available():
        devices = {"cpu": "gloo"}  # torch 2.13 goes by what it was built for
    if devices.pop("cpu", None) != "gloo":
        return None
    if ":" not in backend and not torch.cuda.is_available():
        devices.clear()  # plain "gloo" stands for CUDA too, even on a machine that has none
    if devices and not HAS_PYTHON_BACKEND:
        _say_once(
            f'groups with "{config}" keep Gloo, since torch {torch.__version__} cannot put pyc10d '
            'beside another backend. Use torch 2.14, or ask for "cpu:gloo".'
        )
        return None
    _say_once("pyc10d carries CPU tensors in place of Gloo.")
    others = "".join(f",{device}:{name}" for device, name in devices.items())
    return f"cpu:pyc10d{others}" if others else "pyc10d"


def make_group(original: Callable[..., Any], *given: Any, **named: Any) -> Any:
    """In place of torch's `_new_process_group_helper`, which is `original`."""
    call = inspect.signature(original).bind(*given, **named)
    asked = call.arguments["backend"]
    if not _is_on() or not (ours := _replacement(asked, config := dist.BackendConfig(asked))):
        return original(*given, **named)
    call.arguments["backend"] = ours
    addresses.heed_gloos_interface()
    group, store = original(*call.args, **call.kwargs)
    if isinstance(group, dist.ProcessGroup):
        # Frameworks refuse a name that they do not know, or take it for a GPU's backend.
        registry = dist.distributed_c10d._world
        registry.pg_map[group], registry.pg_backend_config[group] = (asked, store), str(config)
    return group, store


def monitored_barrier(
    original: Callable[..., None],
    group: Any = None,
    timeout: Any = None,
    wait_all_ranks: bool = False,
) -> None:
    """In place of torch's, which on 2.13 refuses a group that was not asked for as plain "gloo"."""
    meant = dist.group.WORLD if group is None else group
    if isinstance(meant, TorchGroup):
        meant.monitored_barrier(timeout, wait_all_ranks)
    else:
        original(group, timeout, wait_all_ranks)
