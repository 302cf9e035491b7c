"""Python objects, as calls on bytes. A head of fixed length goes first, and holds a small object
whole. A larger one follows it: its pickle, and then each large array.

Everything is pickled before the first call and unpickled after the last, so an object that fails
either way leaves no rank in the middle of an exchange.
"""

import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pyc10d import _pickling
from pyc10d._native import FOR_OBJECTS, Array
from pyc10d.errors import DistError, MismatchError, PeerLostError
from pyc10d.group import arguments
from pyc10d.group.communicator import Caller, Communicator

Packed = list[Any]  # buffers: the pickle, and then the large arrays
# Moves one array of each outgoing object, and fills one of each incoming object.
_Move = Callable[[list[Array], list[Array]], object]

# Negative tags are the library's own. One for each body keeps the sends of two threads apart.
_HEAD_TAG = -1
_body_tags = itertools.count(-16, -1)
_BYTE = np.dtype(np.uint8)
_NO_BYTES = np.empty(0, _BYTE)

# A head starts with the pickle's length, the number of parts that follow the head, and either the
# most parts that follow for any rank or the tag that they have.
_SIZES = struct.Struct("qqq")
_HEAD_BYTES = 512
_ALL_HEADS_BYTES = 8192  # that one call carries, down to:
_SHORTEST_HEAD_BYTES = 64


def _head_bytes(communicator: Communicator) -> int:
    return max(min(_ALL_HEADS_BYTES // communicator.size, _HEAD_BYTES), _SHORTEST_HEAD_BYTES)


def _body(packed: Packed, head_bytes: int) -> Packed:
    """What does not fit the head."""
    return [] if len(packed) == 1 and len(packed[0]) + _SIZES.size <= head_bytes else packed


def _head(packed: Packed, body: Packed, last: int, head_bytes: int) -> Array:
    start = _SIZES.pack(len(packed[0]), len(body), last)
    return np.frombuffer((start if body else start + packed[0]).ljust(head_bytes), _BYTE)


def _read_head(heads: bytes, start: int = 0) -> tuple[Packed, int, int, int]:
    """The object if the head holds it, and then the three numbers."""
    size, parts, last = _SIZES.unpack_from(heads, start)
    start += _SIZES.size
    return [] if parts else [heads[start : start + size]], size, parts, last


def _move_bodies(
    move: _Move, outgoing: Sequence[Packed], heads: Sequence[tuple[Any, ...]], most_parts: int
) -> list[Packed]:
    """Returns the object of each incoming head."""
    outgoing = [[np.frombuffer(part, _BYTE) for part in body] for body in outgoing]
    sizes: Sequence[Any] = [[size] * parts for _, size, parts, _ in heads]
    if most_parts > 1:
        sizes = [np.empty(len(each), np.int64) for each in sizes]
        move([np.array([part.size for part in body], np.int64) for body in outgoing], sizes)
    incoming = [[np.empty(size, _BYTE) for size in each] for each in sizes]

    def column(bodies: Sequence[Packed], index: int) -> list[Array]:
        return [body[index] if index < len(body) else _NO_BYTES for body in bodies]

    for index in range(most_parts):
        move(column(outgoing, index), column(incoming, index))
    return [head[0] or body for head, body in zip(heads, incoming, strict=True)]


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
    head_bytes = _head_bytes(communicator)
    body, table = _body(own, head_bytes), np.empty(communicator.size * head_bytes, _BYTE)
    label = b"" if root is None else b"%d" % communicator.names[root]  # or it goes unchecked
    call("all_gather_into_tensor", table, _head(own, body, 0, head_bytes), label=label)
    content = table.tobytes()
    heads = [_read_head(content, start) for start in range(0, len(content), head_bytes)]
    most_parts = max([head[2] for head in heads])
    if root is not None and root != communicator.rank:
        heads = []
    if not most_parts:
        return [head[0] for head in heads]

    def move(outgoing: list[Array], incoming: list[Array]) -> None:
        call("all_gather" if root is None else "gather", incoming, outgoing[0], root or 0)

    return _move_bodies(move, [body], heads, most_parts)


def gather(
    communicator: Communicator, name: str, outputs: Any, obj: object, root: int | None
) -> None:
    """`name` is that of the parameter for the outputs."""
    if root in (None, communicator.rank):
        arguments.destination(name, outputs, communicator.size)
    else:
        arguments.only_at_root(name, outputs)
    own = _pickling.pack_buffers(obj)
    received = communicator.run(
        "all_gather", lambda call: gather_packed(communicator, call, own, root), FOR_OBJECTS
    )
    if received:
        outputs[: communicator.size] = map(_pickling.unpack, received)


def broadcast(communicator: Communicator, object_list: list[Any], root: int) -> None:
    arguments.destination("object_list", object_list)
    own = _pickling.pack_buffers(object_list) if root == communicator.rank else []

    def routine(call: Caller) -> list[Packed]:
        def move(outgoing: list[Array], incoming: list[Array]) -> None:
            call("broadcast", (outgoing or incoming)[0], None, root)

        if own:
            body = _body(own, _HEAD_BYTES)
            call("broadcast", _head(own, body, 0, _HEAD_BYTES), None, root)
            return _move_bodies(move, [body], [], len(body)) if body else []
        call("broadcast", content := np.empty(_HEAD_BYTES, _BYTE), None, root)
        head = _read_head(content.tobytes())
        return _move_bodies(move, [], [head], head[2]) if head[2] else [head[0]]

    for packed in communicator.run("broadcast", routine, FOR_OBJECTS):
        _fill(object_list, packed, communicator.names[root], communicator.names[communicator.rank])


def scatter(communicator: Communicator, outputs: list[Any], inputs: object, root: int) -> None:
    if not arguments.destination("scatter_object_output_list", outputs):
        raise ValueError("scatter_object_output_list needs a place for the object; pass [None]")
    objects = []
    if root == communicator.rank:
        listed = arguments.sequence("scatter_object_input_list", inputs, communicator.size)
        objects = list(map(_pickling.pack_buffers, listed))

    def routine(call: Caller) -> list[Packed]:
        def move(outgoing: list[Array], incoming: list[Array]) -> None:
            call("scatter", incoming[0], outgoing, root)

        head_bytes = _head_bytes(communicator)
        bodies = [_body(packed, head_bytes) for packed in objects]
        content, most_parts = np.empty(head_bytes, _BYTE), max(map(len, bodies), default=0)
        pairs = zip(objects, bodies, strict=True)
        move([_head(packed, body, most_parts, head_bytes) for packed, body in pairs], [content])
        head = _read_head(content.tobytes())
        return _move_bodies(move, bodies, [head], head[3]) if head[3] else [head[0]]

    outputs[0] = _pickling.unpack(communicator.run("scatter", routine, FOR_OBJECTS)[0])


# ---- Transfers ----


def _transfer_body(
    communicator: Communicator,
    move: _Move,
    outgoing: list[Packed],
    heads: list[tuple[Any, ...]],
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
    packed = _pickling.pack_buffers(list(arguments.sequence("object_list", object_list)))
    tag = next(_body_tags)

    def move(outgoing: list[Array], _: list[Array]) -> None:
        communicator.call("send", None, outgoing[0], peer, tag=tag)

    body = _body(packed, _HEAD_BYTES)
    communicator.call("send", None, _head(packed, body, tag, _HEAD_BYTES), peer, tag=_HEAD_TAG)
    if body:
        _transfer_body(communicator, move, [body], [], len(body))


def receive(communicator: Communicator, object_list: list[Any], peer: int | None) -> int:
    arguments.destination("object_list", object_list)
    content = np.empty(_HEAD_BYTES, _BYTE)
    sender: int = communicator.call("recv", content, None, peer, tag=_HEAD_TAG)
    head = packed, _, parts, tag = _read_head(content.tobytes())

    def move(_: list[Array], incoming: list[Array]) -> None:
        communicator.call("recv", incoming[0], None, sender, tag=tag)

    if parts:
        (packed,) = _transfer_body(communicator, move, [], [head], parts)
    _fill(object_list, packed, communicator.names[sender], communicator.names[communicator.rank])
    return sender
