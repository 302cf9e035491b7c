"""The calls between two ranks. Ranks are given as for the collectives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

from pyc10d._native import Status, counted, entry
from pyc10d.errors import DistBackendError, DistError, PeerLostError
from pyc10d.group import arguments, object_transfers, world
from pyc10d.group.addressing import call, call_as_member, joined, member_of, peer, source
from pyc10d.group.process_group import ProcessGroup, communicator_of
from pyc10d.group.work import Work, WorkOrNone


@entry
def send(
    tensor: object,
    dst: int | None = None,
    group: ProcessGroup | None = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> None:
    """Sends to rank `dst`. Above 64 KiB this waits for the matching receive.

    Args:
        tensor: Any array. It may be changed once this has returned.
        dst: The receiver. Or pass `group_dst`, its rank in `group`.
        group: The group of the two ranks; by default that of all.
        tag: A number from 0 up, by which the receiver picks the message.

    Raises:
        TypeError: An argument is no array. For other objects, use `send_object`.
        PeerLostError: The receiver has died or exited.
        DistTimeoutError: The other end did not come within the group's timeout.

    Example:
        On two ranks:

        >>> x = np.full(2, pyc10d.get_rank())
        >>> if pyc10d.get_rank() == 1:
        ...     pyc10d.send(x, dst=0)
        ... else:
        ...     sender = pyc10d.recv(x, src=1)
        >>> x
        array([1, 1])
    """
    call("send", locals())


@entry
def recv(
    tensor: object,
    src: int | None = None,
    group: ProcessGroup | None = None,
    tag: int | None = 0,
    group_src: int | None = None,
) -> int:
    """Receives the oldest send with that tag from `src`; None is any. Returns the sender.

    Args:
        tensor: A writable array with the send's dtype and number of elements.
        src: The sender, or None for any. Or pass `group_src`, its rank in `group`.
        group: The group of the two ranks; by default that of all.
        tag: The send's tag, or None for any.

    Raises:
        MismatchError: The send has another dtype or size. `recv_into` takes shorter ones.
        PeerLostError: The sender has died or exited.
        DistTimeoutError: The other end did not come within the group's timeout.

    Example:
        On two ranks:

        >>> rank, x = pyc10d.get_rank(), np.empty(2)
        >>> pyc10d.send(np.ones(2), dst=1 - rank, tag=7)
        >>> pyc10d.recv(x, tag=7) == 1 - rank
        True
    """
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
) -> WorkOrNone:
    """`send` in the background.

    Args:
        tensor: Any array. Leave it alone until the work has completed.
        dst: The receiver. Or pass `group_dst`, its rank in `group`.
        group: The group of the two ranks; by default that of all.
        tag: A number from 0 up, by which the receiver picks the message.

    Returns:
        A `Work`, whose `wait` raises what `send` would.

    Example:
        On two ranks:

        >>> other, x = 1 - pyc10d.get_rank(), np.empty(100_000)
        >>> sending = pyc10d.isend(np.ones(100_000), dst=other)
        >>> sender = pyc10d.recv(x, src=other)
        >>> sending.wait()
        True
    """
    return call("isend", locals())


@entry
def irecv(
    tensor: object,
    src: int | None = None,
    group: ProcessGroup | None = None,
    tag: int | None = 0,
    group_src: int | None = None,
) -> WorkOrNone:
    """`recv` in the background.

    Args:
        tensor: As for `recv`. Leave it alone until the work has completed.
        src: The sender, or None for any. Or pass `group_src`, its rank in `group`.
        group: The group of the two ranks; by default that of all.
        tag: The send's tag, or None for any.

    Returns:
        A `Work`, whose `wait` raises what `recv` would, and whose `status` tells the sender.

    Example:
        On two ranks:

        >>> other, x = 1 - pyc10d.get_rank(), np.empty(2)
        >>> receiving = pyc10d.irecv(x)
        >>> pyc10d.send(np.ones(2), dst=other)
        >>> receiving.status().src == other
        True
    """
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
    """Sends one tensor and receives another side by side, so that a ring of them cannot stall.

    Args:
        send_tensor: Goes to `dst`, with `send_tag`.
        recv_tensor: Comes from `src`, with `recv_tag`. The two arrays may be one.
        dst: The receiver. Or pass `group_dst`, its rank in `group`.
        src: The sender, or None for any. Or pass `group_src`, its rank in `group`.
        group: The group of the ranks; by default that of all.

    Returns:
        The receive's `Status`.

    Raises:
        MismatchError: What arrives has another dtype or size than `recv_tensor`.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        On two ranks:

        >>> rank, size = pyc10d.get_rank(), pyc10d.get_world_size()
        >>> x = np.array([rank])
        >>> status = pyc10d.sendrecv(x, x, dst=(rank + 1) % size, src=(rank - 1) % size)
        >>> x.item() == status.src
        True
    """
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
    """Waits until a receive would find a message, and describes it without receiving it.

    Args:
        src: The sender, or None for any. Or pass `group_src`, its rank in `group`.
        group: The group of the two ranks; by default that of all.
        tag: The send's tag, or None for any.

    Raises:
        PeerLostError: The sender has died or exited.
        DistTimeoutError: The other end did not come within the group's timeout.

    Example:
        On two ranks:

        >>> rank = pyc10d.get_rank()
        >>> pyc10d.send(np.ones(3), dst=1 - rank)
        >>> status = pyc10d.probe()
        >>> x = np.empty(status.size)
        >>> sender = pyc10d.recv(x, status.src, tag=status.tag)
        >>> x
        array([1., 1., 1.])
    """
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
    """Sends a copy of the object, as one message with that tag.

    Args:
        obj: Anything that can be pickled.
        dst: The receiver. Or pass `group_dst`, its rank in `group`.
        group: The group of the two ranks; by default that of all.
        tag: A number from 0 up, by which the receiver picks the message.

    Raises:
        Exception: Whatever pickling or unpickling an object raises.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        On two ranks:

        >>> pyc10d.send_object({"step": 3}, dst=1 - pyc10d.get_rank(), tag=5)
        >>> obj, status = pyc10d.recv_object(tag=None)
        >>> obj, status.tag
        ({'step': 3}, 5)
    """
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
    """Receives what `send_object` sent. Returns the object and its `Status`.

    `send_object` has an example.

    Args:
        src: The sender, or None for any. Or pass `group_src`, its rank in `group`.
        group: The group of the two ranks; by default that of all.
        tag: The send's tag, or None for any.

    Raises:
        MismatchError: The message is an array.
        Exception: Whatever pickling or unpickling an object raises.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.
    """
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
    """Starts all the transfers, or none if one has a bad argument. Returns a work for each.

    Args:
        p2p_op_list: The transfers, each a `P2POp`.

    Raises:
        TypeError: An entry is no `P2POp`, or its tensor is no array.

    Example:
        On two ranks:

        >>> other, halo = 1 - pyc10d.get_rank(), np.empty(2)
        >>> sending = pyc10d.P2POp(pyc10d.isend, np.ones(2), other)
        >>> receiving = pyc10d.P2POp(pyc10d.irecv, halo, other)
        >>> [work.wait() for work in pyc10d.batch_isend_irecv([sending, receiving])]
        [True, True]
        >>> halo
        array([1., 1.])
    """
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
