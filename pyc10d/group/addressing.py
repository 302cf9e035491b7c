"""How the module's functions find their group and their peer."""

import warnings
from collections.abc import Mapping
from typing import Any

from pyc10d._native import CALLS
from pyc10d.group import arguments, dispatch, world
from pyc10d.group.process_group import ProcessGroup, communicator_of
from pyc10d.group.subgroups import group_rank_of
from pyc10d.group.work import Work


def joined(group: object, stacklevel: int = 3) -> ProcessGroup | None:
    """As in torch, a call on a group that this rank is not in warns and does nothing."""
    if not world.is_outside(group):
        return world.resolve(group)
    message = "this rank is not a member of the group, so the call does nothing"
    warnings.warn(message, stacklevel=stacklevel)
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


def root_or_zero(group: ProcessGroup, name: str, global_rank: object, group_rank: object) -> int:
    return peer(group, name, 0 if global_rank is group_rank is None else global_rank, group_rank)


def _ranks_in_group(group: ProcessGroup, name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    spec = CALLS[name]
    if not spec.peer:
        return {}
    twins = given[spec.peer], given[f"group_{spec.peer}"]
    if spec.is_receive:
        return {spec.peer: source(group, *twins)}
    if spec.source:
        sender = source(group, given[spec.source], given[f"group_{spec.source}"])
        return {spec.peer: peer(group, spec.peer, *twins), spec.source: sender}
    find = root_or_zero if spec.peer_defaults_to_zero else peer
    return {spec.peer: find(group, spec.peer, *twins)}


def call_as_member(name: str, given: Mapping[str, Any]) -> Any:
    """As `call`, for one that has a result."""
    member_of(given["group"])
    return call(name, given)


def call(name: str, given: Mapping[str, Any]) -> Work | None:
    """The body of a function of the call table, whose parameters are `given` by their names."""
    if (group := joined(given["group"], stacklevel=4)) is None:
        return None
    work: Work | None = dispatch.call(
        communicator_of(group), name, {**given, **_ranks_in_group(group, name, given)}
    )
    return work
