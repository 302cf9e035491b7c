"""Stands in for torch's dispatcher where that cannot reach a backend in Python, as in torch 2.13.

What cannot be done without the dispatcher is refused.
"""

from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from pyc10d.group.process_group import ProcessGroup
from pyc10d.torch_backend import adapter
from pyc10d.torch_backend.arguments import tensors_in
from pyc10d.torch_backend.work import wrap

_c10d: Any = torch._C._distributed_c10d


def _awaited(given: Any) -> Any:
    if isinstance(given, list | tuple):
        return [_awaited(each) for each in given]
    return given.trigger_wait() if isinstance(given, AsyncCollectiveTensor) else given  # type: ignore[no-untyped-call]


def _has_no_data(tensors: list[torch.Tensor]) -> bool:
    if not tensors:
        return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return all(each.is_meta or isinstance(each, FakeTensor) for each in tensors)


def call(group: ProcessGroup, name: str, given: tuple[Any, ...]) -> Any:
    if get_proxy_mode() is not None or torch._C._is_tracing():
        raise RuntimeError(
            f"torch {torch.__version__} would leave pyc10d's {name} out of the graph that it is "
            "tracing. Use torch.distributed._functional_collectives, or torch.compile."
        )
    if _has_no_data(tensors_in(given)):
        return wrap(None, given[0], None)
    arguments = _awaited(given)
    with torch.profiler.record_function(f"pyc10d:{name}"):
        work = adapter.served(name)(group, arguments)
    if _c10d._allow_inflight_collective_as_graph_input() and getattr(given[-1], "asyncOp", True):
        for tensor in tensors_in(arguments[0]):
            _c10d._register_work(tensor, work)
    return work
