"""What all of MPI's handles have in common."""

from collections.abc import Iterator, MutableMapping
from typing import Any, NoReturn, Self

from pyc10d.MPI.constants import ERR_INFO
from pyc10d.MPI.exceptions import MPIError, check_type, left_out, refuse

_FEATURE = "handles for C and Fortran libraries"


@left_out(_FEATURE, "py2f", "f2py", "toint", "fromint", "fromhandle")
class Handle:
    """Made with no argument it is null, and with another handle it stands for the same object."""

    __slots__ = ("__weakref__", "_target")

    def __init__(self, other: Self | None = None) -> None:
        if other is not None:
            check_type("the argument", other, type(self))
        self._target: Any = None if other is None else other._target

    @classmethod
    def _of(cls, target: object) -> Self:
        made = cls()
        made._target = target
        return made

    def __bool__(self) -> bool:
        return self._target is not None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Handle) or _family(self) is not _family(other):
            return NotImplemented
        return bool(self._target == other._target)

    def _constant_name(self) -> str | None:
        """Its name in the module, if it is predefined."""
        return None if self else f"{_family(self).__name__.upper()}_NULL"

    def __reduce__(self) -> tuple[Any, ...]:
        if (name := self._constant_name()) is None:
            raise ValueError(f"this {type(self).__name__} is not predefined, so cannot be pickled")
        if (constant := _constant(name)) is self:
            return _constant, (name,)
        return type(self), (constant,)

    def __repr__(self) -> str:
        name = self._constant_name()
        return f"MPI.{name}" if name else f"<MPI.{type(self).__name__} at {id(self):#x}>"

    def Free(self) -> None:
        self._target = None

    def free(self) -> None:
        """`Free`, unless it is null or predefined."""
        if self._constant_name() is None:
            self.Free()

    @property
    def handle(self) -> NoReturn:
        refuse(f"{type(self).__name__}.handle", _FEATURE)


def _family(handle: Handle) -> type:
    """The public class that it derives from first, such as `Comm`."""
    kinds = reversed(type(handle).__mro__)
    return next(k for k in kinds if Handle in k.__mro__[1:] and not k.__name__.endswith("Base"))


def _constant(name: str) -> Any:
    from pyc10d import MPI

    return getattr(MPI, name)


class Info(Handle, MutableMapping[str, str]):
    """Hints. Every call accepts them, and none reads them."""

    @classmethod
    def Create(cls, items: Any = ()) -> Self:
        return cls._of(dict(items or ()))

    def __getitem__(self, key: str) -> str:
        value: str = (self._target or {})[key]
        return value

    def __setitem__(self, key: str, value: str) -> None:
        if not self:
            raise MPIError(ERR_INFO, "the info is INFO_NULL, or has been freed; use Info.Create()")
        self._target[key] = value

    def __delitem__(self, key: str) -> None:
        del (self._target or {})[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._target or ())

    def __len__(self) -> int:
        return len(self._target or ())

    def Get(self, key: str) -> str | None:
        return self.get(key)

    def Get_nthkey(self, n: int) -> str:
        return list(self)[n]

    def Dup(self) -> Self:
        return self._of(dict(self) if self else None)

    Set, Delete, Get_nkeys, copy = __setitem__, __delitem__, __len__, Dup


INFO_NULL = Info()
INFO_ENV = Info.Create()
