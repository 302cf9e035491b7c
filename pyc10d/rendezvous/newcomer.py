"""A newcomer's way into a running job.

It waits at several members at once, so it does not matter which of them die or freeze. One of them,
its sponsor, sends an invitation, and then carries its part of the new context's rendezvous.
"""

import contextlib
import itertools
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pyc10d._native import Context
from pyc10d._net import addresses, authenticate, keys, respawn, wire
from pyc10d._net.endpoints import Endpoint, TcpEndpoint, UnixEndpoint
from pyc10d._net.stall_log import StallLog
from pyc10d._timeouts import SIGNAL_CHECK_S, backoff
from pyc10d.errors import (
    AuthenticationError,
    DistBackendError,
    DistError,
    DistNetworkError,
    DistTimeoutError,
    PeerLostError,
)
from pyc10d.rendezvous import join_address, join_server, launcher, protocol
from pyc10d.rendezvous.join_address import Member
from pyc10d.rendezvous.protocol import Message

_MESSAGE_S = 10.0
_PROBE_EVERY_S = 1.0
# A member's port may have gone to another job, so one refusal counts only if nobody else accepts.
_SECOND_OPINION_S = 0.5


@dataclass(frozen=True)
class _Target:
    """One member's ways in, the nearest first."""

    endpoints: Sequence[Endpoint]
    has_ended: Callable[[], bool] = lambda: False


def _refuses(host: str, port: int) -> bool:
    try:
        TcpEndpoint(host, port).connect(time.monotonic()).close()
    except ConnectionRefusedError:
        return True
    except (OSError, DistError):
        pass
    return False


def _has_ended(member: Member) -> bool:
    """A member listens for newcomers before it closes its first context, hence the order."""
    if Context.is_near(member.id) or member.endpoint.is_listening():
        return False
    ports = (member.probe_port, member.port)
    return not member.host or (all(ports) and all(_refuses(member.host, port) for port in ports))


def _target_of(member: Member) -> _Target:
    tcp = [TcpEndpoint(member.host, member.port)] if member.host else []
    return _Target([member.endpoint, *tcp], lambda: _has_ended(member))


class Invitation:
    """The rendezvous of a newcomer. `terms` are the members' word on the group to be made."""

    def __init__(self, connection: socket.socket, key: bytes, terms: Message) -> None:
        self._connection, self.key, self.terms = connection, key, terms

    def _own_end(self) -> str | None:
        """None on the sponsor's host."""
        if self._connection.family == socket.AF_UNIX:
            return None
        ip = addresses.plain(self._connection.getsockname()[0])
        return None if addresses.is_loopback(ip) else ip

    def own_ip(self) -> str | None:
        return self._own_end() or self.terms["sponsor_ip"]

    def own_host(self) -> str:
        """For later newcomers."""
        host: str = self._own_end() or self.terms["sponsor_host"]
        return host and (addresses.chosen_by_user() or host)

    def exchange(self, message: Message) -> list[Message]:
        deadline = time.monotonic() + self.terms["patience_s"]
        try:
            protocol.send(self._connection, message, deadline)
            messages: list[Message] = protocol.receive(self._connection, deadline)["messages"]
        except OSError:
            raise PeerLostError(
                "the job broke off this process's admission, since one of them died or stalled."
            ) from None
        return messages

    def close(self) -> None:
        self._connection.close()


class _Wait:
    """One wait for an invitation. Dialling blocks, so the members are shared among some threads."""

    def __init__(self, targets: list[_Target], key: bytes, hello: Message) -> None:
        self._targets, self._key, self._hello = targets, key, hello
        self._is_over = False
        self._lock = threading.Lock()  # guards that, and the connections
        self._connections: set[socket.socket] = set()
        self._accepted: set[socket.socket] = set()
        self._ended: set[int] = set()
        self._refusal: tuple[float, DistError] | None = None
        self._invitations: queue.SimpleQueue[Invitation] = queue.SimpleQueue()

    def _dial(self, indices: range) -> None:
        probed = dict.fromkeys(indices, 0.0)
        for index, _ in zip(itertools.cycle(indices), backoff()):
            for endpoint in self._targets[index].endpoints:
                if self._is_over or self._try(endpoint):
                    break
            if self._is_over:
                return
            if time.monotonic() - probed[index] > _PROBE_EVERY_S:
                probed[index] = time.monotonic()
                if self._targets[index].has_ended():
                    self._ended.add(index)
                else:
                    self._ended.discard(index)

    def _try(self, endpoint: Endpoint) -> bool:
        """Returns whether anything listens there."""
        try:
            connection = endpoint.connect(time.monotonic())
        except (OSError, DistError):
            return False
        with self._lock:
            self._connections.add(connection)
        try:
            self._wait_at(connection, endpoint)
        except DistError as error:
            if not isinstance(error, DistNetworkError):  # another program has the port
                self._refusal = self._refusal or (time.monotonic(), error)
                time.sleep(SIGNAL_CHECK_S)
        except OSError:
            pass
        finally:
            with self._lock:
                self._accepted.discard(connection)
                if connection in self._connections:
                    self._connections.remove(connection)
                    connection.close()
        return True

    def _wait_at(self, connection: socket.socket, endpoint: Endpoint) -> None:
        deadline = time.monotonic() + _MESSAGE_S
        authenticate.as_client(connection, self._key, join_address.SERVICE, endpoint, deadline)
        protocol.send(connection, self._hello, deadline)
        while not self._is_over:
            if not wire.becomes_readable(connection, time.monotonic() + SIGNAL_CHECK_S):
                self._accepted.add(connection)
                continue
            message = protocol.receive(connection, deadline := time.monotonic() + _MESSAGE_S)
            protocol.raise_if_error(message)
            if "ping" in message:
                protocol.send(connection, message, deadline)
                continue
            with self._lock:
                if not self._is_over:
                    self._connections.remove(connection)
                    self._invitations.put(Invitation(connection, self._key, message))
                self._is_over = True

    def _check_hope(self) -> None:
        if self._accepted:
            self._refusal = None
        elif (refusal := self._refusal) and time.monotonic() - refusal[0] > _SECOND_OPINION_S:
            raise refusal[1]
        elif len(self._ended) == len(self._targets):
            raise PeerLostError(
                "every member in the join address has ended, or is on another host and listens on "
                "that one only. Get a new address from join_address(). To open a job of one host "
                "to others, start it with PYC10D_SOCKET_IFNAME set."
            )

    def _describe(self) -> str:
        if self._accepted:
            return "to be admitted to the job. Its members must call grow_group()."
        return (
            "for a member of the job to answer. They listen from their first join_address() or "
            "grow_group(); see also to the firewall and PYC10D_PORT_RANGE."
        )

    def _start_threads(self) -> None:
        count = min(len(self._targets), join_address.MOST_LISTED)
        try:
            for first in range(count):
                share = range(first, len(self._targets), count)
                threading.Thread(
                    target=self._dial, args=(share,), name="pyc10d joining", daemon=True
                ).start()
        except RuntimeError as problem:
            raise DistBackendError(f"cannot dial the job: {problem}. Raise ulimit -u.") from None

    def run(self, deadline: float) -> Invitation:
        stall_log = StallLog()
        try:
            self._start_threads()
            while time.monotonic() < deadline:
                with contextlib.suppress(queue.Empty):
                    return self._invitations.get(timeout=SIGNAL_CHECK_S)
                self._check_hope()
                stall_log.check(self._describe())
            raise DistTimeoutError(f"timed out waiting {self._describe()}")
        finally:
            with self._lock:
                self._is_over = True
                for connection in self._connections:  # its thread wakes, and closes it
                    with contextlib.suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)
            while not self._invitations.empty():
                self._invitations.get().close()


class Applicant:
    """A process that means to join a running job."""

    def __init__(
        self,
        targets: list[_Target],
        job: str | None,
        rank: int | None,
        sign: UnixEndpoint | None = None,
    ) -> None:
        """Listening at `sign` shows the launcher that this process waits."""
        self._sign = sign
        self._targets, self._key = targets, keys.from_variable() or keys.from_user_file()
        self._hello = join_server.shared_settings() | {"job": job, "rank": rank}

    def await_invitation(self, deadline: float) -> Invitation:
        hello = self._hello | {"id": os.urandom(8).hex()}
        try:
            with self._sign.listen() if self._sign else contextlib.nullcontext():
                return _Wait(self._targets, self._key, hello).run(deadline)
        except AuthenticationError:
            raise AuthenticationError(
                f"the job has another key than this process, or the address is stale. {keys.REMEDY}"
            ) from None


def applicant(init_method: object, store: object, rank: int | None) -> Applicant | None:
    """None for a process that starts a job. `rank` is the lost rank that it would rather be."""
    if store is None and join_address.is_join_address(init_method):
        address = join_address.parse(str(init_method))
        return Applicant(list(map(_target_of, address.members)), address.job, rank)
    launch = launcher.of_pyc10d_run()
    if launch is None or not launch.job or os.environ.get(respawn.VARIABLE) != launch.job:
        return None
    del os.environ[respawn.VARIABLE]  # the program may go on to start a second job
    others = (rank for rank in range(launch.size) if rank != launch.rank)
    endpoints = (respawn.member_endpoint(launch.job, rank) for rank in others)
    sign = respawn.waiting_endpoint(launch.job, launch.rank)
    return Applicant([_Target([endpoint]) for endpoint in endpoints], None, launch.rank, sign)
