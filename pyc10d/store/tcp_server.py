"""The thread that keeps a TCPStore's table. It never blocks on any one client."""

import contextlib
import itertools
import math
import os
import selectors
import socket
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Sequence

from pyc10d._net import keys
from pyc10d._net.doorway import Doorway
from pyc10d._net.stall_log import StallLog
from pyc10d._timeouts import backoff
from pyc10d.errors import DistBackendError, DistStoreError, StoreTimeoutError
from pyc10d.store import lifetime, limits, messages, reentry
from pyc10d.store.messages import Code, Message
from pyc10d.store.table import Call, Need, Table

_READ_BYTES = 1 << 18
_PARTS_A_SEND = 512
_SHORTAGE_PAUSE_S = 0.01
_OUT_OF_MEMORY = Message(
    Code.FULL,
    values=[b"the store's server ran out of memory in this call. Send less, or delete some keys."],
)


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
        self._joined = 0
        self._may_owe_wakeups = False
        self._scratch = memoryview(bytearray(_READ_BYTES))
        self._selector = selectors.EpollSelector()
        self._doorway = Doorway(listener, key, self._selector, messages.greeting)
        self._stop_sender, self._stop_receiver = socket.socketpair()
        self._selector.register(self._stop_receiver, selectors.EVENT_READ)
        lifetime.watch_forks(self)
        self._thread = threading.Thread(target=self._serve, name="pyc10d-store", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as problem:
            self._release()
            raise DistBackendError(
                f"a TCPStore cannot start its server's thread ({problem}). Raise ulimit -u, or "
                "free some memory."
            ) from None
        except BaseException:
            self.stop()
            raise

    def wait_for_users(self, count: int, name: str, timeout_s: float) -> None:
        """Polls, so that the server never needs a lock that the caller's signal handler holds."""
        stall_log = StallLog()
        for _ in backoff(time.monotonic() + timeout_s):
            if self._joined >= count:
                return
            stall_log.check(f"for more users, {self._describe_users(count, name)}")
        raise StoreTimeoutError(
            f"timed out after {timeout_s:g} s {self._describe_users(count, name)} Check that all "
            "were started and hold the job's key, or pass wait_for_workers=False."
        )

    def _describe_users(self, count: int, name: str) -> str:
        denied = self._doorway.denied
        failures = f" {keys.describe_failures(denied)}" if denied else ""
        return f"with {self._joined} of {count} processes at {name}.{failures}"

    def stop(self) -> None:
        """If Ctrl-C cuts this short, the next call of it does the rest."""
        self.is_running = False
        with contextlib.suppress(OSError):  # the thread may have gone
            self._stop_sender.send(b"\0", socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
        # The garbage collector may call this on any thread, and a signal handler within the join.
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            reentry.when_unlocked(self._await_release)

    def _await_release(self) -> None:
        for _ in backoff(first_s=0.0001):
            if not self._thread.is_alive():
                return

    def after_fork(self) -> None:
        self._release()

    def _release(self) -> None:
        """Only closes, for a forked child shares the parent's epoll set."""
        self.is_running = False
        if self._selector.get_map() is not None:
            self._doorway.close(keeping=set())
        self._stop_sender.close()
        self._stop_receiver.close()
        self._table, self._guests, self._waiters = Table(), {}, {}

    def _serve(self) -> None:
        reentry.mark_server_thread()
        try:
            while self.is_running:
                self._serve_ready(math.inf)
            self._selector.unregister(self._stop_receiver)
            deadline = time.monotonic() + limits.GRACE_S
            while self._owes_replies() and (left_s := deadline - time.monotonic()) > 0:
                self._serve_ready(left_s)
        finally:
            self._release()

    def _owes_replies(self) -> bool:
        return any(guest.unsent for guest in self._guests.values())

    def _serve_ready(self, timeout_s: float) -> None:
        """A shortage of memory or descriptors costs at most the connection that met it."""
        try:
            if self._may_owe_wakeups:
                self._wake([key for _, key in self._waiters])
                self._may_owe_wakeups = False
            for connection in self._doorway.select(timeout_s):
                if connection is not self._stop_receiver and self._attend(connection):
                    self._serve_guest(connection)
        except (MemoryError, OSError):
            self._may_owe_wakeups = True
            time.sleep(_SHORTAGE_PAUSE_S)

    def _attend(self, connection: socket.socket) -> bool:
        try:
            return self._doorway.attend(connection)
        except (MemoryError, OSError):
            time.sleep(_SHORTAGE_PAUSE_S)  # the newcomer stays in the backlog
            return False

    def _serve_guest(self, connection: socket.socket) -> None:
        guest = self._guests.get(connection)
        try:
            if guest is None:
                guest = self._guests[connection] = _Guest(connection)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if guest.unsent:
                self._send(guest)
            elif request := self._receive(guest):
                self._handle(guest, request)
        except (MemoryError, OSError):
            if guest is not None:
                self._drop(guest)
            raise

    def _receive(self, guest: _Guest) -> Message | None:
        try:
            if count := guest.connection.recv_into(self._scratch[: guest.parser.wanted]):
                return self._parse(guest, self._scratch[:count])
        except BlockingIOError:
            return None
        except (OSError, ValueError):
            pass
        self._drop(guest)
        return None

    def _parse(self, guest: _Guest, part: memoryview) -> Message | None:
        try:
            return guest.parser.feed(part)
        except MemoryError:
            if guest.waiting or not guest.parser.is_between_messages:
                raise
        self._reply(guest, _OUT_OF_MEMORY)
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
        except MemoryError:
            reply = _OUT_OF_MEMORY
        if reply is None:
            guest.waiting = call
            self._waiters.setdefault(call.awaited, OrderedDict())[guest] = None
        else:
            self._reply(guest, reply)

    def _wake(self, keys: Sequence[bytes]) -> None:
        for key, need in itertools.product(keys if self._waiters else (), Need):
            while (waiters := self._waiters.get((need, key))) and self._table.has(need, key):
                guest = next(iter(waiters))
                try:
                    if call := self._stop_waiting(guest):
                        self._attempt(guest, call)
                except (MemoryError, OSError):
                    self._drop(guest)

    def _stop_waiting(self, guest: _Guest) -> Call | None:
        if (call := guest.waiting) is not None:
            awaited = call.awaited
            waiters = self._waiters.get(awaited, OrderedDict())
            waiters.pop(guest, None)
            if not waiters:
                self._waiters.pop(awaited, None)
        guest.waiting = None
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
        self._guests.pop(guest.connection, None)
        self._doorway.drop(guest.connection)
