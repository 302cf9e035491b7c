"""Groups of some of the ranks, and the translation of ranks between groups."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from pyc10d._native import FOR_NEW_GROUP, counted
from pyc10d._timeouts import Timeout, to_seconds
from pyc10d.errors import DistBackendError, DistError
from pyc10d.group import arguments, descriptions, world
from pyc10d.group.communicator import Communicator
from pyc10d.group.process_group import ProcessGroup, communicator_of

_REMEDY = (
    "Every rank must create every group, in the same order. For only the members to call, pass "
    "use_local_synchronization=True."
)
_SPLIT_REMEDY = "Every member of the group must split it in the same way."
_RANKS_SHOWN = 12

T = TypeVar("T")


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


def _listed(members: list[int]) -> str:
    listed = ", ".join(map(str, members[:_RANKS_SHOWN]))
    return f"[{listed}{f', ... {len(members)} in all' * (len(members) > _RANKS_SHOWN)}]"


def _describe_group(members: list[int]) -> str:
    return f"new_group({_listed(members)})"


def _describe_split(lists: list[list[int]]) -> str:
    return f"a split into {', '.join(map(_listed, lists))}"


def _agree(parent: Communicator, own: T, describe: Callable[[T], str], remedy: str) -> None:
    """Otherwise ranks that disagree would each wait for a group that the others never join."""
    as_calls = descriptions.as_different_calls(parent, remedy)
    parent.run(
        "all_gather",
        lambda call: descriptions.agree(
            parent, call, own, lambda given, odd: as_calls(list(map(describe, given)), odd)
        ),
        FOR_NEW_GROUP,
    )


def _keeps_going(parent: Communicator, given: object) -> bool:
    return parent.options.keeps_going if given is None else arguments.flag("keep_going", given)


def _create(
    home: world.World,
    ranks: Iterable[int] | None,
    timeout: Timeout | None,
    backend: str | None,
    group_desc: str | None,
    is_local: bool = False,
    sort_ranks: bool = True,
    keep_going: object = None,
    parent: ProcessGroup | None = None,
) -> Any:
    """`ranks` count in the world's first group."""
    root = communicator_of(home.first)
    with root.counting("" if is_local else "all_gather"):
        world.backend_name(backend)
        members = _members(ranks, root.size, sort_ranks)
        timeout_s = to_seconds(timeout, home.timeout_s)
        keeps_going = _keeps_going(root, keep_going)
        names, group_id = [root.names[rank] for rank in members], home.next_id(members, parent)
    try:
        if not is_local:
            _agree(root, members, _describe_group, _REMEDY)
        if root.rank not in members:
            return GroupMember.NON_GROUP_MEMBER
        group = home.create_group(members, timeout_s, None, names, keeps_going, parent)
        group.group_desc = group_desc or ""
    except BaseException as error:
        if root.rank in members and not isinstance(error, DistError):  # the others know of those
            root.abandon(home.job.context, group_id, error)
        raise
    return group


@counted()
def new_group(
    ranks: Iterable[int] | None = None,
    timeout: Timeout | None = None,
    backend: str | None = None,
    pg_options: object = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: object = None,
    sort_ranks: bool = True,
    *,
    keep_going: bool | None = None,
) -> Any:
    """Creates a group of those ranks, or of all. The others get `GroupMember.NON_GROUP_MEMBER`.

    Every rank calls this with the same ranks, and makes its groups in the same order.

    Args:
        ranks: The members, as ranks of the default group.
        timeout: Seconds or a `timedelta`; by default that of the default group.
        backend: Accepted so that ported code runs, as are `pg_options` and `device_id`.
        use_local_synchronization: Whether only the members call this.
        group_desc: A description, which the group keeps under that name.
        sort_ranks: If false, the members are numbered in the order of `ranks`.
        keep_going: As for `init_process_group`, whose value is the default.

    Raises:
        ValueError: A rank is out of range, or is named twice.
        MismatchError: The ranks passed different lists.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        On two ranks:

        >>> first = pyc10d.new_group([0])
        >>> pyc10d.get_world_size(first) == (1 if pyc10d.get_rank() == 0 else -1)
        True
    """
    home = world.world_of(world.resolve(None))
    return _create(
        home, ranks, timeout, backend, group_desc, use_local_synchronization, sort_ranks, keep_going
    )


def _create_disjoint(
    parent: ProcessGroup,
    lists: Iterable[Iterable[int]],
    timeout: Timeout | None,
    backend: str | None,
    group_desc: str | None,
    *,
    sort_ranks: bool = True,
) -> tuple[ProcessGroup | None, list[Any]]:
    """The lists hold ranks of the parent, whose members all call this.

    If going through them raises, that is counted as a refused call.
    """
    home, communicator = world.world_of(parent), communicator_of(parent)
    is_local = parent is not home.first
    with communicator.counting("all_gather"):
        world.backend_name(backend)
        timeout_s = to_seconds(timeout, home.timeout_s)
        checked = [_members(ranks, parent.size(), False) for ranks in lists]
        everybody = [rank for ranks in checked for rank in ranks]
        if not checked or len(set(everybody)) < len(everybody):
            raise ValueError(f"expected one or more lists of ranks that share none, not {checked}")
    if is_local:  # otherwise each creation has its own agreement
        _agree(communicator, checked, _describe_split, _SPLIT_REMEDY)
    in_root = communicator_of(home.first).ranks_by_name
    in_world = [[in_root[communicator.names[rank]] for rank in ranks] for ranks in checked]
    own, groups = None, []
    try:
        for ranks in in_world:
            group = _create(home, ranks, timeout_s, backend, group_desc, is_local, sort_ranks)
            own = own if world.is_outside(group) else group
            groups.append(group)
        return own, groups
    except MemoryError:
        if own is not None:  # its other members have it, and would wait in it
            communicator_of(own).abort(DistBackendError, "it ran out of memory in a call.")
        raise


@counted()
def new_subgroups_by_enumeration(
    ranks_per_subgroup_list: Iterable[Iterable[int]],
    timeout: Timeout | None = None,
    backend: str | None = None,
    pg_options: object = None,
    group_desc: str | None = None,
) -> tuple[ProcessGroup | None, list[Any]]:
    """Creates disjoint groups. Returns this rank's, or None, and what `new_group` gave for each."""
    return _create_disjoint(
        world.resolve(None), ranks_per_subgroup_list, timeout, backend, group_desc
    )


@counted()
def new_subgroups(
    group_size: int | None = None,
    group: ProcessGroup | None = None,
    timeout: Timeout | None = None,
    backend: str | None = None,
    pg_options: object = None,
    group_desc: str | None = None,
) -> tuple[ProcessGroup, list[Any]]:
    """Cuts a group into runs of `group_size` ranks, or by default into its hosts.

    All its members call this. Returns this rank's subgroup, and what `new_group` gave for each.

    Args:
        group_size: A divisor of the group's size.
        group: The group to cut; by default that of all ranks.
        timeout: As for `new_group`, as are the rest.

    Raises:
        ValueError: `group_size` does not divide the group's size.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        On two ranks of one host:

        >>> host, _ = pyc10d.new_subgroups()
        >>> pyc10d.get_process_group_ranks(host)
        [0, 1]
    """
    parent = world.resolve(group)
    home, communicator = world.world_of(parent), communicator_of(parent)

    def runs() -> Iterator[list[int]]:
        if group_size is not None:
            expectation = f"group_size must be a divisor of {parent.size()}"
            if arguments.integer(group_size, expectation) < 1 or parent.size() % group_size:
                raise ValueError(f"{expectation}, not {group_size}")
        lists: dict[int, list[int]] = {}
        for rank, peer in enumerate(communicator.options.members):
            key = rank // group_size if group_size else home.job.peers[peer].host
            lists.setdefault(key, []).append(rank)
        yield from lists.values()

    own, groups = _create_disjoint(parent, runs(), timeout, backend, group_desc)
    assert own is not None  # the runs cover the parent
    return own, groups


@counted()
def split_group(
    parent_pg: ProcessGroup | None = None,
    split_ranks: Sequence[Sequence[int]] | None = None,
    timeout: Timeout | None = None,
    pg_options: object = None,
    group_desc: str | None = None,
    backend: str | None = None,
) -> ProcessGroup | None:
    """Creates disjoint groups from ranks of the parent. Returns this rank's, or None.

    Args:
        parent_pg: The group whose members all call this; by default that of all ranks.
        split_ranks: For each new group, its members' ranks in the parent, in their new order.
        timeout: As for `new_group`, as are the rest.

    Raises:
        ValueError: A rank is out of range, or is in two lists.
        MismatchError: The ranks passed different lists.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        On two ranks:

        >>> backwards = pyc10d.split_group(split_ranks=[[1, 0]])
        >>> pyc10d.get_process_group_ranks(backwards)
        [1, 0]
    """

    def lists() -> Iterator[Sequence[int]]:
        yield from arguments.sequence("split_ranks", split_ranks)

    parent = world.resolve(parent_pg)
    return _create_disjoint(parent, lists(), timeout, backend, group_desc, sort_ranks=False)[0]


@counted("all_gather")
def split_by_color(
    color: int | None,
    key: int = 0,
    group: ProcessGroup | None = None,
    timeout: Timeout | None = None,
    *,
    keep_going: bool | None = None,
) -> ProcessGroup | None:
    """Creates a group for each color, as MPI_Comm_split does, and returns this rank's.

    All members of `group` call this.

    Args:
        color: An integer that the members of a new group share. None gives None.
        key: Orders the new ranks. On a tie, the old ranks do.
        group: The group to split; by default that of all ranks.
        timeout: By default that of `group`, as is `keep_going`.

    Raises:
        TypeError: The color or the key is no integer.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        On two ranks:

        >>> same_parity = pyc10d.split_by_color(pyc10d.get_rank() % 2)
        >>> same_parity.size()
        1
    """
    parent = world.resolve(group)
    home, communicator = world.world_of(parent), communicator_of(parent)
    own = [color is not None, 0 if color is None else _int64("color", color), _int64("key", key)]
    timeout_s = to_seconds(timeout, communicator.options.timeout_s)
    keeps_going = _keeps_going(communicator, keep_going)
    table = np.empty((parent.size(), len(own)), np.int64)
    communicator.call(
        "all_gather_into_tensor", table, np.array(own, np.int64), intent=FOR_NEW_GROUP
    )
    if color is None:
        return None
    in_root = communicator_of(home.first).ranks_by_name
    keyed = sorted((row[2], rank) for rank, row in enumerate(table.tolist()) if row[:2] == own[:2])
    ranks = [in_root[communicator.names[rank]] for _, rank in keyed]
    made: ProcessGroup = _create(
        home, ranks, timeout_s, None, None, True, False, keeps_going, parent
    )
    return made


def _int64(name: str, value: object) -> int:
    expectation = f"{name} must be an integer of at most 64 bits"
    value = int(value) if isinstance(value, bool | np.bool_) else value  # as in `rank < 2`
    if not -(2**63) <= (number := arguments.integer(value, expectation)) < 2**63:
        raise ValueError(f"{expectation}, not {number}")
    return number


def group_rank_of(group: ProcessGroup, name: str, global_rank: object) -> int:
    if group is world.default:
        return arguments.rank(name, global_rank, group.size())
    communicator = communicator_of(group)
    number = arguments.integer(global_rank, f"{name} must be a rank")
    if number not in communicator.ranks_by_name:
        names = list(communicator.names)
        raise ValueError(f"{name} must be one of the group's ranks, {names}, not {number}")
    return communicator.ranks_by_name[number]


def get_group_rank(group: ProcessGroup | None, global_rank: int) -> int:
    """The rank in `group` of a rank of the default group."""
    return group_rank_of(world.resolve(group), "global_rank", global_rank)


def get_global_rank(group: ProcessGroup | None, group_rank: int) -> int:
    """The rank in the default group of a rank of `group`."""
    group = world.resolve(group)
    return communicator_of(group).names[arguments.rank("group_rank", group_rank, group.size())]


def get_process_group_ranks(group: ProcessGroup | None) -> list[int]:
    """The members, as ranks of the default group, in the order of their ranks in `group`."""
    return list(communicator_of(world.resolve(group)).names)
