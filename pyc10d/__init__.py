"""Collective communication for CPUs, with the API of torch.distributed.

A program calls `init_process_group`, and then collectives such as `all_reduce`, or `send` and
`recv`. `pyc10d run -n 2 program.py` starts it on two ranks. The examples in the docstrings assume
`import numpy as np`, `import pyc10d` and, unless they show it, `pyc10d.init_process_group()`.

`__version__` is the package's version, and `default_pg_timeout` the timeout of a group that is
given none.
"""

# The names are loaded when one is first used, so that `pyc10d run` starts its ranks without waiting
# for NumPy. `__getattr__` then goes, since Python looks up every name more slowly in a module that
# has one.

import importlib
import os
import types
from typing import TYPE_CHECKING

from pyc10d._version import __version__ as __version__

_LOADED_ON_FIRST_USE = ("rpc", "autograd", "optim", "nn")
_IMPORTED_BY_NAME = ("MPI", "parallel", "tensor", "torch_backend")


class _LazyPackage(types.ModuleType):
    """Stands for a subpackage once `__getattr__` has gone, until importing it replaces this."""

    def _load(self) -> types.ModuleType:
        return importlib.import_module(self.__name__)

    def __getattr__(self, name: str) -> object:
        if name in ("__file__", "__wrapped__"):  # tools ask every module that they come across
            raise AttributeError(name)
        return getattr(self._load(), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._load(), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._load(), name)

    def __dir__(self) -> list[str]:
        return dir(self._load())

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return importlib.import_module, (self.__name__,)


def _load_names() -> None:
    """Threads may run this at once: the import has a lock, and the rest can be done twice."""
    api, names = importlib.import_module("pyc10d._api"), globals()
    names.update({name: getattr(api, name) for name in ["__all__", *api.__all__]})
    for name in _LOADED_ON_FIRST_USE:
        names.setdefault(name, _LazyPackage(f"pyc10d.{name}"))
    names.pop("__getattr__", None)


def _find(name: str) -> object:
    from importlib.util import find_spec

    if name == "__all__" or (name.isidentifier() and not name.startswith("__")):
        # `from pyc10d import errors` asks here too, also from within the modules being loaded.
        if find_spec(f"pyc10d.{name}"):
            return importlib.import_module(f"pyc10d.{name}")
        _load_names()
    if name not in globals():
        raise AttributeError(f"module 'pyc10d' has no attribute {name!r}")
    return globals()[name]


def _list() -> list[str]:
    """The API, without the modules that importing it has put here."""
    _load_names()
    names = globals()
    return [*names["__all__"], *(names.keys() & {*_LOADED_ON_FIRST_USE, *_IMPORTED_BY_NAME})]


if TYPE_CHECKING:
    from pyc10d import autograd as autograd
    from pyc10d import nn as nn
    from pyc10d import optim as optim
    from pyc10d import rpc as rpc
    from pyc10d._api import *  # noqa: F403
    from pyc10d._api import __all__ as __all__
else:
    __getattr__, __dir__ = _find, _list

# At import, since a rank may fail before init while the others wait in it.
if "PMI_FD" in os.environ:
    importlib.import_module("pyc10d.rendezvous.launcher").end_hydra_job_if_this_rank_fails()
