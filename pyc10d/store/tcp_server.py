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
from pyc10d._net.authenticate import Authenticator
from pyc10d._net.stall_log import StallLog
from pyc10d._timeouts import backoff
from pyc10d.errors import DistBackendError, DistStoreError, StoreTimeoutError
from pyc10d.store import lifetime, limits, messages, reentry
from pyc10d.store.messages import Code, Message
from pyc10d.store.table import Call, Need, Table

_READ_BYTES = 1 << 18
_PARTS_A_SEND = 512
_SHORTAGE_PAUSE_S = 0.01
_THREAD_END_S = 0.1
_OUT_OF_MEMORY = Message(
    Code.FULL,
    values=[b"the store's server ran out of memory in this call. Send less, or delete some keys."],
)


class _Client:
    """Has one request under way. It is not read while its reply is, so nothing piles up."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.parser = messages.Parser()
        self.waiting: Call | None = None
        self.unsent: deque[memoryview] = deque()


class Server:
    def __init__(self, listener: socket.socket, key: bytes) -> None:
        self.address: tuple[str, int] = listener.getsockname()[:2]
        self.is_running, self._has_begun, self._is_released = True, False, False
        self._identity = os.urandom(16)
        self._table = Table()
        self._clients: dict[socket.socket, _Client] = {}
        self._waiters: dict[tuple[Need, bytes], OrderedDict[_Client, None]] = {}
        self._joined = 0
        self._may_owe_wakeups = False
        self._scratch = memoryview(bytearray(_READ_BYTES))
        self._selector = selectors.EpollSelector()
        self._authenticator = Authenticator(listener, key, messages.SERVICE, self._selector)
        self._stop_sender, self._stop_receiver = socket.socketpair()
        self._selector.register(self._stop_receiver, selectors.EVENT_READ)
        lifetime.watch_forks(self)
        self._thread = threading.Thread(target=self._serve, name="pyc10d-store", daemon=True)

    def start(self) -> None:
        try:
            self._thread.start()
        except RuntimeError as problem:
            raise DistBackendError(
                f"a TCPStore cannot start its server's thread ({problem}). Raise ulimit -u, or "
                "free some memory."
            ) from None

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
        denied = self._authenticator.denied
        failures = f" {keys.describe_failures(denied)}" if denied else ""
        return f"with {self._joined} of {count} processes at {name}.{failures}"

    def stop(self) -> None:
        """If Ctrl-C cuts this short, the next call of it does the rest."""
        self.is_running = False
        with contextlib.suppress(OSError):  # the thread may have gone
            self._stop_sender.send(b"\0", socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
        # The garbage collector may call this on any thread.
        if not self._has_begun:
            self._release()  # Ctrl-C in Thread.start can leave the thread stuck before it runs
        elif not self._is_released and self._thread.ident != threading.get_ident():
            reentry.when_unlocked(self._await_release)

    def _await_release(self) -> None:
        """A plain join could wait for a lock that the join which a handler interrupted holds."""
        for _ in backoff(time.monotonic() + 2 * limits.GRACE_S, first_s=0.0001):
            if self._is_released:
                break
        self._thread.join(_THREAD_END_S)

    def after_fork(self) -> None:
        self._release()

    def _release(self) -> None:
        """Only closes, for a forked child shares the parent's epoll set."""
        self.is_running = False
        try:
            self._authenticator.close(keeping=set())
            self._stop_sender.close()
            self._stop_receiver.close()
            self._table, self._clients, self._waiters = Table(), {}, {}
        finally:
            self._is_released = True

    def _serve(self) -> None:
        reentry.mark_server_thread()
        # stop() clears is_running and then reads this, so one of the two releases the sockets.
        self._has_begun = True
        if not self.is_running:
            self._release()
            return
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
        return any(client.unsent for client in self._clients.values())

    def _serve_ready(self, timeout_s: float) -> None:
        """A shortage of memory or descriptors costs at most the connection that met it."""
        try:
            if self._may_owe_wakeups:
                self._wake([key for _, key in self._waiters])
                self._may_owe_wakeups = False
            for connection in self._authenticator.select(timeout_s):
                if connection is not self._stop_receiver and self._advance(connection):
                    self._serve_client(connection)
        except (MemoryError, OSError):
            self._may_owe_wakeups = True
            time.sleep(_SHORTAGE_PAUSE_S)

    def _advance(self, connection: socket.socket) -> bool:
        try:
            return self._authenticator.advance(connection)
        except (MemoryError, OSError):
            time.sleep(_SHORTAGE_PAUSE_S)  # the newcomer stays in the backlog
            return False

    def _serve_client(self, connection: socket.socket) -> None:
        client = self._clients.get(connection)
        try:
            if client is None:
                client = self._clients[connection] = _Client(connection)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if client.unsent:
                self._send(client)
            elif request := self._receive(client):
                self._handle(client, request)
        except (MemoryError, OSError):
            if client is not None:
                self._drop(client)
            raise

    def _receive(self, client: _Client) -> Message | None:
        try:
            if count := client.connection.recv_into(self._scratch[: client.parser.wanted]):
                return self._parse(client, self._scratch[:count])
        except BlockingIOError:
            return None
        except (OSError, ValueError):
            pass
        self._drop(client)
        return None

    def _parse(self, client: _Client, part: memoryview) -> Message | None:
        try:
            return client.parser.feed(part)
        except MemoryError:
            if client.waiting or not client.parser.is_between_messages:
                raise
        self._reply(client, _OUT_OF_MEMORY)
        return None

    def _handle(self, client: _Client, request: Message) -> None:
        if request.code is Code.GIVE_UP:
            # If the reply has crossed this on the way, that one counts. So no popped value is lost.
            if call := self._stop_waiting(client):
                self._reply(client, self._table.give_up(call))
        elif client.waiting:
            self._drop(client)
        elif request.code in (Code.JOIN, Code.IDENTIFY):
            self._reply(client, Message(Code.DONE, values=[self._identity]))
            if request.code is Code.JOIN:
                self._joined += 1
        else:
            changes = self._table.changes
            self._attempt(client, Call(request))
            if self._table.changes != changes:
                self._wake(request.keys)

    def _attempt(self, client: _Client, call: Call) -> None:
        try:
            reply = self._table.attempt(call)
        except (ValueError, DistStoreError) as refusal:
            code = Code.INVALID if isinstance(refusal, ValueError) else Code.FULL
            reply = Message(code, values=[str(refusal).encode()])
        except MemoryError:
            reply = _OUT_OF_MEMORY
        if reply is None:
            client.waiting = call
            self._waiters.setdefault(call.awaited, OrderedDict())[client] = None
        else:
            self._reply(client, reply)

    def _wake(self, keys: Sequence[bytes]) -> None:
        for key, need in itertools.product(keys if self._waiters else (), Need):
            while (waiters := self._waiters.get((need, key))) and self._table.has(need, key):
                client = next(iter(waiters))
                try:
                    if call := self._stop_waiting(client):
                        self._attempt(client, call)
                except (MemoryError, OSError):
                    self._drop(client)

    def _stop_waiting(self, client: _Client) -> Call | None:
        if (call := client.waiting) is not None:
            awaited = call.awaited
            waiters = self._waiters.get(awaited, OrderedDict())
            waiters.pop(client, None)
            if not waiters:
                self._waiters.pop(awaited, None)
        client.waiting = None
        return call

    def _reply(self, client: _Client, reply: Message) -> None:
        client.unsent.extend(map(memoryview, reply.parts()))
        self._send(client)

    def _send(self, client: _Client) -> None:
        parts = list(itertools.islice(client.unsent, _PARTS_A_SEND))
        try:
            sent = client.connection.sendmsg(parts, (), socket.MSG_NOSIGNAL)
        except BlockingIOError:
            sent = 0
        except OSError:
            self._drop(client)
            return
        while client.unsent and sent >= len(client.unsent[0]):
            sent -= len(client.unsent.popleft())
        if client.unsent:
            client.unsent[0] = client.unsent[0][sent:]
        awaited = selectors.EVENT_WRITE if client.unsent else selectors.EVENT_READ
        self._selector.modify(client.connection, awaited)

    def _drop(self, client: _Client) -> None:
        self._stop_waiting(client)
        self._clients.pop(client.connection, None)
        self._authenticator.drop(client.connection)
