"""The C core, as Python objects. Nothing outside this package touches cffi."""

import sys

import numpy as np

from pyc10d._native import _core
from pyc10d.reduce_op import ReduceOp

# A free-threaded Python has turned the GIL on by now, unless it was told never to.
if not getattr(sys, "_is_gil_enabled", lambda: True)():
    raise ImportError(
        "pyc10d needs the GIL: nothing else guards the arrays of its pending calls against other "
        "threads. Unset PYTHON_GIL=0, or leave out -X gil=0."
    )

# The modules below use what this adds to the extension.
if any(
    getattr(_core.lib, f"pyc_python_install{part}")(id(_core))
    for part in ("", "_active_messages", "_pytree", "_torch_method")
):
    raise ImportError("out of memory while loading pyc10d's C core")

from pyc10d._native.arrays import Array, Operand, dtypes_by_type_number, label_for
from pyc10d._native.calls import (
    ALGORITHMS,
    ALLOCATE,
    BUFFER_SELF,
    CALLS,
    COLLECTIVES,
    FOR_CUSTOM_OP,
    FOR_NEW_GROUP,
    FOR_OBJECTS,
    IF_READY,
    PROBE,
    SHORTER,
    SYNCHRONOUS,
    UNTYPED,
    Arguments,
    assign_buckets,
)
from pyc10d._native.context import KEY_BYTES, PROTOCOL_VERSION, TRANSPORTS, Context, Peer, isa_name
from pyc10d._native.entries import (
    configure_entries,
    counted,
    entry,
    entry_for_any_call,
    entry_for_objects,
)
from pyc10d._native.group import Group, GroupOptions, Record
from pyc10d._native.objects import move_objects
from pyc10d._native.request import (
    USES_CFFI_ALONE,
    CompletionQueue,
    Request,
    Status,
    WaitForAny,
    log_stalls_after,
    nanoseconds,
    pending_requests,
    set_work_type,
    wait_for_any,
)
from pyc10d._native.status import failure_listeners, raise_last_error

__all__ = [
    "ALGORITHMS",
    "ALLOCATE",
    "BUFFER_SELF",
    "CALLS",
    "COLLECTIVES",
    "FOR_CUSTOM_OP",
    "FOR_NEW_GROUP",
    "FOR_OBJECTS",
    "IF_READY",
    "KEY_BYTES",
    "PROBE",
    "PROTOCOL_VERSION",
    "SHORTER",
    "SYNCHRONOUS",
    "TRANSPORTS",
    "UNTYPED",
    "USES_CFFI_ALONE",
    "Arguments",
    "Array",
    "CompletionQueue",
    "Context",
    "Group",
    "GroupOptions",
    "Operand",
    "Peer",
    "Record",
    "Request",
    "Status",
    "WaitForAny",
    "abort_job_on_failure",
    "assign_buckets",
    "configure_entries",
    "copy_leaves",
    "counted",
    "entry",
    "entry_for_any_call",
    "entry_for_objects",
    "fail_at_exit",
    "failure_listeners",
    "finalize_mpi_on_success",
    "flatten_pytree",
    "isa_name",
    "label_for",
    "log_stalls_after",
    "move_objects",
    "nanoseconds",
    "pending_requests",
    "raise_last_error",
    "set_work_type",
    "torch_method",
    "wait_for_any",
]

abort_job_on_failure = _core.lib.pyc_python_abort_job_on_failure
fail_at_exit = _core.lib.pyc_python_fail_at_exit
finalize_mpi_on_success = _core.lib.pyc_python_finalize_mpi_on_success
copy_leaves, flatten_pytree = _core.copy_leaves, _core.flatten_pytree
torch_method = _core.torch_method

_core.learn_numpy(
    np.ndarray, np.asarray, dtypes_by_type_number(), tuple(ReduceOp.__members__.values()), "factor"
)
