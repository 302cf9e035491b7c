"""The group that torch 2.14 makes for `enable_reconfigure=True`, whose members can change."""

import contextlib
from typing import Any

import torch

from pyc10d._timeouts import to_seconds
from pyc10d.errors import DistError, PeerLostError
from pyc10d.group import world
from pyc10d.group.process_group import ProcessGroup, communicator_of
from pyc10d.rendezvous import handles
from pyc10d.torch_backend.group import TorchGroup
from pyc10d.torch_backend.work import wrap


def _unusable(handle: str, timeout_s: float) -> ProcessGroup:
    group = world.found(lambda: handles.connect(handle, [handle], 0, timeout_s), timeout_s)
    communicator_of(group).abort(
        PeerLostError, "its group has no members until a _reconfigure() has succeeded."
    )
    return group


class ReconfigurableGroup(TorchGroup):
    supports_reconfigure = True

    def __init__(self, store: Any, rank: int, size: int, timeout_s: float) -> None:
        self._handle, self._place = handles.make(), (rank, size)
        self._used_ids: set[int] = set()
        super().__init__(_unusable(self._handle, timeout_s), store)

    def getRank(self) -> int:
        return self._place[0]

    def getSize(self) -> int:
        return self._place[1]

    def get_reconfigure_handle(self) -> str:
        return self._handle

    def _switch_to(self, inner: ProcessGroup) -> None:
        old, backend = self.inner, self._get_backend(torch.device("cpu"))
        self.inner = backend.inner = inner
        self._direct = self._direct and inner
        with contextlib.suppress(DistError, ValueError):
            for group in world.world_of(old).groups:  # ends their calls, which may be stuck
                communicator_of(group).retire()
            world.destroy_process_group(old)

    def reconfigure(self, options: Any) -> Any:
        listed = options.handles if isinstance(options.handles, list) else sorted(options.handles)
        handles.check(self._handle, listed)
        if options.uuid in self._used_ids:
            raise ValueError(
                f"this group has had the uuid {options.uuid}; pass a new one each time"
            )
        timeout_s = communicator_of(self.inner).options.timeout_s
        patience_s = to_seconds(options.timeout, timeout_s)
        self._used_ids.add(options.uuid)
        self._switch_to(_unusable(self._handle, timeout_s))
        inner = world.found(
            lambda: handles.connect(self._handle, listed, options.uuid, patience_s), patience_s
        )
        world.world_of(inner).timeout_s = timeout_s
        inner.set_timeout(timeout_s)
        self._switch_to(inner)
        self._place = inner.rank(), inner.size()
        return wrap(None, [], None)
