"""A communicator's calls between two ranks.

An object travels as one message that holds its pickle, so it is ordered and probed like a buffer.
The methods' bodies run only for what the fast path leaves to Python.
"""

from typing import Any, NamedTuple

import numpy as np

from pyc10d._native import BUFFER_SELF, IF_READY, SYNCHRONOUS, UNTYPED, Array, mpi
from pyc10d.errors import TruncationError
from pyc10d.group.work import Work
from pyc10d.MPI import messages
from pyc10d.MPI.base import CommBase, integer
from pyc10d.MPI.constants import ANY_SOURCE, ANY_TAG, ERR_RANK, ERR_REQUEST, ERR_TAG, PROC_NULL
from pyc10d.MPI.exceptions import MPIError, translate
from pyc10d.MPI.handles import Handle
from pyc10d.MPI.requests import Request, Status, check_status, pickled, unpickle

LARGEST_TAG = 2**31 - 1


class _Transfer(NamedTuple):
    """One whose arguments have been checked. None stands for any peer, or for any tag."""

    peer: int | None
    tag: int | None
    array: Array | None = None
    receives: int | None = None


def _tag(value: Any) -> int:
    if (tag := integer(value)) > LARGEST_TAG:
        raise OverflowError(f"a tag must be at most {LARGEST_TAG}, not {tag}")
    if tag < 0:
        raise MPIError(ERR_TAG, f"a tag must be 0 or more, not {tag}")
    return tag


class TransfersBase(CommBase):
    def _outgoing(self, buf: Any, dest: int, tag: int) -> _Transfer | None:
        """None for PROC_NULL, as below."""
        if dest == PROC_NULL:
            return None
        peer = self._checked_rank("dest", dest, ERR_RANK)
        return _Transfer(peer, _tag(tag), messages.read(buf, False)[0])

    def _pattern(self, source: int, tag: int) -> _Transfer | None:
        if source == PROC_NULL:
            return None
        peer = None if source == ANY_SOURCE else self._checked_rank("source", source, ERR_RANK)
        return _Transfer(peer, None if tag == ANY_TAG else _tag(tag), None, mpi.OBJECT)

    def _incoming(self, buf: Any, source: int, tag: int) -> _Transfer | None:
        if (pattern := self._pattern(source, tag)) is None:
            return None
        array, datatype = messages.read(buf, True)
        return pattern._replace(array=array, receives=datatype._layout.code)

    def _send(self, send: _Transfer | None, name: str = "send", flags: int = BUFFER_SELF) -> Any:
        if send is None:
            return None
        return self._core.call(name, None, send.array, send.peer, tag=send.tag, flags=flags)

    def _start_send(self, send: _Transfer | None, flags: int = BUFFER_SELF) -> Request:
        return Request._started(self._send(send, "isend", flags))

    def _start_receive(self, receive: _Transfer | None) -> Request:
        if receive is None:
            return Request._started(None)
        name = "irecv_bytes" if receive.array is None else "irecv_into"
        work: Work = self._core.call(
            name, receive.array, None, receive.peer, tag=receive.tag, flags=UNTYPED
        )
        return Request._started(work, receive.receives)

    def _exchange(
        self, send: _Transfer | None, receive: _Transfer | None, status: Status | None
    ) -> Any:
        check_status(status)
        if send and receive and np.may_share_memory(send.array, receive.array):
            send = send._replace(array=np.array(send.array))
        request = self._start_receive(receive)
        try:
            self._send(send)
        except BaseException:  # or the receive would write to memory that is the caller's again
            work = request._target
            if isinstance(work, Work) and not work._cancel() and not work.is_completed():
                work._interrupt()
            raise
        return request._finish(status)

    def _probe(self, name: str, source: int, tag: int, status: Status | None) -> bool:
        check_status(status)
        if (pattern := self._pattern(source, tag)) is None:
            return Request._started(None).Wait(status)
        found = self._core.call(name, None, None, pattern.peer, tag=pattern.tag)
        if found is not None and status is not None:
            status._set(found.group_src, found.tag, found.nbytes)
        return found is not None

    def _match(self, source: int, tag: int, status: Status | None, flags: int) -> Any:
        check_status(status)
        if (pattern := self._pattern(source, tag)) is None:
            matched = _FROM_PROC_NULL
        elif found := self._core.call(
            "recv_bytes", None, None, pattern.peer, tag=pattern.tag, flags=UNTYPED | flags
        ):
            matched = _Matched(memoryview(found[0] or b""), found[1].group_src, found[1].tag)
        else:
            return None
        matched.describe(status)
        return Message._of(matched)

    # ---- Buffers ----

    @mpi.method(form=mpi.SENDS)
    def Send(self, buf: Any, dest: int, tag: int = 0) -> None:
        self._send(self._outgoing(buf, dest, tag))

    @mpi.method(form=mpi.SENDS | mpi.BACKGROUND)
    def Isend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return self._start_send(self._outgoing(buf, dest, tag))

    Rsend, Irsend = Send, Isend

    @mpi.method()
    def Ssend(self, buf: Any, dest: int, tag: int = 0) -> None:
        self.Issend(buf, dest, tag).Wait()

    @mpi.method()
    def Issend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return self._start_send(self._outgoing(buf, dest, tag), SYNCHRONOUS)

    @mpi.method(form=mpi.RECEIVES)
    def Recv(
        self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> None:
        self._exchange(None, self._incoming(buf, source, tag), status)

    @mpi.method(form=mpi.RECEIVES | mpi.BACKGROUND)
    def Irecv(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        return self._start_receive(self._incoming(buf, source, tag))

    @mpi.method(form=mpi.SENDS | mpi.RECEIVES)
    def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        send = self._outgoing(sendbuf, dest, sendtag)
        self._exchange(send, self._incoming(recvbuf, source, recvtag), status)

    @mpi.method(form=mpi.SENDS | mpi.RECEIVES)
    def Sendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        send = self._outgoing(buf, dest, sendtag)
        self._exchange(send, self._incoming(buf, source, recvtag), status)

    @mpi.method()
    def Probe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        return self._probe("probe", source, tag, status)

    @mpi.method()
    def Iprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        return self._probe("iprobe", source, tag, status)

    @mpi.method()
    def Mprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> "Message":
        message: Message = self._match(source, tag, status, 0)
        return message

    @mpi.method()
    def Improbe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> "Message | None":
        message: Message | None = self._match(source, tag, status, IF_READY)
        return message

    # ---- Objects. A receive takes any size, so it has no use for a buffer. ----

    probe, iprobe, mprobe, improbe = Probe, Iprobe, Mprobe, Improbe

    @mpi.method(form=mpi.SENDS | mpi.OBJECTS)
    def send(self, obj: Any, dest: int, tag: int = 0) -> None:
        self._send(self._outgoing(pickled(obj), dest, tag))

    @mpi.method(form=mpi.SENDS | mpi.OBJECTS | mpi.BACKGROUND)
    def isend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return self._start_send(self._outgoing(pickled(obj), dest, tag))

    def ssend(self, obj: Any, dest: int, tag: int = 0) -> None:
        self.Ssend(pickled(obj), dest, tag)

    def issend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return self.Issend(pickled(obj), dest, tag)

    @mpi.method(form=mpi.RECEIVES | mpi.OBJECTS)
    def recv(
        self,
        buf: Any = None,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        return self._exchange(None, self._pattern(source, tag), status)

    @mpi.method(form=mpi.RECEIVES | mpi.OBJECTS | mpi.BACKGROUND)
    def irecv(self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        return self._start_receive(self._pattern(source, tag))

    @mpi.method(form=mpi.SENDS | mpi.RECEIVES | mpi.OBJECTS)
    def sendrecv(
        self,
        sendobj: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        send = self._outgoing(pickled(sendobj), dest, sendtag)
        return self._exchange(send, self._pattern(source, recvtag), status)


class _Matched(NamedTuple):
    data: Any
    source: int
    tag: int

    def describe(self, status: Status | None) -> None:
        check_status(status)
        if status is not None:
            status._set(self.source, self.tag, len(self.data))


class Message(Handle):
    """What a matched probe has taken out of the queue, for one receive."""

    Probe = probe = staticmethod(TransfersBase.Mprobe)
    Iprobe = iprobe = staticmethod(TransfersBase.Improbe)

    def _take(self) -> _Matched:
        if not self:
            raise MPIError(ERR_REQUEST, "the message is null, or has been received")
        matched: _Matched = self._target
        if self is not MESSAGE_NO_PROC:
            self._target = None
        return matched

    def Recv(self, buf: Any, status: Status | None = None) -> None:
        self.Irecv(buf).Wait(status)

    def Irecv(self, buf: Any) -> Request:
        is_empty = self == MESSAGE_NO_PROC
        room = messages.read(bytearray() if is_empty else buf, True)[0].view(np.uint8)
        data, source, tag = self._take()
        if len(data) > room.size:
            error = TruncationError(f"{len(data)} bytes do not fit a buffer of {room.size}")
            translate(error)
            raise error
        room[: len(data)] = np.frombuffer(data, np.uint8)
        return Request._of((source, tag, len(data)))

    def recv(self, status: Status | None = None) -> Any:
        (matched := self._take()).describe(status)
        return unpickle(matched.data)

    def irecv(self) -> Request:
        data, source, tag = self._take()
        return _Received((source, tag, len(data)), unpickle(data))


class _Received(Request):
    def __init__(self, description: tuple[int, ...], obj: object) -> None:
        super().__init__()
        self._target, self._object = description, obj

    def _finish(self, status: Status | None) -> Any:
        super()._finish(status)
        obj, self._object = self._object, None
        return obj


_FROM_PROC_NULL = _Matched(b"", PROC_NULL, ANY_TAG)
MESSAGE_NULL = Message()
MESSAGE_NO_PROC = Message._of(_FROM_PROC_NULL)
