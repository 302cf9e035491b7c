"""Groups of some of the ranks, and the translation of ranks between groups."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pyc10d._native import FOR_NEW_GROUP
from pyc10d._timeouts import Timeout, to_seconds
from pyc10d.errors import MismatchError
from pyc10d.group import arguments, calls, world
from pyc10d.group.process_group import ProcessGroup

_RANKS_SHOWN = 12


class _DefaultGroup:
    def __get__(self, instance: object, owner: object) -> ProcessGroup | None:
        return world.default


class GroupMember:
    """`WORLD` is the default group. `new_group` gives `NON_GROUP_MEMBER` to the ranks outside."""

    WORLD = _DefaultGroup()
    NON_GROUP_MEMBER = world.NON_GROUP_MEMBER


def _members(ranks: Any, size: int, sort_ranks: bool) -> list[int]:
    if ranks is not None and not isinstance(ranks, Iterable):
        raise TypeError(f"ranks must be a list of ranks, not {ranks!r}")
    listed = range(size) if ranks is None else ranks
    members = [arguments.rank("each of ranks", rank, size) for rank in listed]
    if len(set(members)) < len(members):
        raise ValueError(f"ranks must not name a rank twice, but is {members}")
    return sorted(members) if sort_ranks else members


def _agree(parent: ProcessGroup, members: list[int]) -> None:
    """Otherwise ranks that disagree would each wait for a group that the others never join."""
    own = np.full(2 + _RANKS_SHOWN, -1)
    own[:2] = zlib.crc32(repr(members).encode()), len(members)
    own[2 : 2 + len(members)] = members[:_RANKS_SHOWN]
    heard = np.empty((parent.size(), own.size), own.dtype)
    call = calls.all_gather_single(parent._seat, heard, own)
    call.struct.intent = FOR_NEW_GROUP
    parent._sequencer.issue(call, [], async_op=False)
    if not (odd := np.flatnonzero((heard != heard[0]).any(axis=1)).tolist()):
        return
    lines = ""
    for rank in (0, odd[0]):
        count, shown = int(heard[rank, 1]), heard[rank, 2:]
        listed = ", ".join(map(str, shown[:count])) + (
            f", ... {count} in all" * (count > len(shown))
        )
        lines += f"  rank {rank}: new_group([{listed}])\n"
    raise MismatchError(
        f"the ranks made different calls:\n{lines}Every rank must create every group, in the same "
        "order. For only the members to call, pass use_local_synchronization=True.",
        [0, odd[0]],
    )


def new_group(
    ranks: Iterable[int] | None = None,
    timeout: Timeout | None = None,
    backend: str | None = None,
    pg_options: object = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: object = None,
    sort_ranks: bool = True,
) -> Any:
    """Creates a group of those ranks, or of all. The others get `GroupMember.NON_GROUP_MEMBER`.

    Every rank calls this with the same ranks; with `use_local_synchronization` only the members
    need to. The timeout is the default group's unless given.
    """
    parent = world.resolve(None)
    home = world.world_of(parent)

    def check() -> tuple[list[int], float]:
        world.backend_name(backend)
        return _members(ranks, parent.size(), sort_ranks), to_seconds(timeout, home.timeout_s)

    members, timeout_s = (
        check() if use_local_synchronization else parent._checked("all_gather", check)
    )
    if not use_local_synchronization:
        _agree(parent, members)
    if parent.rank() not in members:
        return GroupMember.NON_GROUP_MEMBER
    group = home.create_group(members, timeout_s)
    group.group_desc = group_desc or ""
    return group


def _create_disjoint(
    lists: Iterable[Iterable[int]], **options: Any
) -> tuple[ProcessGroup | None, list[Any]]:
    size = world.resolve(None).size()
    checked = [_members(ranks, size, options.get("sort_ranks", True)) for ranks in lists]
    everybody = [rank for ranks in checked for rank in ranks]
    if not checked or len(set(everybody)) < len(everybody):
        raise ValueError(f"expected one or more lists of ranks that share none, not {checked}")
    groups = [new_group(ranks, **options) for ranks in checked]
    return next((group for group in groups if not world.is_outside(group)), None), groups


def new_subgroups_by_enumeration(
    ranks_per_subgroup_list: Iterable[Iterable[int]],
    timeout: Timeout | None = None,
    backend: str | None = None,
    pg_options: object = None,
    group_desc: str | None = None,
) -> tuple[ProcessGroup | None, list[Any]]:
    """Creates disjoint groups. Returns this rank's, or None, and what `new_group` gave for each."""
    return _create_disjoint(
        ranks_per_subgroup_list, timeout=timeout, backend=backend, group_desc=group_desc
    )


def new_subgroups(
    group_size: int | None = None,
    group: ProcessGroup | None = None,
    timeout: Timeout | None = None,
    backend: str | None = None,
    pg_options: object = None,
    group_desc: str | None = None,
) -> tuple[ProcessGroup | None, list[Any]]:
    """Cuts a group into runs of `group_size` ranks, or by default into its hosts.

    All its members call this. Returns this rank's subgroup, and what `new_group` gave for each.
    """
    parent = world.resolve(group)
    ranks, lists = parent._ranks, dict[int, list[int]]()
    if group_size is not None:
        expectation = f"group_size must be a divisor of {len(ranks)}"
        if arguments.integer(group_size, expectation) < 1 or len(ranks) % group_size:
            raise ValueError(f"{expectation}, not {group_size}")
    home = world.world_of(parent)
    for index, rank in enumerate(ranks):
        lists.setdefault(index // group_size if group_size else home.host_of(rank), []).append(rank)
    is_local = parent is not world.default
    return _create_disjoint(
        lists.values(),
        timeout=timeout,
        backend=backend,
        group_desc=group_desc,
        use_local_synchronization=is_local,
    )


def split_group(
    parent_pg: ProcessGroup | None = None,
    split_ranks: Sequence[Sequence[int]] | None = None,
    timeout: Timeout | None = None,
    pg_options: object = None,
    group_desc: str | None = None,
    backend: str | None = None,
) -> ProcessGroup | None:
    """Creates disjoint groups from ranks of the parent. Returns this rank's, or None."""
    parent = world.resolve(parent_pg)
    lists = [
        [get_global_rank(parent, rank) for rank in ranks]
        for ranks in arguments.sequence("split_ranks", split_ranks)
    ]
    is_local = parent is not world.default
    return _create_disjoint(
        lists,
        timeout=timeout,
        backend=backend,
        group_desc=group_desc,
        use_local_synchronization=is_local,
        sort_ranks=False,
    )[0]


def group_rank_of(group: ProcessGroup, name: str, global_rank: object) -> int:
    if group is world.default:
        return arguments.rank(name, global_rank, group.size())
    number = arguments.integer(global_rank, f"{name} must be a rank")
    if number not in group._group_ranks:
        raise ValueError(f"{name} must be one of the group's ranks, {group._ranks}, not {number}")
    return group._group_ranks[number]


def get_group_rank(group: ProcessGroup | None, global_rank: int) -> int:
    """The rank in `group` of a rank of the default group."""
    return group_rank_of(world.resolve(group), "global_rank", global_rank)


def get_global_rank(group: ProcessGroup | None, group_rank: int) -> int:
    """The rank in the default group of a rank of `group`."""
    group = world.resolve(group)
    return group._ranks[arguments.rank("group_rank", group_rank, group.size())]


def get_process_group_ranks(group: ProcessGroup | None) -> list[int]:
    """The members, as ranks of the default group, in the order of their ranks in `group`."""
    return list(world.resolve(group)._ranks)
