"""Makes the methods of pyc10d.MPI into entries; see mpi.c."""

import contextlib
import functools
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from pyc10d._native import _core
from pyc10d._native._core import ffi, lib
from pyc10d._native.calls import CALLS
from pyc10d._native.entries import Function, make_entry
from pyc10d._native.request import USES_CFFI_ALONE, Request

if lib.pyc_python_install_mpi(id(_core)):
    raise ImportError("out of memory while loading pyc10d's C core")

OBJECT: int = lib.PYC_MPI_OBJECT
ON_TRUTH_VALUES: int = lib.PYC_MPI_ON_TRUTH_VALUES
SENDS: int = lib.PYC_MPI_SENDS
RECEIVES: int = lib.PYC_MPI_RECEIVES
WAITS: int = lib.PYC_MPI_WAITS
OBJECTS: int = lib.PYC_MPI_OBJECTS
BACKGROUND: int = lib.PYC_MPI_BACKGROUND
UNEVEN: int = lib.PYC_MPI_UNEVEN

memory_fence: Callable[[], None] = lib.pyc_python_memory_fence

_NAMES = [ffi.string(lib.pyc_dtype_name(code)).decode() for code in range(lib.PYC_DTYPE_BYTES)]
# By the core's code. None where NumPy has no such dtype, and for whatever is moved as bytes.
DTYPES = [*(None if name == "bfloat16" else np.dtype(name) for name in _NAMES), None]

_ROLES = {
    "self": lib.PYC_ROLE_GROUP,
    "sendbuf": lib.PYC_ROLE_INPUT,
    "sendobj": lib.PYC_ROLE_INPUT,
    "obj": lib.PYC_ROLE_INPUT,
    "recvbuf": lib.PYC_ROLE_OUTPUT,
    "buf": lib.PYC_ROLE_OUTPUT,
    "root": lib.PYC_ROLE_PEER,
    "dest": lib.PYC_ROLE_PEER,
    "source": lib.PYC_ROLE_SOURCE,
    "sendtag": lib.PYC_ROLE_TAG,
    "recvtag": lib.PYC_ROLE_RECEIVE_TAG,
    "tag": lib.PYC_ROLE_RECEIVE_TAG,
    "op": lib.PYC_ROLE_OP,
    "status": lib.PYC_ROLE_STATUS,
}
_ROLES_IN_SENDS = _ROLES | {"buf": lib.PYC_ROLE_INPUT, "tag": lib.PYC_ROLE_TAG}
_translate: list[Callable[[BaseException], None]] = []


def dtype_code(dtype: np.dtype[Any]) -> int:
    return _NAMES.index(dtype.name) if dtype.name in _NAMES else len(_NAMES)


def sent_dtype(receive: Request) -> int:
    """Of one that is done."""
    return int(lib.pyc_work_envelope(receive._place[0]).dtype)


def configure(
    *,
    request_type: type,
    status_type: type,
    datatype_type: type,
    op_type: type,
    datatypes: dict[str, Any],
    in_place: object,
    with_proc_null: object,
    check_received: Callable[[int, int, int], None],
    translate: Callable[[BaseException], None],
) -> None:
    _translate[:] = [translate]
    _core.learn_datatypes(np.ndarray, datatype_type, datatypes)
    _core.configure_mpi(
        *(request_type, status_type, op_type, in_place, with_proc_null, check_received, translate),
        *(pickle.dumps, pickle.HIGHEST_PROTOCOL, pickle.loads),
        *(Request, Request.wait, "_core", "_kernels"),
    )


def _through_cffi(function: Any, collective: str, form: int) -> Any:
    @functools.wraps(function)
    def call(self: Any, *given: Any, **named: Any) -> Any:
        try:
            with contextlib.nullcontext() if form & WAITS else self._core.counting(collective):
                return function(self, *given, **named)
        except BaseException as error:
            _translate[0](error)
            raise

    return call


def _make(function: Any, row: int, collective: str, form: int) -> Any:
    if USES_CFFI_ALONE:
        return _through_cffi(function, collective, form)
    roles = _ROLES_IN_SENDS if form & SENDS else _ROLES
    return _core.as_mpi_method(make_entry(function, row, collective, roles), form)


def method(collective: str = "", form: int = 0) -> Callable[[Function], Function]:
    """For a method of a communicator, whose `_core` is the group, or of a request.

    If it fails, that counts as a refused `collective`, and the error is translated.
    """
    return lambda function: _make(function, -1, collective, form)


def collective(row: str, form: int = 0) -> Callable[[Function], Function]:
    """The same, for one whose fast path is that row of the call table."""
    return lambda function: _make(function, CALLS[row].number, CALLS[row].collective, form)
