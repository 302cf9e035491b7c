"""Python objects, as calls on bytes: the sizes first, then the pickle, then each large array.

Everything is pickled before the first call and unpickled after the last, so an object that fails
either way leaves no rank in the middle of an exchange.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pyc10d import _pickling
from pyc10d._native import FOR_OBJECTS, Array
from pyc10d._pickling import Bytes
from pyc10d.errors import DistError, MismatchError, PeerLostError
from pyc10d.group import arguments
from pyc10d.group.communicator import Caller, Communicator

Packed = list[Bytes]
# Moves one array of each outgoing object, and fills one of each incoming object.
_Move = Callable[[list[Array], list[Array]], object]

# Negative tags are the library's own. One for each body keeps the sends of two threads apart.
_HEAD_TAG = -1
_body_tags = itertools.count(-16, -1)
_NO_BYTES: Bytes = np.empty(0, np.uint8)


def _head(packed: Packed, most_parts: int = 0) -> Array:
    return np.array([packed[0].size, len(packed), most_parts or len(packed)], np.int64)


def _move_bodies(
    move: _Move, outgoing: Sequence[Packed], heads: Sequence[list[int]], most_parts: int
) -> list[Packed]:
    sizes: Sequence[Any] = [head[:1] for head in heads]
    if most_parts > 1:
        sizes = [np.empty(head[1], np.int64) for head in heads]
        move([np.array([part.size for part in packed], np.int64) for packed in outgoing], sizes)
    incoming = [[np.empty(size, np.uint8) for size in each] for each in sizes]

    def column(objects: Sequence[Packed], index: int) -> list[Array]:
        return [packed[index] if index < len(packed) else _NO_BYTES for packed in objects]

    for index in range(most_parts):
        move(column(outgoing, index), column(incoming, index))
    return incoming


def _fill(object_list: list[Any], packed: Packed, sender: int, receiver: int) -> None:
    received = _pickling.unpack(packed)
    if len(received) != len(object_list):
        raise MismatchError(
            f"rank {sender} sent {len(received)} objects, but the list on rank {receiver} has "
            f"{len(object_list)} places. Give both lists the same length.",
            sorted({sender, receiver}),
        )
    object_list[:] = received


# ---- Collectives ----


def gather_packed(
    communicator: Communicator, call: Caller, own: Packed, root: int | None
) -> list[Packed]:
    """To the root, or with none to all ranks."""
    table = np.empty((communicator.size, 3), np.int64)
    call("all_gather_into_tensor", table, _head(own))
    heads = table.tolist()

    def move(outgoing: list[Array], incoming: list[Array]) -> None:
        call("all_gather" if root is None else "gather", incoming, outgoing[0], root or 0)

    expected = heads if root in (None, communicator.rank) else []
    return _move_bodies(move, [own], expected, max(head[1] for head in heads))


def gather(
    communicator: Communicator, name: str, outputs: Any, obj: object, root: int | None
) -> None:
    """`name` is that of the parameter for the outputs."""
    if root in (None, communicator.rank):
        arguments.destination(name, outputs, communicator.size)
    else:
        arguments.only_at_root(name, outputs)
    own = _pickling.pack(obj)
    received = communicator.run(
        "all_gather", lambda call: gather_packed(communicator, call, own, root), FOR_OBJECTS
    )
    if received:
        outputs[: communicator.size] = map(_pickling.unpack, received)


def broadcast(communicator: Communicator, object_list: list[Any], root: int) -> None:
    arguments.destination("object_list", object_list)
    own = [_pickling.pack(object_list)] if root == communicator.rank else []

    def routine(call: Caller) -> list[Packed]:
        def move(outgoing: list[Array], incoming: list[Array]) -> None:
            call("broadcast", (outgoing or incoming)[0], None, root)

        head = _head(own[0]) if own else np.empty(3, np.int64)
        move([head], [])
        return _move_bodies(move, own, [] if own else [head.tolist()], int(head[2]))

    for packed in communicator.run("broadcast", routine, FOR_OBJECTS):
        _fill(object_list, packed, communicator.names[root], communicator.names[communicator.rank])


def scatter(communicator: Communicator, outputs: list[Any], inputs: object, root: int) -> None:
    if not arguments.destination("scatter_object_output_list", outputs):
        raise ValueError("scatter_object_output_list needs a place for the object; pass [None]")
    objects = []
    if root == communicator.rank:
        listed = arguments.sequence("scatter_object_input_list", inputs, communicator.size)
        objects = list(map(_pickling.pack, listed))

    def routine(call: Caller) -> list[Packed]:
        def move(outgoing: list[Array], incoming: list[Array]) -> None:
            call("scatter", incoming[0], outgoing, root)

        head, most_parts = np.empty(3, np.int64), max(map(len, objects), default=0)
        move([_head(packed, most_parts) for packed in objects], [head])
        return _move_bodies(move, objects, [head.tolist()], int(head[2]))

    outputs[0] = _pickling.unpack(communicator.run("scatter", routine, FOR_OBJECTS)[0])


# ---- Transfers ----


def _transfer_body(
    communicator: Communicator,
    move: _Move,
    outgoing: list[Packed],
    heads: list[list[int]],
    parts: int,
) -> list[Packed]:
    """The head has gone, so the other end would wait for the rest in vain."""
    try:
        return _move_bodies(move, outgoing, heads, parts)
    except Exception as error:
        if not isinstance(error, DistError | MemoryError):  # those break the group anyway
            communicator.abort(PeerLostError, f"{type(error).__name__} in the middle of a call.")
        raise


def send(communicator: Communicator, object_list: object, peer: int) -> None:
    packed = _pickling.pack(list(arguments.sequence("object_list", object_list)))
    tag = next(_body_tags)

    def move(outgoing: list[Array], _: list[Array]) -> None:
        communicator.call("send", None, outgoing[0], peer, tag=tag)

    head = np.array([packed[0].size, len(packed), tag], np.int64)
    communicator.call("send", None, head, peer, tag=_HEAD_TAG)
    _transfer_body(communicator, move, [packed], [], len(packed))


def receive(communicator: Communicator, object_list: list[Any], peer: int | None) -> int:
    arguments.destination("object_list", object_list)
    head = np.empty(3, np.int64)
    sender: int = communicator.call("recv", head, None, peer, tag=_HEAD_TAG)

    def move(_: list[Array], incoming: list[Array]) -> None:
        communicator.call("recv", incoming[0], None, sender, tag=int(head[2]))

    (packed,) = _transfer_body(communicator, move, [], [head.tolist()], int(head[1]))
    _fill(object_list, packed, communicator.names[sender], communicator.names[communicator.rank])
    return sender
