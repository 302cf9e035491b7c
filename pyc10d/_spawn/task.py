"""The function and its arguments on their way to the ranks, and the outcome on its way back.

The ranks do not run the caller's script, so what it defines goes by value.
"""

import io
import linecache
import marshal
import os
import pickle
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle

from pyc10d import _pickling

_FOLDER = os.path.dirname(__file__)

# A class that went by value comes back as a reference to the caller's own. If it came by value,
# cloudpickle would replace the original's methods with copies that have other globals.
_sent_classes: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()


def _sent_class(number: int) -> type:
    return _sent_classes[number]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.classes: dict[int, type] = {}
        self.sources: dict[str, list[str]] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            # For tracebacks. cloudpickle drops the file's name, a notebook's cell is in no file,
            # and a script is not on every host.
            self.sources[value.co_filename] = linecache.getlines(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type):
            self.classes[id(value)] = _sent_classes[id(value)] = value
        return reduced


def pack(fn: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        # The last two fill up while the first two are pickled.
        pickler.dump((fn, args, pickler.classes, pickler.sources))
    except Exception as problem:
        raise TypeError(
            f"the function cannot be sent to the ranks: {problem}. Its arguments and the variables "
            "that it uses are pickled. Make files, locks and clients inside the function."
        ) from problem
    return file.getvalue()


class Task:
    """A rank's copy."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}
        self._lent_sources: list[str] = []

    def load(self, packed: bytearray) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        fn, args, self._classes, sources = pickle.loads(packed)
        self._numbers = {id(copy): number for number, copy in self._classes.items()}
        for name, lines in sources.items():
            if lines and linecache.getlines(name) != lines:
                linecache.cache[name] = (0, None, lines, name)
                self._lent_sources.append(name)
        return fn, args

    def _refer_back(self, value: object) -> Any:
        number = self._numbers.get(id(value))
        return NotImplemented if number is None else (_sent_class, (number,))

    def pack_result(self, value: object) -> list[Any]:
        try:
            return _pickling.pack_buffers(value, self._refer_back)
        except Exception as problem:
            raise TypeError(
                f"the function's result cannot be sent to the caller: {problem}. Return something "
                "that can be pickled."
            ) from problem

    def pack_error(self, error: BaseException, rank: int) -> list[Any]:
        from pyc10d.rpc import failures  # slow to load

        trace = error.__traceback__
        while trace and os.path.dirname(trace.tb_frame.f_code.co_filename) == _FOLDER:
            trace = trace.tb_next
        failure = failures.describe(error.with_traceback(trace), f"rank {rank}", self._refer_back)
        return [pickle.dumps(failure)]

    def close(self) -> None:
        for name in self._lent_sources:
            linecache.cache.pop(name, None)


def unpack_error(parts: list[bytearray]) -> Exception:
    error: Exception = pickle.loads(parts[0]).rebuild()
    return error
