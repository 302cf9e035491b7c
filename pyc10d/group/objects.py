"""Collectives on Python objects, and transfers of lists of them.

Everything is pickled before the call and unpickled after it, so an object that fails either way
leaves no rank in the middle of an exchange.
"""

import itertools
import struct
from typing import Any

from pyc10d._native import COLLECTIVES, UNTYPED, move_objects
from pyc10d._pickling import pack_buffers, unpack
from pyc10d.errors import DistError, MismatchError, PeerLostError
from pyc10d.group import arguments
from pyc10d.group.communicator import Communicator

_ALL_GATHER, _GATHER, _BROADCAST, _SCATTER = (
    COLLECTIVES[name] for name in ("all_gather", "gather", "broadcast", "scatter")
)

# Negative tags are the library's own. One for each body keeps the sends of two threads apart.
_HEAD_TAG = -1
_body_tags = itertools.count(-16, -1)
# Goes in place of a pickle with large arrays: a zero, which no pickle starts with, the number of
# parts that follow, and their tag.
_HEAD = struct.Struct("qqq")


def _fill(
    communicator: Communicator, object_list: list[Any], parts: list[Any], source: int
) -> None:
    received = unpack(parts)
    if len(received) != len(object_list):
        sender, receiver = communicator.names[source], communicator.names[communicator.rank]
        raise MismatchError(
            f"rank {sender} sent {len(received)} objects, but the list on rank {receiver} has "
            f"{len(object_list)} places. Give both lists the same length.",
            sorted({sender, receiver}),
        )
    object_list[:] = received


# ---- Collectives ----


def gather(
    communicator: Communicator, name: str, outputs: Any, obj: object, root: int | None
) -> None:
    """To the root, or with none to all ranks. `name` is that of the parameter for the outputs."""
    if root is None or root == communicator.rank:
        arguments.destination(name, outputs, communicator.size)
    else:
        arguments.only_at_root(name, outputs)
    collective = _ALL_GATHER if root is None else _GATHER
    if received := move_objects(communicator.address, collective, root or 0, [pack_buffers(obj)]):
        outputs[: communicator.size] = map(unpack, received)


def broadcast(communicator: Communicator, object_list: list[Any], root: int) -> None:
    arguments.destination("object_list", object_list)
    outgoing = [pack_buffers(object_list)] if root == communicator.rank else []
    for parts in move_objects(communicator.address, _BROADCAST, root, outgoing):
        _fill(communicator, object_list, parts, root)


def scatter(communicator: Communicator, outputs: list[Any], inputs: object, root: int) -> None:
    if not arguments.destination("scatter_object_output_list", outputs):
        raise ValueError("scatter_object_output_list needs a place for the object; pass [None]")
    outgoing = []
    if root == communicator.rank:
        listed = arguments.sequence("scatter_object_input_list", inputs, communicator.size)
        outgoing = list(map(pack_buffers, listed))
    outputs[0] = unpack(move_objects(communicator.address, _SCATTER, root, outgoing)[0])


# ---- Transfers. Large arrays go from their own memory, each as a message. ----


def _give_up_body(communicator: Communicator, error: Exception) -> None:
    """The head has gone, so the other end would wait for the rest in vain."""
    if not isinstance(error, DistError | MemoryError):  # those break the group anyway
        communicator.abort(PeerLostError, f"{type(error).__name__} in the middle of a call.")


def send(communicator: Communicator, object_list: object, peer: int) -> None:
    parts = pack_buffers(list(arguments.sequence("object_list", object_list)))
    if len(parts) == 1:
        communicator.call("send", None, parts[0], peer, tag=_HEAD_TAG)
        return
    tag = next(_body_tags)
    communicator.call("send", None, _HEAD.pack(0, len(parts), tag), peer, tag=_HEAD_TAG)
    try:
        for part in parts:
            communicator.call("send", None, part, peer, tag=tag)
    except Exception as error:
        _give_up_body(communicator, error)
        raise


def receive(communicator: Communicator, object_list: list[Any], peer: int | None) -> int:
    arguments.destination("object_list", object_list)
    head, status = communicator.call("recv_bytes", None, None, peer, tag=_HEAD_TAG, flags=UNTYPED)
    sender: int = status.group_src
    parts = [head]
    if not memoryview(head)[0]:
        try:
            _, count, tag = _HEAD.unpack(head)
            parts = [
                communicator.call("recv_bytes", None, None, sender, tag=tag, flags=UNTYPED)[0]
                for _ in range(count)
            ]
        except Exception as error:
            _give_up_body(communicator, error)
            raise
    _fill(communicator, object_list, parts, sender)
    return sender
