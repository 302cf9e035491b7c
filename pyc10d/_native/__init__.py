"""The C core, as Python objects. Nothing outside this package touches cffi."""

import threading

import numpy as np

from pyc10d._native import _core as hot
from pyc10d._native.arrays import Array, Operand, dtypes_by_type_number, label_for
from pyc10d._native.group import Board, Group, GroupOptions, Handle, Record, nanoseconds
from pyc10d._native.node import KEY_BYTES, PROTOCOL_VERSION, TRANSPORTS, Node, Peer, isa_name
from pyc10d._native.requests import (
    ANY_RANK,
    FOR_CUSTOM_OP,
    FOR_NEW_GROUP,
    FOR_OBJECTS,
    NOTHING,
    Call,
    Mail,
    PlainCall,
    Side,
    check_algorithm,
    check_op,
    common_element,
    may_overlap,
)
from pyc10d._native.stalls import log_stalls_after
from pyc10d._native.status import failure_listeners, raise_last_error
from pyc10d.reduce_op import ReduceOp

__all__ = [
    "ANY_RANK",
    "FOR_CUSTOM_OP",
    "FOR_NEW_GROUP",
    "FOR_OBJECTS",
    "KEY_BYTES",
    "NOTHING",
    "PROTOCOL_VERSION",
    "TRANSPORTS",
    "Array",
    "Board",
    "Call",
    "Group",
    "GroupOptions",
    "Handle",
    "Mail",
    "Node",
    "Operand",
    "Peer",
    "PlainCall",
    "Record",
    "Side",
    "abort_job_on_failure",
    "check_algorithm",
    "check_op",
    "common_element",
    "fail_at_exit",
    "failure_listeners",
    "finalize_mpi_on_success",
    "hot",
    "isa_name",
    "label_for",
    "log_stalls_after",
    "may_overlap",
    "nanoseconds",
    "raise_last_error",
]

abort_job_on_failure = hot.lib.pyc_python_abort_job_on_failure
fail_at_exit = hot.lib.pyc_python_fail_at_exit
finalize_mpi_on_success = hot.lib.pyc_python_finalize_mpi_on_success

if any(
    getattr(hot.lib, f"pyc_python_install{part}")(id(hot))
    for part in ("", "_active_messages", "_pytree", "_shortcuts")
):
    raise ImportError("out of memory while loading pyc10d's C core")
hot.configure(
    np.ndarray,
    dtypes_by_type_number(),
    tuple(ReduceOp.__members__.values()),
    "auto",
    raise_last_error,
    threading.main_thread().ident,
)
