"""Torch's Backend, which its dispatcher calls from torch 2.14 on."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch

from pyc10d._timeouts import to_seconds
from pyc10d.errors import PeerLostError
from pyc10d.group import world
from pyc10d.group.process_group import ProcessGroup, communicator_of
from pyc10d.torch_backend import adapter
from pyc10d.torch_backend.arguments import METHODS, in_full
from pyc10d.torch_backend.shrinking import Shrinkable
from pyc10d.torch_backend.untraced import untraced

_c10d: Any = torch._C._distributed_c10d


class _Started(threading.local):
    """The dispatcher hides a Work in a wrapper that can only wait. This is the Work itself."""

    work: Any = None
    is_wanted = False


started = _Started()


class Lifetime(Shrinkable):
    """What a backend and a group do alike."""

    inner: ProcessGroup
    supports_coalescing = False

    @property
    def options(self) -> Any:
        timeout = timedelta(seconds=communicator_of(self.inner).options.timeout_s)
        # C++ keeps only a pointer to it.
        kept = vars(self).setdefault("_options", _c10d.Backend.Options("pyc10d", timeout))
        kept._timeout = timeout
        return kept

    def getBackendName(self) -> str:
        """Also in place of Gloo, since C++ takes a group of that name for its own class."""
        return "pyc10d"

    def shutdown(self) -> None:
        with contextlib.suppress(ValueError):  # the default group has taken it along
            world.destroy_process_group(self.inner)

    def abort(self) -> None:
        communicator_of(self.inner).abort(PeerLostError, "it aborted the group.")

    def set_timeout(self, timeout: timedelta) -> None:
        self.inner.set_timeout(timeout)

    def _part(self, ranks: Sequence[int], timeout: timedelta | None) -> ProcessGroup:
        """Collective among those ranks of this group."""
        home, parent = world.world_of(self.inner), communicator_of(self.inner)
        if len(set(ranks)) != len(ranks) or not set(ranks) <= set(range(parent.size)):
            raise ValueError(f"expected distinct ranks from 0 to {parent.size - 1}, not {ranks}")
        timeout_s = parent.options.timeout_s if timeout is None else to_seconds(timeout)
        return home.create_group(
            [home.members.index(parent.options.members[rank]) for rank in ranks],
            timeout_s,
            max(timeout_s, home.timeout_s),
            [parent.names[rank] for rank in ranks],
        )


def _method(name: str) -> Callable[..., Any]:
    method, serve = METHODS[name], adapter.served(name)

    def call(self: "TorchBackend", *given: Any, **named: Any) -> Any:
        try:
            if named or not given or type(given[-1]) is not method.last:  # from Python
                given = in_full(method, given, named)
            work = serve(self.inner, given)
            if started.is_wanted:
                started.work = work
            return work
        except (MemoryError, KeyboardInterrupt) as error:
            adapter.tell_peers(self.inner, error)
            raise

    return call


@untraced
class TorchBackend(Lifetime, _c10d.Backend):  # type: ignore[misc]
    supports_splitting = True
    vars().update({name: _method(name) for name in METHODS}, allreduce_sparse=_method("allreduce"))

    def __init__(self, inner: ProcessGroup) -> None:
        _c10d.Backend.__init__(self, inner.rank(), inner.size())
        self.inner = inner

    def monitored_barrier(self, options: Any, wait_all_ranks: bool = False) -> None:
        self.inner.monitored_barrier(options.timeout if options.timeout > timedelta(0) else None)

    def split(self, store: Any, ranks: list[int], options: Any) -> "TorchBackend":
        if self.inner.rank() not in ranks:  # torch would crash on None
            raise ValueError(
                "to split a group that has backends for several devices, put every rank in one "
                "of the parts, or use new_group"
            )
        return TorchBackend(self._part(ranks, options._timeout))
