"""The calls between two ranks. Ranks are given as for the collectives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

from pyc10d._native import Status, counted, entry
from pyc10d.errors import DistBackendError, DistError, PeerLostError
from pyc10d.group import arguments, object_transfers, world
from pyc10d.group.addressing import call, call_as_member, joined, member_of, peer, source
from pyc10d.group.process_group import ProcessGroup, communicator_of
from pyc10d.group.work import Work


@entry
def send(
    tensor: object,
    dst: int | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> None:
    """Sends to rank `dst`. Above 64 KiB this waits for the matching receive."""
    call("send", locals())


@entry
def recv(
    tensor: object,
    src: int | None = None,
    group: ProcessGroup | None = None,
    tag: int | None = 0,
    group_src: int | None = None,
) -> int:
    """Receives the oldest send with that tag from `src`; None is any. Returns the sender."""
    if group := joined(group):
        return communicator_of(group).names[group.recv(tensor, source(group, src, group_src), tag)]
    return -1


@entry
def isend(
    tensor: object,
    dst: int | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> Work | None:
    """`send` in the background."""
    return call("isend", locals())


@entry
def irecv(
    tensor: object,
    src: int | None = None,
    group: ProcessGroup | None = None,
    tag: int | None = 0,
    group_src: int | None = None,
) -> Work | None:
    """`recv` in the background."""
    return call("irecv", locals())


@entry
def sendrecv(
    send_tensor: object,
    recv_tensor: object,
    dst: int | None = None,
    src: int | None = None,
    group: ProcessGroup | None = None,
    send_tag: int = 0,
    recv_tag: int | None = 0,
    group_dst: int | None = None,
    group_src: int | None = None,
) -> Status:
    """Sends one tensor and receives another side by side, so that a ring of them cannot stall."""
    return cast(Status, call_as_member("sendrecv", locals()))


@entry
def recv_into(
    tensor: object,
    src: int | None = None,
    group: ProcessGroup | None = None,
    tag: int | None = 0,
    group_src: int | None = None,
) -> Status:
    """`recv` into a tensor that may be larger than the message. The rest of it stays."""
    return cast(Status, call_as_member("recv_into", locals()))


@entry
def irecv_into(
    tensor: object,
    src: int | None = None,
    group: ProcessGroup | None = None,
    tag: int | None = 0,
    group_src: int | None = None,
) -> Work:
    """`recv_into` in the background. The work's `status()` tells the size."""
    return cast(Work, call_as_member("irecv_into", locals()))


@entry
def probe(
    src: int | None = None,
    group: ProcessGroup | None = None,
    tag: int | None = None,
    group_src: int | None = None,
) -> Status:
    """Waits until a receive would find a message, and describes it without receiving it."""
    return cast(Status, call_as_member("probe", locals()))


@entry
def iprobe(
    src: int | None = None,
    group: ProcessGroup | None = None,
    tag: int | None = None,
    group_src: int | None = None,
) -> Status | None:
    """As `probe`, but returns None at once if there is no such message yet."""
    return cast(Status | None, call_as_member("iprobe", locals()))


@object_transfers.send_entry
def send_object(
    obj: object,
    dst: int | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> None:
    """Sends a copy of the object, as one message with that tag."""
    group = member_of(group)
    group.send_object(obj, peer(group, "dst", dst, group_dst), tag)


@object_transfers.isend_entry
def isend_object(
    obj: object,
    dst: int | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> Work:
    """`send_object` in the background. The object is copied at once, and may then change."""
    group = member_of(group)
    return group.isend_object(obj, peer(group, "dst", dst, group_dst), tag)


@object_transfers.recv_entry
def recv_object(
    src: int | None = None,
    group: ProcessGroup | None = None,
    tag: int | None = 0,
    group_src: int | None = None,
) -> tuple[Any, Status]:
    """Receives what `send_object` sent. Returns the object and its `Status`."""
    group = member_of(group)
    return group.recv_object(source(group, src, group_src), tag)


@object_transfers.irecv_entry
def irecv_object(
    src: int | None = None,
    group: ProcessGroup | None = None,
    tag: int | None = 0,
    group_src: int | None = None,
) -> Work:
    """`recv_object` in the background. The work's `result()` is what that returns."""
    group = member_of(group)
    return group.irecv_object(source(group, src, group_src), tag)


@counted()
def send_object_list(
    object_list: Sequence[object],
    dst: int | None = None,
    group: ProcessGroup | None = None,
    device: object = None,
    group_dst: int | None = None,
    use_batch: bool = False,
) -> None:
    """Sends copies of the objects to rank `dst`."""
    if group := joined(group):
        group.send_object_list(object_list, peer(group, "dst", dst, group_dst))


@counted()
def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: ProcessGroup | None = None,
    device: object = None,
    group_src: int | None = None,
    use_batch: bool = False,
) -> int:
    """Fills the list from `src`'s `send_object_list`, or anybody's. Returns the sender."""
    if group := joined(group):
        sender = group.recv_object_list(object_list, source(group, src, group_src))
        return communicator_of(group).names[sender]
    return -1


_find_peer = peer


class P2POp:
    """One `isend` or `irecv`, for `batch_isend_irecv`."""

    def __init__(
        self,
        op: Callable[..., Work | None],
        tensor: object,
        peer: int | None = None,
        group: ProcessGroup | None = None,
        tag: int = 0,
        group_peer: int | None = None,
    ) -> None:
        if op is not isend and op is not irecv:
            raise ValueError(f"op must be pyc10d.isend or pyc10d.irecv, not {op!r}")
        self.op, self.tensor, self.group, self.tag = op, tensor, world.resolve(group), tag
        self.group_peer = _find_peer(self.group, "peer", peer, group_peer)
        self.peer = communicator_of(self.group).names[self.group_peer]

    def __repr__(self) -> str:
        return f"P2POp({self.op.__name__}, peer={self.peer}, tag={self.tag})"


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Work]:
    """Starts all the transfers, or none if one has a bad argument. Returns a work for each."""
    try:
        return _start_batch(p2p_op_list)
    except (TypeError, ValueError, DistError):
        raise
    except BaseException as error:  # or later transfers would take these places
        kind = DistBackendError if isinstance(error, MemoryError) else PeerLostError
        for each in p2p_op_list:
            communicator_of(each.group).abort(kind, f"{type(error).__name__} in a batch.")
        raise


def _start_batch(p2p_op_list: Sequence[P2POp]) -> list[Work]:
    checked = []
    for each in arguments.sequence("p2p_op_list", p2p_op_list):
        if not isinstance(each, P2POp):
            raise TypeError(f"p2p_op_list must hold P2POp objects, not {type(each).__name__}")
        name, is_send = each.op.__name__, each.op is isend
        output, input = (None, each.tensor) if is_send else (each.tensor, None)
        tag = (arguments.tag if is_send else arguments.tag_or_any)(each.tag)
        communicator = communicator_of(each.group)
        communicator.check(name, output, input, each.group_peer)
        checked.append(
            functools.partial(communicator.call, name, output, input, each.group_peer, tag=tag)
        )
    return [start() for start in checked]
