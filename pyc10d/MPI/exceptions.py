"""`MPI.Exception`, the job's errors as kinds of it, and the error for what is left out."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NoReturn, cast

from pyc10d import errors
from pyc10d.MPI import constants
from pyc10d.MPI.constants import ERR_OTHER, ERR_UNSUPPORTED_OPERATION, SUCCESS

_NAMES = {code: name for name, code in vars(constants).items() if name.startswith("ERR_")}
_CLASSES = {  # the first that fits
    errors.TruncationError: constants.ERR_TRUNCATE,
    errors.MismatchError: constants.ERR_NOT_SAME,
    errors.PeerLostError: constants.ERR_PROC_FAILED,
}


def Get_error_class(errorcode: int) -> int:
    """Every error code is a class of its own."""
    return operator.index(errorcode)


def Get_error_string(errorcode: int) -> str:
    return "MPI_" + ("SUCCESS" if errorcode == SUCCESS else _NAMES.get(errorcode, "ERR_UNKNOWN"))


class Exception(RuntimeError):
    """`Exception(error_class, reason)`. It equals its error class."""

    def Get_error_code(self) -> int:
        return int(self.args[0]) if self.args else SUCCESS

    def Get_error_class(self) -> int:
        return self.Get_error_code()

    def Get_error_string(self) -> str:
        return str(self)

    error_code = error_class = property(Get_error_class)
    error_string = property(Get_error_string)

    def __str__(self) -> str:
        return ": ".join([Get_error_string(self.Get_error_code()), *map(str, self.args[1:])])

    def __int__(self) -> int:
        return self.Get_error_code()

    def __bool__(self) -> bool:
        return int(self) != SUCCESS

    def __eq__(self, other: object) -> bool:
        return int(self) == (int(other) if isinstance(other, Exception) else other)

    def __hash__(self) -> int:
        return hash(int(self))


Exception.__module__ = "pyc10d.MPI"
MPIError = Exception  # so that the other modules need not hide the built-in


class _JobError(Exception):
    """Mixed into a `DistError`, whose text and arguments it keeps."""

    def Get_error_code(self) -> int:
        return next((code for kind, code in _CLASSES.items() if isinstance(self, kind)), ERR_OTHER)

    def __str__(self) -> str:
        return BaseException.__str__(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self).__bases__[0], self.args), vars(self)


@functools.cache
def _with_job_error(kind: Any) -> Any:
    return type(kind.__name__, (kind, _JobError), {"__module__": kind.__module__})


def _rebuild(kind: Any, arguments: tuple[Any, ...]) -> Any:
    return _with_job_error(kind)(*arguments)


def translate(error: BaseException) -> None:
    """Makes an error of the job an `MPI.Exception` too. In place, so its traceback stays."""
    if isinstance(error, errors.DistError) and not isinstance(error, Exception):
        error.__class__ = _with_job_error(cast(Any, type(error)))


class LeftOutError(Exception, NotImplementedError):
    """The program needs a part of MPI that only mpi4py has."""


def refuse(name: str, feature: str) -> NoReturn:
    raise LeftOutError(
        ERR_UNSUPPORTED_OPERATION,
        f"{name} is not available, since pyc10d.MPI leaves out {feature}. Use real mpi4py for "
        "that; one process can import both.",
    )


def left_out(feature: str, *names: str) -> Callable[[Any], Any]:
    """Gives a class those methods, each of which raises."""

    def decorate(owner: Any) -> Any:
        for name in names:
            setattr(owner, name, staticmethod(stand_in(f"{owner.__name__}.{name}", feature)))
        return owner

    return decorate


def stand_in(name: str, feature: str) -> Callable[..., NoReturn]:
    return lambda *_, **__: refuse(name, feature)


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        found = type(value)
        raise TypeError(
            f"{name} must be a pyc10d.MPI.{kind.__name__}, not {found.__module__}.{found.__name__}"
        )
