"""Groups: ordered sets of processes, which need no communication."""

import operator
from collections.abc import Iterable, Sequence
from typing import Self

from pyc10d.MPI import runtime
from pyc10d.MPI.constants import ERR_GROUP, ERR_RANK, IDENT, PROC_NULL, SIMILAR, UNDEFINED, UNEQUAL
from pyc10d.MPI.exceptions import MPIError, check_type
from pyc10d.MPI.handles import Handle

Ranges = Iterable[Sequence[int]]


def members_of(group: "Group") -> tuple[int, ...]:
    """As ranks of COMM_WORLD."""
    check_type("group", group, Group)
    if group._target is None:
        raise MPIError(ERR_GROUP, "the group is GROUP_NULL, or has been freed")
    members: tuple[int, ...] = group._target
    return members


def _expand(ranges: Ranges) -> list[int]:
    ranks: list[int] = []
    for first, last, stride in ranges:
        if stride == 0 or (last - first) * stride < 0:
            raise MPIError(ERR_RANK, f"a stride of {stride} does not lead from {first} to {last}")
        ranks += range(first, last + (1 if stride > 0 else -1), stride)
    return ranks


class Group(Handle):
    """Two groups are equal if they have the same members in the same order."""

    def _constant_name(self) -> str | None:
        return "GROUP_EMPTY" if self._target == () else super()._constant_name()

    def _pick(self, ranks: Iterable[int]) -> list[int]:
        members, chosen = members_of(self), list(map(operator.index, ranks))
        if len(set(chosen)) < len(chosen) or not all(0 <= r < len(members) for r in chosen):
            raise MPIError(
                ERR_RANK, f"expected different ranks below {len(members)}, but got {chosen}"
            )
        return [members[rank] for rank in chosen]

    def Get_size(self) -> int:
        return len(members_of(self))

    def Get_rank(self) -> int:
        """UNDEFINED if this process is not a member."""
        members, own = members_of(self), runtime.predefined_group("COMM_WORLD").rank()
        return members.index(own) if own in members else UNDEFINED

    size, rank = property(Get_size), property(Get_rank)

    def Translate_ranks(
        self, ranks: Iterable[int] | None = None, group: "Group | None" = None
    ) -> list[int]:
        """Their ranks in `group`, which is by default that of COMM_WORLD."""
        ranks = range(self.size) if ranks is None else ranks
        names = [PROC_NULL if rank == PROC_NULL else self._pick([rank])[0] for rank in ranks]
        if group is None:
            return names
        places = {name: rank for rank, name in enumerate(members_of(group))}
        places[PROC_NULL] = PROC_NULL
        return [places.get(name, UNDEFINED) for name in names]

    def Compare(self, group: "Group") -> int:
        ours, theirs = members_of(self), members_of(group)
        return IDENT if ours == theirs else SIMILAR if set(ours) == set(theirs) else UNEQUAL

    def Dup(self) -> Self:
        return self._of(members_of(self))

    @classmethod
    def Union(cls, group1: "Group", group2: "Group") -> Self:
        return cls._of(tuple(dict.fromkeys(members_of(group1) + members_of(group2))))

    @classmethod
    def Intersection(cls, group1: "Group", group2: "Group") -> Self:
        return cls._of(tuple(filter(set(members_of(group2)).__contains__, members_of(group1))))

    Intersect = Intersection

    @classmethod
    def Difference(cls, group1: "Group", group2: "Group") -> Self:
        others = set(members_of(group2))
        return cls._of(tuple(name for name in members_of(group1) if name not in others))

    def Incl(self, ranks: Iterable[int]) -> Self:
        return self._of(tuple(self._pick(ranks)))

    def Excl(self, ranks: Iterable[int]) -> Self:
        return self.Difference(self, self.Incl(ranks))

    def Range_incl(self, ranks: Ranges) -> Self:
        """Each range is (first, last, stride), and includes `last`."""
        return self.Incl(_expand(ranks))

    def Range_excl(self, ranks: Ranges) -> Self:
        return self.Excl(_expand(ranks))

    def Free(self) -> None:
        members_of(self)
        if self is not GROUP_EMPTY:
            super().Free()


GROUP_NULL = Group()
GROUP_EMPTY = Group._of(())
