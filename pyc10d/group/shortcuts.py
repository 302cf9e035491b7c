"""Lets the module's commonest calls reach the core with no Python frame."""

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

from pyc10d._native import hot
from pyc10d.group import world

Function = TypeVar("Function", bound=Callable[..., Any])

# A shortcut pickles, prints and binds as its function would.
hot.Shortcut.__reduce__ = lambda self: self.__qualname__
hot.Shortcut.__repr__ = lambda self: repr(self.__wrapped__)
hot.Shortcut.__get__ = lambda self, owner, _=None: (
    self if owner is None else types.MethodType(self, owner)
)


def shortcut(entry: Callable[..., bool], needed: int) -> Callable[[Function], Function]:
    """The entry takes a group, the function's `needed` first arguments, any op, any algorithm."""

    def decorate(function: Any) -> Any:
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        defaults = (None,) * (len(names) - len(function.__defaults__)) + function.__defaults__
        most = names.index("group") if "op" in names else needed
        last = names[most - 1] if most else None
        all_defaults = (*defaults[:most], *(function.__kwdefaults__ or {}).values())
        made = hot.shortcut(function, vars(world), entry, all_defaults, needed, most, last)
        return functools.update_wrapper(made, function)

    return decorate
