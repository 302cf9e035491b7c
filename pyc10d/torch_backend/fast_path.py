"""Has C make the commonest calls of a group, for which Python would take longer than the call.

Asking pybind11 for a call's options alone takes as long as a small call, so C reads them from
torch's struct. Their places are found by experiment, and only in the versions that are tested.
"""

import ctypes
import operator
import types
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import profiler
from torch.utils import _python_dispatch

from pyc10d._native import USES_CFFI_ALONE, torch_method
from pyc10d.group.process_group import ProcessGroup
from pyc10d.group.work import Work
from pyc10d.reduce_op import ReduceOp
from pyc10d.torch_backend import adapter, versions
from pyc10d.torch_backend.arguments import METHODS
from pyc10d.torch_backend.work import EndedWork, hook_order, is_for_join, wrap

_torch: Any = torch._C
_registers_works = _torch._distributed_c10d._allow_inflight_collective_as_graph_input

# While any of these attributes or results is true, something in torch wants to see each call.
_FLAGS = (profiler, "_is_profiler_enabled", _python_dispatch, "_is_in_torch_dispatch_mode")
_PROBES = (_torch._len_torch_dispatch_stack, _torch._is_tracing)

_ENTRIES = {
    "allreduce": ProcessGroup.all_reduce,
    "broadcast": ProcessGroup.broadcast,
    "all_gather_single": ProcessGroup.all_gather_single,
    "reduce_scatter_single": ProcessGroup.reduce_scatter_single,
}
# By torch's number. AVG is left to Python, and so is PREMUL_SUM, which is past the end.
_OPS = tuple(None if op is ReduceOp.AVG else op for op in map(ReduceOp, range(8)))
_LONGEST_STRUCT = 128
# For each option: its C type, and values to try, each with the number that C should then see.
_TRIALS: dict[str, tuple[Any, list[tuple[Any, int]]]] = {
    "timeout": (ctypes.c_int64, [(timedelta(milliseconds=n), n) for n in (7001, 1 << 33)]),
    "asyncOp": (ctypes.c_uint8, [(True, 1), (False, 0), (True, 1)]),
    "reduceOp": (ctypes.c_uint8, [(dist.ReduceOp.MAX, 4), (dist.ReduceOp.BXOR, 7)]),
    "rootRank": (ctypes.c_int64, [(n, n) for n in (7001, 1 << 33)]),
}


def is_watched() -> bool:
    flags = map(getattr, _FLAGS[::2], _FLAGS[1::2])
    return any(flags) or any(map(operator.call, _PROBES)) or _registers_works()


def _offset_of(options_type: type, name: str) -> int:
    """-1 if there is no such option."""
    if not hasattr(options := options_type(), name):
        return -1
    struct = ctypes.c_size_t.from_address(id(options) + object.__basicsize__).value
    kind, trials = _TRIALS[name]

    def follows(field: Any, value: Any, expected: int) -> bool:
        setattr(options, name, value)
        return bool(field.value == expected)

    for offset in range(0, _LONGEST_STRUCT, ctypes.sizeof(kind)):
        if all(follows(kind.from_address(struct + offset), *trial) for trial in trials):
            return offset
    raise LookupError(name)


def _wrap(work: Work, output: torch.Tensor) -> Any:
    wrapped = wrap(work, output, None)
    if _registers_works():
        _torch._distributed_c10d._register_work(output, wrapped)
    if output.numel() == 1 and is_for_join():
        return wrapped.as_native()
    return wrapped


def in_front_of(method: Callable[..., Any], name: str) -> Any:
    """The method with a fast path, if there is one for it."""
    if name not in _ENTRIES or USES_CFFI_ALONE or not versions.IS_TESTED:
        return method
    shape = METHODS[name]
    try:
        offsets = [_offset_of(shape.last, option) for option in _TRIALS]
    except LookupError:
        return method
    return torch_method(
        method,
        _ENTRIES[name],
        shape.last,
        *offsets,
        len(shape.operands),
        shape.is_listed,
        torch.Tensor,
        _OPS,
        (*_FLAGS, hook_order, "unfinished"),
        # Only the method in Python can keep torch.compile out of what it calls.
        (*_PROBES, _torch._dynamo.eval_frame.get_eval_frame_callback),
        EndedWork,
        _wrap,
        adapter.tell_peers,
        types.MethodType,
    )
