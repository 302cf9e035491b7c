"""Lets the module's commonest calls reach the core with no Python frame."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar

from pyc10d._native import hot
from pyc10d.group import world
from pyc10d.group.process_group import ProcessGroup

Function = TypeVar("Function", bound=Callable[..., Any])

# A shortcut pickles, prints, binds and shows its parameters as its function would.
hot.Shortcut.__reduce__ = lambda self: self.__qualname__
hot.Shortcut.__repr__ = lambda self: repr(self.__wrapped__)
hot.Shortcut.__signature__ = property(lambda self: inspect.signature(self.__wrapped__))
hot.Shortcut.__get__ = lambda self, owner, _=None: (
    self if owner is None else types.MethodType(self, owner)
)


def shortcut(entry: Callable[..., bool], needed: int) -> Callable[[Function], Function]:
    """The entry takes a group, the function's `needed` first arguments, any op, any algorithm."""

    def decorate(function: Any) -> Any:
        code, named = function.__code__, function.__kwdefaults__ or {}
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        defaults = [*function.__defaults__, *named.values()]
        optional = {
            name: (value,) for name, value in zip(names[::-1], defaults[::-1], strict=False)
        }
        taken = ["group", *names[:needed], *(name for name in names if name in ("op", "algorithm"))]
        parameters = tuple(
            (name, taken.index(name) if name in taken else -1, *optional.get(name, ()))
            for name in names
        )
        group_type = None if "src" in names or "dst" in names else ProcessGroup
        made = hot.shortcut(function, vars(world), group_type, entry, code.co_argcount, parameters)
        made.__call__ = function  # where mock's autospec looks for the parameters
        return functools.update_wrapper(made, function)

    return decorate
