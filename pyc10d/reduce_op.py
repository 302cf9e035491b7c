"""How a reducing call combines the ranks' elements."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NoReturn

from pyc10d import _torch

# In the order of torch's values, which the C core shares.
_NAMES = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM")


class ReduceOp:
    """A reduction. The members are instances of this class, and behave as an enum's do.

    `ReduceOp(op)` takes a member, its value or one of torch's ops, and gives the member.
    `ReduceOp.PREMUL_SUM(factor)` multiplies each rank's input by the factor before summing.

    Attributes:
        name: The member's name.
        value: Its number, as in torch.
        factor: That of `PREMUL_SUM(factor)`; otherwise None.
        function: That of a custom op; otherwise None.
        is_data_parallel: Whether element i of the result depends only on element i of the inputs.
    """

    SUM: ClassVar[ReduceOp]
    AVG: ClassVar[ReduceOp]
    PRODUCT: ClassVar[ReduceOp]
    MIN: ClassVar[ReduceOp]
    MAX: ClassVar[ReduceOp]
    BAND: ClassVar[ReduceOp]
    BOR: ClassVar[ReduceOp]
    BXOR: ClassVar[ReduceOp]
    PREMUL_SUM: ClassVar[ReduceOp]
    RedOpType: ClassVar[type[ReduceOp]]
    __members__: ClassVar[Mapping[str, ReduceOp]]

    __slots__ = ("factor", "function", "is_data_parallel", "name", "value")
    name: str
    value: int
    factor: float | None
    function: Callable[[Any, Any], Any] | None
    is_data_parallel: bool

    def __new__(cls, op: object) -> ReduceOp:
        if isinstance(op, ReduceOp):
            return op
        if type(op) is int:
            if not 0 <= op < len(_NAMES):
                raise ValueError(f"no ReduceOp has the value {op}; the members are {_choices()}")
            return cls.__members__[_NAMES[op]]
        name, factor = _torch.reduce_op_parts(op) or (None, None)
        if name not in _NAMES:
            raise TypeError(f"op must be a ReduceOp, not {op!r}; the members are {_choices()}")
        return cls.__members__[name] if factor is None else cls.PREMUL_SUM(factor)

    def __call__(self, factor: Any) -> ReduceOp:
        if self is not ReduceOp.PREMUL_SUM:
            raise TypeError(f"{self!r} takes no factor; only ReduceOp.PREMUL_SUM does")
        number = factor.item() if hasattr(factor, "item") else factor
        if isinstance(number, complex) or not hasattr(number, "__float__"):
            raise TypeError(f"the factor of PREMUL_SUM must be a real number, not {factor!r}")
        return _make(name=self.name, value=self.value, factor=float(number))

    @property
    def op(self) -> ReduceOp:
        """The member, without any factor."""
        return self.__members__.get(self.name, self)

    @staticmethod
    def custom(fn: Callable[[Any, Any], Any], data_parallel: bool = False) -> ReduceOp:
        """An op that folds the ranks' arrays with `fn(left, right)`, in rank order.

        `fn` returns an array of their shape, and may overwrite its arguments. It gets whole arrays,
        unless `data_parallel` allows flat slices, which spreads the work over the ranks.
        """
        if not callable(fn):
            raise TypeError(f"fn must be a function of two arrays, not {fn!r}")
        return _make(
            name="CUSTOM", value=len(_NAMES), function=fn, is_data_parallel=bool(data_parallel)
        )

    def __int__(self) -> int:
        return self.value

    def __eq__(self, other: object) -> bool:
        return (
            (repr(self), self.function) == (repr(other), other.function)
            if isinstance(other, ReduceOp)
            else NotImplemented
        )

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        if self.function is not None:
            name = getattr(self.function, "__name__", type(self.function).__name__)
            return f"ReduceOp.custom({name}, data_parallel={self.is_data_parallel})"
        return f"ReduceOp.{self.name}" + ("" if self.factor is None else f"({self.factor!r})")

    def __reduce__(self) -> tuple[object, ...]:
        if self.function is not None:
            return ReduceOp.custom, (self.function, self.is_data_parallel)
        if self.factor is None:
            return getattr, (ReduceOp, self.name)
        return ReduceOp.PREMUL_SUM, (self.factor,)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"{self!r} cannot be changed")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{self!r} cannot be changed")


def _choices() -> str:
    return ", ".join(f"ReduceOp.{name}" for name in _NAMES)


def _make(**fields: object) -> ReduceOp:
    op = object.__new__(ReduceOp)
    for field in ReduceOp.__slots__:
        object.__setattr__(
            op, field, fields.get(field, True if field == "is_data_parallel" else None)
        )
    return op


ReduceOp.RedOpType = ReduceOp
ReduceOp.__members__ = MappingProxyType(
    {name: _make(name=name, value=value) for value, name in enumerate(_NAMES)}
)
for _member in ReduceOp.__members__.values():
    setattr(ReduceOp, _member.name, _member)

# torch's older name for the ops is this module's: `pyc10d.reduce_op.SUM`.
__members__ = ReduceOp.__members__
SUM, AVG, PRODUCT, MIN, MAX, BAND, BOR, BXOR, PREMUL_SUM, *_ = __members__.values()
