"""An exception's way from the worker that raised it to the caller."""

import contextlib
import functools
import pickle
import traceback
from typing import Any, NamedTuple

from pyc10d.errors import DistError


class RemoteError(DistError):
    """Stands for a remote exception whose type cannot be rebuilt here, or for a bad message."""


class Failure(NamedTuple):
    """Holds no frames, and so keeps no arguments alive."""

    text: str
    kind: bytes | None
    attributes: bytes | None

    def rebuild(self) -> Exception:
        """The same type where that can show the whole text."""
        with contextlib.suppress(Exception):
            kind = pickle.loads(self.kind or b"")
            for make in (kind, functools.partial(kind.__new__, kind)):
                with contextlib.suppress(Exception):
                    error: Exception = make(_Verbatim(self.text))
                    with contextlib.suppress(Exception):
                        vars(error).update(pickle.loads(self.attributes or b""))
                    if isinstance(error, Exception) and self.text in str(error):
                        return error
        return RemoteError(self.text)


class _Verbatim(str):
    """KeyError shows the repr of its argument, which would put a traceback on one line."""

    def __repr__(self) -> str:
        return str(self)


def _pickled(value: object) -> bytes | None:
    try:
        return pickle.dumps(value)
    except Exception:
        return None


def describe(error: BaseException, worker: str) -> Failure:
    kind = getattr(type(error), "_stands_for", type(error))
    summary = traceback.format_exception_only(error)[-1].strip()
    trace = "".join(traceback.format_exception(error)).rstrip()
    return Failure(f"on {worker}: {summary}\n{trace}", _pickled(kind), _pickled(vars(error)))


@functools.lru_cache(maxsize=256)
def _also_runtime_error(kind: Any) -> type[Exception]:
    members = {"_stands_for": kind, "__module__": kind.__module__}
    return type(kind.__name__, (kind, RuntimeError), members)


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
    except Exception:
        return RuntimeError(f"a callback raised {error!r}")
    return both


class Relayed(Exception):
    """Carries a Failure on to another caller as it is. It never reaches the user."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure
