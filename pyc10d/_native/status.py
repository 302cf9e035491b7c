"""Turns the core's statuses into exceptions."""

from collections.abc import Callable
from typing import Any, NoReturn

from pyc10d import errors
from pyc10d._native._core import ffi, lib

_ARGUMENT_ERRORS = {lib.PYC_ERROR_TYPE: TypeError, lib.PYC_ERROR_VALUE: ValueError}
_JOB_ERRORS = {
    lib.PYC_ERROR_MISMATCH: errors.MismatchError,
    lib.PYC_ERROR_PEER_LOST: errors.PeerLostError,
    lib.PYC_ERROR_TIMEOUT: errors.DistTimeoutError,
    lib.PYC_ERROR_NETWORK: errors.DistNetworkError,
    lib.PYC_ERROR_SYSTEM: errors.DistBackendError,
    lib.PYC_ERROR_TRUNCATED: errors.TruncationError,
}


# Each is told of an error of the job just before it is raised.
failure_listeners: list[Callable[[errors.DistError], None]] = []


def error_from(error: Any, of_group: bool = True) -> Exception:
    message = ffi.string(error.message).decode(errors="replace")
    if error.status in _ARGUMENT_ERRORS:
        return _ARGUMENT_ERRORS[error.status](message)
    return _JOB_ERRORS.get(error.status, errors.DistError)(
        message,
        sorted(error.ranks[0 : error.rank_count]),
        group_survived=not of_group
        or error.status == lib.PYC_ERROR_DEADLOCK
        or bool(error.group_survives),
    )


def last_error(of_group: bool = True) -> Exception:
    last = ffi.new("pyc_error *", lib.pyc_last_error()[0])
    error = error_from(last, of_group)
    if (
        isinstance(error, errors.DistError)
        and last.status in _JOB_ERRORS
        and not last.group_survives
    ):
        for listener in failure_listeners:
            listener(error)
    return error


def raise_last_error(of_group: bool = True) -> NoReturn:
    raise last_error(of_group)


def check(status: int) -> None:
    if status != lib.PYC_OK:
        raise_last_error()


def status_of(kind: type[errors.DistError]) -> int:
    return next(int(status) for status, error in _JOB_ERRORS.items() if error is kind)
