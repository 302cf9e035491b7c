"""Python objects, as calls on bytes: the sizes first, then the pickle, then each large array.

Everything is pickled before the first call and unpickled after the last, so an object that fails
either way leaves no rank in the middle of an exchange.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pyc10d import _pickling
from pyc10d._native import FOR_OBJECTS, Array, Call, Group, Mail
from pyc10d._pickling import Bytes
from pyc10d.errors import MismatchError
from pyc10d.group import calls
from pyc10d.group.calls import Seat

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
    move: _Move, outgoing: Sequence[Packed], heads: Sequence[Array], most_parts: int
) -> list[Packed]:
    sizes = [np.full(head[1], head[0], np.int64) for head in heads]
    if most_parts > 1:
        move([np.array([part.size for part in packed], np.int64) for packed in outgoing], sizes)
    incoming = [[np.empty(size, np.uint8) for size in each] for each in sizes]

    def column(objects: Sequence[Packed], index: int) -> list[Array]:
        return [packed[index] if index < len(packed) else _NO_BYTES for packed in objects]

    for index in range(most_parts):
        move(column(outgoing, index), column(incoming, index))
    return incoming


def _run(core: Group, call: Call) -> None:
    call.struct.intent = FOR_OBJECTS
    core.run(call)


def gather(core: Group, seat: Seat, own: Packed, root: int | None) -> list[Packed]:
    """To the root, or with none to all ranks."""
    heads = np.empty((seat.size, 3), np.int64)
    _run(core, calls.all_gather_single(seat, heads, _head(own)))

    def move(outgoing: list[Array], incoming: list[Array]) -> None:
        if root is None:
            _run(core, calls.all_gather(seat, incoming, outgoing[0]))
        else:
            _run(core, calls.gather(seat, outgoing[0], incoming, root))

    expected = list(heads) if root in (None, seat.rank) else []
    return _move_bodies(move, [own], expected, int(heads[:, 1].max()))


def broadcast(core: Group, seat: Seat, own: Packed | None, root: int) -> list[Packed]:
    head = np.empty(3, np.int64) if own is None else _head(own)
    _run(core, calls.broadcast(seat, head, root))

    def move(outgoing: list[Array], incoming: list[Array]) -> None:
        _run(core, calls.broadcast(seat, (outgoing or incoming)[0], root))

    return _move_bodies(move, [own] if own else [], [] if own else [head], int(head[2]))


def scatter(core: Group, seat: Seat, objects: list[Packed], root: int) -> list[Packed]:
    def move(outgoing: list[Array], incoming: list[Array]) -> None:
        _run(core, calls.scatter(seat, incoming[0], outgoing, root))

    head, most_parts = np.empty(3, np.int64), max(map(len, objects), default=0)
    move([_head(packed, most_parts) for packed in objects], [head])
    return _move_bodies(move, objects, [head], int(head[2]))


def send(core: Group, packed: Packed, peer: int) -> None:
    tag = next(_body_tags)

    def move(outgoing: list[Array], _: list[Array]) -> None:
        core.transfer(Mail(outgoing[0], True, peer, tag))

    core.transfer(
        Mail(np.array([packed[0].size, len(packed), tag], np.int64), True, peer, _HEAD_TAG)
    )
    _move_bodies(move, [packed], [], len(packed))


def receive(core: Group, peer: int) -> tuple[int, Packed]:
    head = np.empty(3, np.int64)
    sender = core.transfer(Mail(head, False, peer, _HEAD_TAG))

    def move(_: list[Array], incoming: list[Array]) -> None:
        core.transfer(Mail(incoming[0], False, sender, int(head[2])))

    return sender, _move_bodies(move, [], [head], int(head[1]))[0]


def fill(object_list: list[Any], packed: Packed, sender: int, receiver: int) -> None:
    received = _pickling.unpack(packed)
    if len(received) != len(object_list):
        raise MismatchError(
            f"rank {sender} sent {len(received)} objects, but the list on rank {receiver} has "
            f"{len(object_list)} places. Give both lists the same length.",
            sorted({sender, receiver}),
        )
    object_list[:] = received
