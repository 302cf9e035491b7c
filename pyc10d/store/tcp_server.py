"""The thread that keeps a TCPStore's table. It never blocks on any one client."""

import contextlib
import itertools
import os
import selectors
import socket
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Sequence

from pyc10d._net.doorway import Doorway
from pyc10d._timeouts import SIGNAL_CHECK_S
from pyc10d.errors import DistStoreError
from pyc10d.store import lifetime, limits, messages
from pyc10d.store.messages import Code, Message
from pyc10d.store.table import Call, Need, Table

_READ_BYTES = 1 << 18
_PARTS_A_SEND = 512
_OUT_OF_DESCRIPTORS_PAUSE_S = 0.01


class _Guest:
    """Has one request under way. It is not read while its reply is, so nothing piles up."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.parser = messages.Parser()
        self.waiting: Call | None = None
        self.unsent: deque[memoryview] = deque()


class Server:
    def __init__(self, listener: socket.socket, key: bytes) -> None:
        self.address: tuple[str, int] = listener.getsockname()[:2]
        self.is_running = True
        self._identity = os.urandom(16)
        self._table = Table()
        self._guests: dict[socket.socket, _Guest] = {}
        self._waiters: dict[tuple[Need, bytes], OrderedDict[_Guest, None]] = {}
        self._joined, self._somebody_joined = 0, threading.Event()
        self._selector = selectors.EpollSelector()
        self._doorway = Doorway(listener, key, self._selector, messages.greeting)
        self._stop_sender, self._stop_receiver = socket.socketpair()
        self._selector.register(self._stop_receiver, selectors.EVENT_READ)
        lifetime.watch_forks(self)
        self._thread = threading.Thread(target=self._serve, name="pyc10d-store", daemon=True)
        self._thread.start()

    def wait_for_users(self, count: int, deadline: float) -> int:
        """Returns how many have joined, once they are `count` or the deadline has passed."""
        while self._joined < count and (left_s := deadline - time.monotonic()) > 0:
            self._somebody_joined.wait(min(left_s, SIGNAL_CHECK_S))
            self._somebody_joined.clear()
        return self._joined

    def stop(self) -> None:
        if self.is_running:
            self.is_running = False
            with contextlib.suppress(OSError):  # the thread may have seen the flag and gone
                self._stop_sender.send(b"\0", socket.MSG_NOSIGNAL)
            # The garbage collector may call this on any thread.
            if threading.current_thread() is not self._thread:
                self._thread.join()

    def after_fork(self) -> None:
        self._release()

    def _release(self) -> None:
        """Only closes, for a forked child shares the parent's epoll set."""
        self.is_running = False
        if self._selector.get_map() is not None:
            self._doorway.close(keeping=set())
        self._stop_sender.close()
        self._table, self._guests, self._waiters = Table(), {}, {}

    def _serve(self) -> None:
        try:
            while self.is_running:
                self._serve_ready(None)
            self._selector.unregister(self._stop_receiver)
            deadline = time.monotonic() + limits.GRACE_S
            while self._owes_replies() and (left_s := deadline - time.monotonic()) > 0:
                self._serve_ready(left_s)
        finally:
            self._stop_receiver.close()
            self._release()

    def _owes_replies(self) -> bool:
        return any(guest.unsent for guest in self._guests.values())

    def _serve_ready(self, timeout_s: float | None) -> None:
        for event, _ in self._selector.select(timeout_s):
            connection = event.fileobj
            assert isinstance(connection, socket.socket)
            try:
                if connection is self._stop_receiver or not self._doorway.attend(connection):
                    continue
            except OSError:
                time.sleep(_OUT_OF_DESCRIPTORS_PAUSE_S)  # the newcomer stays in the backlog
                continue
            if (guest := self._guests.get(connection)) is None:
                guest = self._guests[connection] = _Guest(connection)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if guest.unsent:
                self._send(guest)
            elif request := self._receive(guest):
                self._handle(guest, request)

    def _receive(self, guest: _Guest) -> Message | None:
        try:
            if part := guest.connection.recv(min(guest.parser.wanted, _READ_BYTES)):
                return guest.parser.feed(part)
        except BlockingIOError:
            return None
        except (OSError, ValueError):
            pass
        self._drop(guest)
        return None

    def _handle(self, guest: _Guest, request: Message) -> None:
        if request.code is Code.GIVE_UP:
            # If the reply has crossed this on the way, that one counts. So no popped value is lost.
            if call := self._stop_waiting(guest):
                self._reply(guest, self._table.give_up(call))
        elif guest.waiting:
            self._drop(guest)
        elif request.code in (Code.JOIN, Code.IDENTIFY):
            self._reply(guest, Message(Code.DONE, values=[self._identity]))
            if request.code is Code.JOIN:
                self._joined += 1
                self._somebody_joined.set()
        else:
            changes = self._table.changes
            self._attempt(guest, Call(request))
            if self._table.changes != changes:
                self._wake(request.keys)

    def _attempt(self, guest: _Guest, call: Call) -> None:
        try:
            reply = self._table.attempt(call)
        except (ValueError, DistStoreError) as refusal:
            code = Code.INVALID if isinstance(refusal, ValueError) else Code.FULL
            reply = Message(code, values=[str(refusal).encode()])
        if reply is None:
            guest.waiting = call
            self._waiters.setdefault(call.awaited, OrderedDict())[guest] = None
        else:
            self._reply(guest, reply)

    def _wake(self, keys: Sequence[bytes]) -> None:
        for key, need in itertools.product(keys if self._waiters else (), Need):
            while (waiters := self._waiters.get((need, key))) and self._table.has(need, key):
                guest = next(iter(waiters))
                if call := self._stop_waiting(guest):
                    self._attempt(guest, call)

    def _stop_waiting(self, guest: _Guest) -> Call | None:
        call, guest.waiting = guest.waiting, None
        if call is not None:
            del self._waiters[call.awaited][guest]
            if not self._waiters[call.awaited]:
                del self._waiters[call.awaited]
        return call

    def _reply(self, guest: _Guest, reply: Message) -> None:
        guest.unsent.extend(map(memoryview, reply.parts()))
        self._send(guest)

    def _send(self, guest: _Guest) -> None:
        parts = list(itertools.islice(guest.unsent, _PARTS_A_SEND))
        try:
            sent = guest.connection.sendmsg(parts, (), socket.MSG_NOSIGNAL)
        except BlockingIOError:
            sent = 0
        except OSError:
            self._drop(guest)
            return
        while guest.unsent and sent >= len(guest.unsent[0]):
            sent -= len(guest.unsent.popleft())
        if guest.unsent:
            guest.unsent[0] = guest.unsent[0][sent:]
        awaited = selectors.EVENT_WRITE if guest.unsent else selectors.EVENT_READ
        self._selector.modify(guest.connection, awaited)

    def _drop(self, guest: _Guest) -> None:
        self._stop_waiting(guest)
        del self._guests[guest.connection]
        self._doorway.drop(guest.connection)
