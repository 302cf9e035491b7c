"""Makes the group behind each of torch's, and the store for `init_method="pyc10d://"`."""

import contextlib
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qs, urlsplit

import numpy as np
import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore

from pyc10d._net import addresses
from pyc10d._timeouts import to_seconds
from pyc10d.group import world
from pyc10d.group.process_group import ProcessGroup
from pyc10d.rendezvous import connect
from pyc10d.torch_backend.group import TorchGroup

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


def _join(options: Any, ranks: list[int], timeout_s: float) -> ProcessGroup:
    default = dist.group.WORLD
    if isinstance(default, TorchGroup):
        home = world.world_of(default.inner)
        # A short timeout is meant for the calls, and not for members that arrive a little apart.
        return home.create_group(ranks, timeout_s, max(timeout_s, home.timeout_s))
    if default is None and _met:
        return _met.pop()
    return world.found(
        lambda: connect.connect_for_torch(options.store, options.group_rank, len(ranks), timeout_s),
        timeout_s,
        names=ranks,
    )


def create_group(options: Any, _: object) -> TorchGroup:
    ranks = list(options.global_ranks_in_group or range(options.group_size))
    return TorchGroup(_join(options, ranks, to_seconds(options.timeout)), options.store)
