"""Makes the group behind each of torch's, and the store for `init_method="pyc10d://"`."""

import contextlib
import socket
import sys
import traceback
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qs, urlsplit

import numpy as np
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store, TCPStore

from pyc10d import errors
from pyc10d._net import addresses
from pyc10d._timeouts import Timeout, to_seconds
from pyc10d.group import arguments, world
from pyc10d.group.process_group import ProcessGroup
from pyc10d.rendezvous import connect
from pyc10d.torch_backend.backend import TorchBackend
from pyc10d.torch_backend.group import TorchGroup
from pyc10d.torch_backend.reconfiguring import ReconfigurableGroup
from pyc10d.torch_backend.versions import HAS_PYTHON_BACKEND, warn_if_untested

errors._derive_from(dist)

# The ranks that `meet` has joined, until torch asks for its default group.
_met: list[ProcessGroup] = []


def _share_store(group: ProcessGroup, timeout: timedelta) -> Any:
    """It listens only where the job's own links do, which on one host is loopback."""
    ip = world.world_of(group).job.peers[0].ip or addresses.loopback()
    port, listener, is_host = np.zeros(1, np.int64), None, group.rank() == 0
    if is_host:
        bound = socket.create_server(
            (ip, 0), family=addresses.family_of(ip), backlog=socket.SOMAXCONN
        )
        port[0], listener = bound.getsockname()[1], bound.detach()
    group.broadcast(port, 0)
    store = TCPStore(
        ip, int(port[0]), group.size(), is_host, timeout, False, master_listen_fd=listener
    )
    group.barrier()  # or rank 0 could be gone before a slow rank has connected
    return store


def meet(url: str, timeout: timedelta | None = None, **_: Any) -> Iterator[tuple[Any, int, int]]:
    """torch's rendezvous handler. It puts the rank and the size in the URL if it was given them."""
    given = {
        name: int(values[-1])
        for name, values in parse_qs(urlsplit(url).query).items()
        if name in ("rank", "world_size")
    }
    timeout_s = to_seconds(timeout)
    group = world.found(
        lambda: connect.connect(
            None, None, given.get("rank"), given.get("world_size"), timeout_s, None
        ),
        timeout_s,
    )
    _met.append(group)
    try:
        yield _share_store(group, timedelta(seconds=timeout_s)), group.rank(), group.size()
    finally:  # init_process_group drops this generator as it ends
        if group in _met:  # another backend wanted only the store
            _met.remove(group)
            with contextlib.suppress(ValueError):  # the exit has closed it
                world.destroy_process_group(group)


def _from_store(store: Any, rank: int, ranks: list[int], timeout_s: float) -> ProcessGroup:
    return world.found(
        lambda: connect.connect_for_torch(store, rank, len(ranks), timeout_s),
        timeout_s,
        names=ranks,
    )


def _join(options: Any, ranks: list[int], timeout_s: float) -> ProcessGroup:
    default = dist.group.WORLD
    # Libraries that connect two jobs name no ranks, and give a store in which both meet.
    if isinstance(default, TorchGroup) and options.global_ranks_in_group:
        home = world.world_of(default.inner)
        # A short timeout is meant for the calls, and not for members that arrive a little apart.
        return home.create_group(ranks, timeout_s, max(timeout_s, home.timeout_s))
    if default is None and _met:
        return _met.pop()
    return _from_store(options.store, options.group_rank, ranks, timeout_s)


def _has_other_devices(options: Any) -> bool:
    """Whether the group is to have other backends, as with "cpu:pyc10d,cuda:nccl"."""
    if HAS_PYTHON_BACKEND:
        return bool(options.process_group.name() != "custom")
    # Torch 2.13 would drop them in silence, and tells of them nowhere but in its own frame.
    for frame, _ in traceback.walk_stack(sys._getframe()):
        is_torchs = frame.f_code.co_name == "_new_process_group_helper"
        config = frame.f_locals.get("backend_config") if is_torchs else None
        if isinstance(config, dist.BackendConfig) and set(config.device_backend_map) != {"cpu"}:
            raise ValueError(
                f"torch {torch.__version__} cannot put pyc10d in one group with another device's "
                f'backend, as in "{config}". Use torch 2.14, or make a new_group for each device.'
            )
    return False


def create_group(options: Any, _: object) -> TorchGroup | TorchBackend:
    warn_if_untested()
    is_shared = _has_other_devices(options)
    # Torch reconfigures no group that has several backends.
    if getattr(options, "enable_reconfigure", False) and not is_shared:
        timeout_s = to_seconds(options.timeout)
        return ReconfigurableGroup(options.store, options.group_rank, options.group_size, timeout_s)
    ranks = list(options.global_ranks_in_group or range(options.group_size))
    inner = _join(options, ranks, to_seconds(options.timeout))
    return TorchBackend(inner) if is_shared else TorchGroup(inner, options.store)


class _StandaloneGroup(TorchGroup):
    def abort(self) -> None:
        """Torch's destroy_process_group will never free it, and torchft only aborts and drops."""
        super().abort()
        with contextlib.suppress(errors.DistError):
            self.shutdown()


def group_from_store(store: Any, rank: int, world_size: int, timeout: Timeout | None) -> TorchGroup:
    warn_if_untested()
    if not isinstance(store, Store):
        raise TypeError(f"store must be one of torch.distributed's stores, not {store!r}")
    size = arguments.integer(world_size, "world_size must be an integer")
    if size < 1:
        raise ValueError(f"world_size must be 1 or more, not {size}")
    rank = arguments.rank("rank", rank, size)
    return _StandaloneGroup(_from_store(store, rank, list(range(size)), to_seconds(timeout)), store)
