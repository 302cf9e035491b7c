"""Datatypes, each of which stands for a dtype of NumPy's."""

from typing import Any, NamedTuple

import numpy as np

from pyc10d._native import mpi
from pyc10d.MPI.constants import ERR_TYPE
from pyc10d.MPI.exceptions import MPIError, left_out
from pyc10d.MPI.handles import Handle


class _Layout(NamedTuple):
    name: str
    dtype: np.dtype[Any]  # as the core moves it
    values: np.dtype[Any]  # as an op computes with it
    shown: np.dtype[Any]  # differs for characters, which ops take for integers
    code: int  # the core's


@left_out(
    "derived datatypes",
    *("Create_contiguous", "Create_vector", "Create_hvector", "Create_indexed", "Create_hindexed"),
    *("Create_indexed_block", "Create_hindexed_block", "Create_struct", "Create_subarray"),
    *("Create_darray", "Create_resized", "Resized", "Create_dup", "Dup", "Create_f90_integer"),
    *("Create_f90_real", "Create_f90_complex", "Pack", "Unpack", "Pack_size", "Pack_external"),
    *("Unpack_external", "Pack_external_size"),
)
class Datatype(Handle):
    """The type of a message's elements."""

    _code = -1  # for the fast path: the core's dtype
    lb = true_lb = 0
    is_named = is_predefined = True

    @property
    def _layout(self) -> _Layout:
        if self._target is None:
            raise MPIError(ERR_TYPE, "the datatype is DATATYPE_NULL")
        layout: _Layout = self._target
        return layout

    def _constant_name(self) -> str:
        return self._layout.name if self else "DATATYPE_NULL"

    def Get_name(self) -> str:
        return f"MPI_{self._constant_name()}"

    def Get_size(self) -> int:
        """The bytes of one element, without padding."""
        dtype = self._layout.dtype
        return sum(dtype[name].itemsize for name in dtype.names or ()) or dtype.itemsize

    def Get_extent(self) -> tuple[int, int]:
        return 0, self.extent

    @property
    def extent(self) -> int:
        return self._layout.dtype.itemsize

    @property
    def typechar(self) -> str:
        return self._layout.shown.char

    @property
    def typestr(self) -> str:
        return self._layout.shown.str[1:]

    def tocode(self) -> str:
        return self.typechar

    @staticmethod
    def fromcode(code: str) -> "Datatype":
        try:
            return datatype_for(code)
        except KeyError as error:
            raise ValueError(*error.args) from None

    def Commit(self) -> "Datatype":
        return self

    def Free(self) -> None:
        raise MPIError(ERR_TYPE, f"{self!r} is predefined, and cannot be freed")

    name, size, ub = property(Get_name), property(Get_size), extent


def _define(name: str, dtype: Any, shown: str | None = None) -> Datatype:
    values = np.dtype(dtype)
    # The core has no long double, but lets a custom op reduce any structured dtype.
    moved = np.dtype([("value", values)]) if values.char in "gG" else values
    code = mpi.dtype_code(moved)
    made = Datatype._of(_Layout(name, moved, values, np.dtype(shown or dtype), code))
    made._code = code
    return made


def _pair(name: str, value: str) -> Datatype:
    return _define(name, np.dtype([("value", value), ("index", "i")], align=True))


# By NumPy's and struct's letters, and by kind and size. mpi4py has it under this name too.
_typedict: dict[str, Datatype] = {}


def datatype_for(code: object) -> Datatype:
    if isinstance(code, Datatype):
        return code
    if isinstance(code, str) and (found := _typedict.get(code.lstrip("@=<|"))) is not None:
        return found
    raise KeyError(
        f"no datatype of pyc10d.MPI stands for {code!r}. Name one, as in [array, MPI.BYTE], or use "
        "the lower-case calls."
    )
