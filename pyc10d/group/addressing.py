"""How the module's functions find their group and their peer."""

import warnings

from pyc10d.group import arguments, world
from pyc10d.group.process_group import ProcessGroup
from pyc10d.group.subgroups import group_rank_of


def joined(group: object) -> ProcessGroup | None:
    """As in torch, a call on a group that this rank is not in warns and does nothing."""
    if not world.is_outside(group):
        return world.resolve(group)
    warnings.warn("this rank is not a member of the group, so the call does nothing", stacklevel=3)
    return None


def member_of(group: object) -> ProcessGroup:
    """For a call that has a result, and so cannot do nothing."""
    if world.is_outside(group):
        raise ValueError("this rank is not a member of the group; make the call on members only")
    return world.resolve(group)


def peer(group: ProcessGroup, name: str, global_rank: object, group_rank: object) -> int:
    """A rank of the group, from the argument `name` or its `group_` twin."""
    if group_rank is None:
        return group_rank_of(group, name, global_rank)
    if global_rank is not None:
        raise ValueError(f"pass either {name} or group_{name}, not both")
    return arguments.rank(f"group_{name}", group_rank, group.size())


def source(group: ProcessGroup, src: object, group_src: object) -> int | None:
    return None if src is None and group_src is None else peer(group, "src", src, group_src)


def root(
    group: ProcessGroup, collective: str, name: str, global_rank: object, group_rank: object
) -> int:
    return group._checked(collective, peer, group, name, global_rank, group_rank)


def root_or_zero(
    group: ProcessGroup, collective: str, name: str, global_rank: object, group_rank: object
) -> int:
    if global_rank is None and group_rank is None:
        global_rank = 0
    return root(group, collective, name, global_rank, group_rank)
