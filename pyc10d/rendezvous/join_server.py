"""A member's listener for newcomers. It outlasts the member's groups and contexts.

A thread authenticates whoever comes and reads its hello, so a wrong key or version is refused while
the program computes. The others wait, until `grow_group` takes them.
"""

import contextlib
import errno
import math
import os
import resource
import selectors
import socket
import threading
import time
import weakref
from dataclasses import dataclass

from pyc10d._net import addresses, endpoints, keys, respawn, settings, wire
from pyc10d._net.authenticate import Authenticator
from pyc10d.errors import (
    AuthenticationError,
    DistBackendError,
    DistError,
    DistNetworkError,
    MismatchError,
)
from pyc10d.rendezvous import join_address, launcher, protocol
from pyc10d.rendezvous.join_address import Member
from pyc10d.rendezvous.protocol import Message

MOST_WAITING = 256
_DESCRIPTORS_PER_WAITING = 8
_HELLO_S = 1.0  # for the rest of one that has begun to come
_AFTER_SHORTAGE_S = 0.1


def shared_settings() -> Message:
    """What a newcomer must have in common with the job."""
    return {
        "pyc10d version": protocol.hello(0, 1)["version"],
        "PYC10D_NETWORK": "".join((settings.text("PYC10D_NETWORK") or "unset").lower().split()),
    }


@dataclass(eq=False)
class Newcomer:
    connection: socket.socket
    hello: Message

    def tell(self, message: Message, deadline: float) -> None:
        """One that has gone is missed when it is next to speak."""
        with contextlib.suppress(OSError):
            protocol.send(self.connection, message, deadline)

    def hear(self, deadline: float) -> Message | None:
        try:
            return protocol.receive(self.connection, deadline)
        except OSError:
            return None


class JoinServer:
    """Holds no socket and no thread until it is opened."""

    def __init__(self, job: str, own: Member, key: bytes | None) -> None:
        """Without a key, the user's key file is read when it opens."""
        self.job, self.own, self._key = job, own, key
        self._launch = launcher.of_pyc10d_run()
        self._thread: threading.Thread | None = None
        self._lock = threading.RLock()  # guards `_waiting`, and the opening
        self._waiting: list[Newcomer] = []
        self._taken: list[Newcomer] = []
        self._sockets = contextlib.ExitStack()
        _servers.add(self)

    @property
    def key(self) -> bytes:
        self._key = self._key or keys.from_user_file()
        return self._key

    def _listen_on_tcp(self) -> socket.socket:
        first, last = settings.port_range()
        # A master's name may mean 127.0.1.1 here.
        ip = self.own.host if self.own.host in addresses.of_this_host() else None
        for port in (self.own.port or last, *range(last, first - 1, -1)):
            try:
                listener = endpoints.listen(ip, port)
            except OSError as problem:
                if problem.errno != errno.EADDRINUSE:
                    raise
            else:
                port = listener.getsockname()[1]
                self.own = self.own._replace(port=port, probe_port=port)
                return listener
        raise DistNetworkError(
            f"every port from {first} to {last} is taken. A job that grows needs three for each "
            "rank of a host: widen PYC10D_PORT_RANGE."
        )

    def open(self) -> None:
        with self._lock:
            if self._thread is None:
                self._open()

    def _open(self) -> None:
        key = self.key
        try:
            with contextlib.ExitStack() as sockets:
                selector = selectors.PollSelector()
                listener = self.own.endpoint.listen()
                authenticator = Authenticator(listener, key, join_address.SERVICE, selector)
                sockets.callback(authenticator.close, set())
                if self.own.host:
                    authenticator.add_listener(self._listen_on_tcp())
                if (launch := self._launch) and launch.job:
                    alias = respawn.member_endpoint(launch.job, launch.rank)
                    with contextlib.suppress(OSError):  # the process that started this one has it
                        authenticator.add_listener(alias.listen())
                self._stopper, stop = map(sockets.enter_context, socket.socketpair())
                selector.register(stop, selectors.EVENT_READ)
                thread = threading.Thread(
                    target=self._serve,
                    args=(authenticator, selector, stop),
                    name="pyc10d newcomers",
                    daemon=True,
                )
                try:
                    thread.start()
                except BaseException:  # after Ctrl-C it may be running
                    self._stopper.shutdown(socket.SHUT_WR)
                    raise
                self._thread, self._sockets = thread, sockets.pop_all()
        except DistError:
            raise
        except (OSError, RuntimeError) as problem:
            raise DistBackendError(
                f"cannot listen for newcomers: {problem}. Raise ulimit -n or -u."
            ) from None

    def _serve(
        self, authenticator: Authenticator, selector: selectors.BaseSelector, stop: socket.socket
    ) -> None:
        while stop.fileno() >= 0:
            try:
                if stop in (ready := authenticator.select(math.inf)):
                    return
                for connection in filter(authenticator.advance, ready):
                    selector.unregister(connection)
                    self._greet(Newcomer(connection, {}))
            except (OSError, MemoryError):  # the newcomer dials again
                time.sleep(_AFTER_SHORTAGE_S)

    def _greet(self, newcomer: Newcomer) -> None:
        deadline, connection = time.monotonic() + _HELLO_S, newcomer.connection
        with contextlib.ExitStack() as refusing:
            refusing.enter_context(connection)
            if (hello := newcomer.hear(deadline)) is None:
                return
            is_near = connection.family == socket.AF_UNIX
            reached = None if is_near else addresses.plain(connection.getsockname()[0])
            newcomer.hello = hello | {"reached": reached}
            if error := self._objection(hello):
                newcomer.tell(protocol.pack_error(error), deadline)
                return
            with self._lock:
                self._waiting.append(newcomer)
            refusing.pop_all()

    def _objection(self, hello: Message) -> DistError | None:
        for name, own in shared_settings().items():
            if (theirs := hello.get(name)) != own:
                return MismatchError(
                    f"the job has the {name} {own}, but this process has {theirs}. Start every "
                    f"rank with the same {name}."
                )
        if hello["job"] not in (None, self.job):
            return AuthenticationError("another job now listens where this one's member did.")
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = min(MOST_WAITING, descriptors // _DESCRIPTORS_PER_WAITING)
        if self.count_waiting() >= most:
            return DistBackendError(
                f"{most} newcomers already wait for the job, which is the limit. Try again after "
                "its next grow_group()."
            )
        return None

    def count_waiting(self) -> int:
        """Forgets those that have gone. One that waits is silent."""
        with self._lock:
            for newcomer in list(self._waiting):
                if wire.becomes_readable(newcomer.connection, 0):
                    self._waiting.remove(newcomer)
                    newcomer.connection.close()
            return len(self._waiting)

    def take_those_who_answer(self, patience_s: float) -> list[Newcomer]:
        """In the order of their coming. The others are dropped, and dial again if they wake."""
        with self._lock:
            self._taken, self._waiting = self._waiting, []
        deadline = time.monotonic() + patience_s
        for newcomer in self._taken:
            newcomer.tell({"ping": True}, deadline)
        for newcomer in self._taken:
            if newcomer.hear(deadline) is None:
                newcomer.connection.close()
        return [newcomer for newcomer in self._taken if newcomer.connection.fileno() >= 0]

    def put_back(self) -> None:
        """Those of the taken whose connections are still open wait on."""
        with self._lock:
            self._waiting[:0] = [each for each in self._taken if each.connection.fileno() >= 0]
            self._taken = []

    def close(self) -> None:
        if self._thread is not None:
            self._stopper.shutdown(socket.SHUT_WR)
            if self._thread is not threading.current_thread():  # a finalizer may run there
                self._thread.join()
        self._close_sockets()

    def _close_sockets(self) -> None:
        self._thread = None
        self._sockets.close()
        for newcomer in (*self._waiting, *self._taken):
            newcomer.connection.close()
        self._waiting, self._taken = [], []


_servers: weakref.WeakSet[JoinServer] = weakref.WeakSet()


def _leave_all_to_the_parent() -> None:
    for server in _servers:
        server._close_sockets()


os.register_at_fork(after_in_child=_leave_all_to_the_parent)
