"""Collective communication for CPUs, with the API of torch.distributed.

`__version__` is the package's version, and `default_pg_timeout` the timeout of a group that is
given none.
"""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING

from pyc10d._version import __version__ as __version__


def _is_the_command() -> bool:
    words = [word.rpartition("/")[2] for word in sys.orig_argv[1:3]]
    return words[:1] == ["pyc10d"] or words == ["-m", "pyc10d"]


def _load_on_first_use(name: str) -> object:
    # `from pyc10d import rpc` asks here first, also from within the modules being loaded.
    if name.isidentifier() and not importlib.util.find_spec(f"pyc10d.{name}"):
        api = importlib.import_module("pyc10d._api")
        globals().update((each, getattr(api, each)) for each in ["__all__", *api.__all__])
        # Python looks every name up more slowly in a module that has this.
        globals().pop("__getattr__", None)
    if name not in globals():
        raise AttributeError(f"module 'pyc10d' has no attribute {name!r}")
    return globals()[name]


if TYPE_CHECKING or not _is_the_command():
    from pyc10d._api import *  # noqa: F403
    from pyc10d._api import __all__ as __all__
else:  # so that `pyc10d run` starts its ranks without waiting for NumPy
    __getattr__ = _load_on_first_use
