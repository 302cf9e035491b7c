"""Torch's ProcessGroup, for CPU tensors alone.

A call on plain tensors that nothing in torch is watching goes straight to the adapter, since the
dispatcher would take longer than the call.
"""

import importlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pyc10d._net import settings
from pyc10d.group.process_group import ProcessGroup
from pyc10d.torch_backend import adapter, fast_path
from pyc10d.torch_backend.arguments import METHODS, in_full
from pyc10d.torch_backend.backend import Lifetime, TorchBackend, started
from pyc10d.torch_backend.untraced import untraced, untraced_function
from pyc10d.torch_backend.versions import HAS_PYTHON_BACKEND

_c10d: Any = torch._C._distributed_c10d
_CPU = torch.device("cpu")
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _are_plain(given: Any) -> bool:
    for each in given:
        if type(each) in (list, tuple):
            if not _are_plain(each):
                return False
        elif isinstance(each, torch.Tensor) and not (type(each) in _PLAIN and each.is_cpu):
            return False
    return True


def _method(name: str) -> Any:
    method, serve = METHODS[name], adapter.served(name, is_for_python=True)
    length, last, is_listed = len(method.operands) + 1, method.last, method.is_listed
    # Torch 2.14 passes this one call on to no backend in Python.
    can_dispatch = HAS_PYTHON_BACKEND and name != "gather_single"

    def call(self: "TorchGroup", *given: Any, **named: Any) -> Any:
        try:
            if (
                named
                or len(given) != length
                or type(given[-1]) is not last
                or (is_listed and not type(given[0]) is type(given[-2]) is list)
            ):
                given = in_full(method, given, named)
            if self._direct is not None and _are_plain(given[:2]) and not fast_path.is_watched():
                return serve(self._direct, given)
            if not can_dispatch:
                # It imports much of torch, which most programs never need.
                undispatched = importlib.import_module("pyc10d.torch_backend.undispatched")
                return undispatched.call(self.inner, name, given)
            try:
                started.is_wanted = True
                hidden = getattr(dist.ProcessGroup, name)(self, *given)
                return started.work or hidden
            finally:
                started.work, started.is_wanted = None, False
        except (MemoryError, KeyboardInterrupt) as error:
            adapter.tell_peers(self.inner, error)
            raise

    # pybind11 tells a call of the base class's method from a new call by the name of the caller.
    call.__code__ = call.__code__.replace(co_name=name)
    return fast_path.in_front_of(untraced_function(call), name)


@untraced
class TorchGroup(Lifetime, dist.ProcessGroup):
    vars().update({name: _method(name) for name in METHODS})

    def __init__(self, inner: ProcessGroup, store: Any) -> None:
        dist.ProcessGroup.__init__(self, inner.rank(), inner.size())  # type: ignore[call-arg]
        self.inner, self._store = inner, store
        self._name = ""
        # None once the dispatcher has hooks to run, such as torch's check for NaNs.
        self._direct = None if settings.text("TORCH_DIST_NAN_CHECK") == "1" else inner
        if HAS_PYTHON_BACKEND:
            self._set_default_backend(self.BackendType.CUSTOM)
            self._register_backend(_CPU, self.BackendType.CUSTOM, TorchBackend(inner))

    def __repr__(self) -> str:
        return f"<pyc10d group {self.group_name!r}: rank {self.rank()} of {self.size()}>"

    def get_group_store(self) -> Any:
        return self._store

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        self.inner.monitored_barrier(timeout)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "TorchGroup | None":
        if self.rank() not in ranks:
            return None
        name: Any = group_name or f"{self.group_name}:split:{list(ranks)}"
        store = _c10d.PrefixStore(f"{name}/", self._store)
        part = TorchGroup(self._part(ranks, timeout), store)
        part._set_group_name(name)
        part._set_group_desc(group_desc or f"{self.group_desc}:split")
        return part

    if HAS_PYTHON_BACKEND:

        def register_pre_hook(self, hook_id: int, hook: Callable[[Any], None]) -> None:
            self._direct = None
            _c10d.ProcessGroup.register_pre_hook(self, hook_id, hook)

        def register_post_hook(self, hook_id: int, hook: Callable[[Any], None]) -> None:
            self._direct = None
            _c10d.ProcessGroup.register_post_hook(self, hook_id, hook)

    else:  # the group is its own backend, and so keeps what torch would ask a backend for

        def getGroupName(self) -> str:
            return self._name

        def setGroupName(self, name: str) -> None:
            self._name = name

        @property
        def _device_types(self) -> list[torch.device]:
            return [_CPU]

        def _get_backend(self, device: torch.device) -> Any:
            return self if torch.device(device).type == "cpu" else super()._get_backend(device)

        _set_default_timeout = Lifetime.set_timeout

        # The names of earlier releases, which parts of torch still call.
        _allgather_base = _method("all_gather_single")
        _reduce_scatter_base = _method("reduce_scatter_single")
        alltoall_base = _method("all_to_all_single")
        allgather_into_tensor_coalesced = _method("all_gather_single_coalesced")
        reduce_scatter_tensor_coalesced = _method("reduce_scatter_single_coalesced")
