"""The classes and functions that are left out whole. Using one raises the error that says so."""

from typing import Any, NoReturn

from pyc10d.MPI.exceptions import refuse, stand_in


class _Absent(type):
    """Its classes serve in annotations and in `isinstance`, and for nothing else."""

    def __call__(cls, *_: Any, **__: Any) -> NoReturn:
        refuse(cls.__name__, str(cls.__doc__))

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return stand_in(f"{cls.__name__}.{name}", str(cls.__doc__))


def _class(name: str, feature: str) -> Any:
    return _Absent(name, (), {"__doc__": feature})


class _Pickle:
    def __init__(self, *_: Any, **__: Any) -> None:
        refuse("MPI.pickle", "other picklers")

    dumps = loads = __setattr__ = __init__


pickle = object.__new__(_Pickle)
File = _class("File", "files")
Intercomm = _class("Intercomm", "intercommunicators")
Graphcomm = _class("Graphcomm", "graph topologies")
Distgraphcomm = _class("Distgraphcomm", "graph topologies")
Prequest = _class("Prequest", "persistent requests")
Grequest = _class("Grequest", "generalized requests")
Session = _class("Session", "sessions")

Attach_buffer = stand_in("Attach_buffer", "buffered sends")
Detach_buffer = stand_in("Detach_buffer", "buffered sends")
BSEND_OVERHEAD = 0
Get_address = stand_in("Get_address", "derived datatypes")
Open_port = stand_in("Open_port", "intercommunicators")
Lookup_name = stand_in("Lookup_name", "intercommunicators")
_addressof = stand_in("_addressof", "handles for C and Fortran libraries")
_handleof = stand_in("_handleof", "handles for C and Fortran libraries")
_sizeof = stand_in("_sizeof", "handles for C and Fortran libraries")
