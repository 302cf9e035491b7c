"""An exception's way from the worker that raised it to the caller."""

import contextlib
import functools
import pickle
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from pyc10d import _pickling
from pyc10d.errors import DistError


class RemoteError(DistError):
    """Stands for a remote exception whose type cannot be rebuilt here, or for a bad message."""


class Failure(NamedTuple):
    """Holds no frames, and so keeps no arguments alive."""

    text: str
    kind: bytes | None
    state: list[bytearray] | None  # what the exception's own pickle would give its type

    def rebuild(self) -> Exception:
        """The same type if that can show the whole text, and else a subclass that does."""
        with contextlib.suppress(Exception):
            kind = pickle.loads(self.kind or b"")
            if issubclass(kind, Exception):
                error = self._of_kind(kind)
                if self.text not in str(error):
                    error = self._of_kind(_outspoken(kind))
                return (
                    error
                    if _survives_pickling(error)
                    else _pickled_as(error, Failure.rebuild, self)
                )
        return RemoteError(self.text)

    def _of_kind(self, kind: Any) -> Exception:
        arguments, attributes = (), {}
        with contextlib.suppress(Exception):
            content, *arrays = self.state or []
            arguments, attributes = pickle.loads(content, buffers=arrays)
        try:
            error: Exception = kind(*arguments)
        except Exception:
            error = kind.__new__(kind)
        vars(error).update(attributes)
        error.args = (_Verbatim(self.text),)
        if isinstance(error, OSError) and error.strerror is not None:
            error.strerror = self.text
        return error


def _survives_pickling(error: Exception) -> bool:
    try:
        return str(pickle.loads(pickle.dumps(error))) == str(error)
    except Exception:
        return False


def _attributes_of(error: BaseException) -> dict[str, Any]:
    return {name: value for name, value in vars(error).items() if name != "__reduce_ex__"}


def _pickled_as(error: Exception, make: Callable[[Any], Exception], source: object) -> Exception:
    """For one whose type has no name, or cannot be called with the error's text."""
    vars(error)["__reduce_ex__"] = lambda _: (make, (source,))
    return error


def _variant(kind: Any, *bases: type, **members: object) -> type[Exception]:
    members |= {"_stands_for": getattr(kind, "_stands_for", kind), "__module__": kind.__module__}
    return type(kind.__name__, (kind, *bases), members)


@functools.lru_cache(maxsize=256)
def _outspoken(kind: Any) -> type[Exception]:
    return _variant(kind, __str__=BaseException.__str__)


class _Verbatim(str):
    """KeyError shows the repr of its argument, which would put a traceback on one line."""

    def __repr__(self) -> str:
        return str(self)


def _pickled(kind: type, override: _pickling.Override | None) -> bytes | None:
    try:
        return pickle.dumps(kind) if override is None else _pickling.pack_buffers(kind, override)[0]
    except Exception:
        return None


def _packed(value: object, override: _pickling.Override | None) -> list[bytearray] | None:
    try:
        return list(map(bytearray, _pickling.pack_buffers(value, override)))
    except Exception:
        return None


def describe(
    error: BaseException, worker: str, override: _pickling.Override | None = None
) -> Failure:
    kind = getattr(type(error), "_stands_for", type(error))
    is_os_error = isinstance(error, OSError)  # keeps its file name outside `args`
    arguments = OSError.__reduce__(error)[1] if is_os_error else error.args
    summary = traceback.format_exception_only(error)[-1].strip()
    trace = "".join(traceback.format_exception(error)).rstrip()
    return Failure(
        f"on {worker}: {summary}\n{trace}",
        _pickled(kind, override),
        _packed((arguments, _attributes_of(error)), override),
    )


@functools.lru_cache(maxsize=256)
def _also_runtime_error(kind: Any) -> type[Exception]:
    return _variant(kind, RuntimeError)


def as_runtime_error(error: Exception) -> Exception:
    """torch makes a RuntimeError of whatever a callback raises. This is that, and its own type."""
    if isinstance(error, RuntimeError):
        return error
    try:
        original: Any = type(error)
        kind = _also_runtime_error(original)
        both = kind.__new__(kind, *error.args)
        both.args = error.args
        vars(both).update(vars(error))
        for name in ("errno", "strerror", "filename") if isinstance(error, OSError) else ():
            if (value := getattr(error, name)) is not None:
                setattr(both, name, value)
    except Exception:
        return RuntimeError(f"a callback raised {error!r}")
    return _pickled_as(both, as_runtime_error, error)


class Relayed(Exception):
    """Carries a Failure on to another caller as it is. It never reaches the user."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure
