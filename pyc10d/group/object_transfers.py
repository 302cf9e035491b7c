"""An object as one message, so that it has a tag, can be probed for, and arrives in the background.

A message is the object's pickle, which starts with the byte 0x80. If the object has large arrays,
the message is instead a zero, the number of parts and their lengths, and then the parts. The
receiver's arrays stay in the message's memory.
"""

import struct
from typing import Any

from pyc10d import _pickling
from pyc10d._blocking import short_lock
from pyc10d._native import BUFFER_SELF, Status, entry_for_objects
from pyc10d.group import arguments
from pyc10d.group.communicator import Communicator
from pyc10d.group.work import Work

# Part of the signature, so that an object never passes for an array.
_LABEL = b"object"
_ALIGNMENT = 16  # that of malloc
_TAKING = short_lock()


def _encode(obj: object) -> bytes:
    parts = _pickling.pack_buffers(obj)
    if len(parts) == 1:
        return bytes(parts[0])
    table = struct.pack(f"{len(parts) + 2}q", 0, len(parts), *map(len, parts))
    padded = [(part, bytes(-len(part) % _ALIGNMENT)) for part in (table, *parts)]
    return b"".join([piece for pair in padded for piece in pair])


def _decode(message: Any) -> Any:
    memory = memoryview(message)
    if memory[0]:
        return _pickling.unpack([memory])
    (count,) = struct.unpack_from("q", memory, 8)
    end, parts = 8 * (count + 2), []
    for size in struct.unpack_from(f"{count}q", memory, 16):
        start = end + -end % _ALIGNMENT
        parts.append(memory[start : (end := start + size)])
    return _pickling.unpack(parts)


class _ObjectWork(Work):
    _received: tuple[Any, Status]

    def result(self) -> Any:
        """Waits, and returns the object and its `Status`."""
        status, known = self.status(), vars(self)
        if "_received" not in known:
            with _TAKING:  # the core gives it once, and unpickling may fail
                if "_message" not in known:
                    known["_message"] = self._take_data()
            known.setdefault("_received", (_decode(known["_message"]), status))
        return self._received


def _decode_received(received: tuple[Any, Status]) -> tuple[Any, Status]:
    return _decode(received[0]), received[1]


def _as_object_work(work: Work) -> Work:
    work.__class__ = _ObjectWork
    return work


# The fast paths of the functions below.
send_entry = entry_for_objects("send", _encode, _LABEL, BUFFER_SELF)
isend_entry = entry_for_objects("isend", _encode, _LABEL, BUFFER_SELF)
recv_entry = entry_for_objects("recv_bytes", _decode_received, _LABEL)
irecv_entry = entry_for_objects("irecv_bytes", _as_object_work, _LABEL)


def send(communicator: Communicator, name: str, obj: object, dst: object, tag: object) -> Any:
    """`name` is "send" or "isend"."""
    peer = arguments.rank("dst", dst, communicator.size)
    return communicator.call(
        name, None, _encode(obj), peer, tag=arguments.tag(tag), flags=BUFFER_SELF, label=_LABEL
    )


def receive(communicator: Communicator, src: object, tag: object) -> tuple[Any, Status]:
    peer = arguments.rank_or_any("src", src, communicator.size)
    received = communicator.call(
        "recv_bytes", None, None, peer, tag=arguments.tag_or_any(tag), label=_LABEL
    )
    return _decode_received(received)


def start_receive(communicator: Communicator, src: object, tag: object) -> Work:
    peer = arguments.rank_or_any("src", src, communicator.size)
    work: Work = communicator.call(
        "irecv_bytes", None, None, peer, tag=arguments.tag_or_any(tag), label=_LABEL
    )
    return _as_object_work(work)
