"""What a call of a NumPy function writes to, and whether its result could have a gradient."""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

import numpy as np

# These write to their first argument, whose name differs.
_IN_PLACE = {
    np.copyto: "dst",
    np.fill_diagonal: "a",
    np.place: "arr",
    np.put: "a",
    np.put_along_axis: "arr",
    np.putmask: "a",
}
# These read only the shape and the dtype of theirs.
_FROM_PROTOTYPE = {
    np.empty_like: "prototype",
    np.full_like: "a",
    np.ones_like: "a",
    np.zeros_like: "a",
}
_COMPUTING_IN_C = {
    *("dot", "vdot", "inner", "concatenate", "where", "bincount", "choose"),
    *("reduce", "reduceat", "accumulate", "outer"),
}
_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_NAME"}


@functools.lru_cache(maxsize=512)
def _positional_names(function: Callable[..., Any]) -> Sequence[str]:
    if first := (_IN_PLACE | _FROM_PROTOTYPE).get(function):
        return [first]
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # older NumPys give none for functions written in C
        return []
    return [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]


def named_arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """In the order given. A positional argument whose name is unknown goes by its index."""
    names = _positional_names(function)
    return {names[i] if i < len(names) else str(i): x for i, x in enumerate(args)} | dict(kwargs)


def destinations(function: Callable[..., Any], arguments: Mapping[str, Any]) -> set[str]:
    """The names of the arguments that the call writes to."""
    names = {"out"} if arguments.get("out") is not None else set()
    if function in _IN_PLACE:
        names.add(_IN_PLACE[function])
    if arguments.get("overwrite_input"):  # median and its kin
        names.add("a")
    if function is np.nan_to_num and not arguments.get("copy", True):
        names.add("x")
    return names


def prototype(function: Callable[..., Any]) -> str | None:
    """The name of the argument whose elements the call does not read."""
    return _FROM_PROTOTYPE.get(function)


def flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from flattened(each)
    else:
        yield value


def is_discrete(value: Any) -> bool:
    """Whether it is surely without a gradient, as are shapes, indices, truth values and text."""
    return all(
        each.dtype.kind in "biuSU"
        if isinstance(each, np.ndarray | np.generic)
        else each is None or isinstance(each, int | str | np.dtype | type)
        for each in flattened(value)
    )


@functools.lru_cache(maxsize=512)
def _called_name(code: CodeType, offset: int) -> str:
    """The `dot` of `a.dot(b)`, if the instruction is a call: the last load that starts with it."""
    *earlier, call = (each for each in dis.get_instructions(code) if each.offset <= offset)
    if "CALL" not in call.opname or not call.positions or call.positions.col_offset is None:
        return ""
    start = call.positions.lineno, call.positions.col_offset
    for each in reversed(earlier):
        where = each.positions
        if where and (where.lineno, where.col_offset) == start and each.opname in _LOADS:
            return str(each.argval)
    return ""


def converts_to_compute(frame: FrameType | None) -> bool:
    """Whether a conversion to an array in that frame is a hidden step, and not the program's wish.

    NumPy does not dispatch on a tensor within a list, as in `np.mean([a, b])`, nor in an array's
    methods. It converts it. Its functions in C have no frame, so they go by their names.
    """
    if frame is None:
        return False
    module = str(frame.f_globals.get("__name__"))
    if module.startswith(("numpy.", "pyc10d.tensor.")):
        return not module.startswith("numpy.testing")
    name = _called_name(frame.f_code, frame.f_lasti)
    return name in _COMPUTING_IN_C or isinstance(vars(np).get(name), np.ufunc)
