"""The rendezvous server, which rank 0 runs. It listens only until everybody has come."""

import contextlib
import errno
import os
import socket
import time
from collections.abc import Callable

from pyc10d._net import addresses, endpoints, keys, settings, wire
from pyc10d._net.authenticate import Authenticator
from pyc10d._net.endpoints import Endpoint, TcpEndpoint, UnixEndpoint
from pyc10d._net.stall_log import StallLog, warn
from pyc10d.errors import (
    DistBackendError,
    DistError,
    DistNetworkError,
    DistTimeoutError,
    MismatchError,
    PeerLostError,
)
from pyc10d.rendezvous import client, protocol
from pyc10d.rendezvous.protocol import Message, Rendezvous

# How long a failed rendezvous stays open to tell ranks that are still starting.
_LINGER_S = 3.0
# The least that a rank gets for a message that it has no reason to delay.
_MESSAGE_S = 10.0
_POLL_EVERY_S = 0.02
_STATUS_EVERY_S = 0.5
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)

_RIVAL_S = 1.0
_MOST_ADDRESSES = 64


class Server:
    def __init__(
        self,
        where: object,
        authenticator: Authenticator,
        key: bytes,
        own: Message,
        timeout_s: float,
        deadline: float,
        poll: Callable[[], None] | None = None,
        hint: str = "",
    ) -> None:
        """Closes the authenticator. While ranks are missing, `poll` is called every so often."""
        self._where, self.key, self._timeout_s, self._poll = where, key, timeout_s, poll
        self._present, self._hint = {0: own}, hint
        self._clients: dict[socket.socket, int] = {}
        self._own_ip: str | None = None
        self._stall_log, self._status_due = StallLog(), time.monotonic() + _STATUS_EVERY_S
        self._told = (0, False)  # how many were present, and whether a key had failed
        try:
            self._admit_all(authenticator, own["size"], deadline)
        except DistError as error:
            self._tell_all(protocol.pack_error(error))
            # Under torchrun, a latecomer may belong to the next attempt, which must not fail too.
            may_restart = (settings.text("TORCHELASTIC_MAX_RESTARTS") or "0") != "0"
            if not (isinstance(error, DistTimeoutError | DistBackendError) or may_restart):
                self._tell_latecomers(authenticator, error, own["size"] - len(self._present))
            self.close()
            raise
        except BaseException:
            self.close()
            raise
        finally:
            authenticator.close(keeping=set(self._clients))

    def _lost(self, rank: int) -> PeerLostError:
        return PeerLostError(
            f"{protocol.name(self._present[rank])} went away while the job was starting. "
            "Its output may say why.",
            [rank],
        )

    def _next_readable(
        self, authenticator: Authenticator, size: int, deadline: float
    ) -> socket.socket:
        while (now := time.monotonic()) < deadline:
            if now >= self._status_due:
                self._status_due = now + _STATUS_EVERY_S
                self._report(size, authenticator.denied)
            pause_end = now + _POLL_EVERY_S if self._poll else self._status_due
            try:
                if connection := next(authenticator.readable(min(pause_end, deadline)), None):
                    return connection
            except OSError as problem:
                if problem.errno not in _SHORTAGES:
                    raise
                raise DistBackendError(
                    f"rank 0 cannot take more than {len(self._present)} of {size} ranks: "
                    f"{problem.strerror}. It needs a descriptor for each; raise ulimit -n.",
                    [0],
                ) from None
            if self._poll:
                self._poll()
        awaited = self._describe_wait(size, authenticator.denied)
        raise DistTimeoutError(f"timed out waiting {awaited}", self._missing(size))

    def _report(self, size: int, denied: int) -> None:
        """Only this rank knows who is missing, so it tells the others, for their own logs."""
        awaited, state = self._describe_wait(size, denied), (len(self._present), denied > 0)
        if denied and not self._told[1]:
            warn(f"at {self._where}, {keys.describe_failures(denied)}")
        if state != self._told:
            self._told = state
            self._tell_all({"awaited": awaited})
        self._stall_log.check(awaited)

    def _admit_all(self, authenticator: Authenticator, size: int, deadline: float) -> None:
        while len(self._present) < size:
            connection = self._next_readable(authenticator, size, deadline)
            if connection in self._clients:  # a client is silent until it is welcomed
                raise self._lost(self._clients[connection])
            try:
                newcomer = protocol.receive(connection, time.monotonic() + _MESSAGE_S)
            except OSError:
                authenticator.drop(connection)
                continue
            self._clients[connection] = newcomer["rank"]
            protocol.check_newcomer(self._present, newcomer)
            self._present[newcomer["rank"]] = newcomer
            # Only this rank knows who is missing, so it gives up for the least patient.
            deadline = min(deadline, time.monotonic() + newcomer["patience_s"])
            if connection.family != socket.AF_UNIX:
                self._note_route(connection)
        self._tell_all({"ip": self._own_ip})

    def _note_route(self, connection: socket.socket) -> None:
        own_ip, their_ip = connection.getsockname()[0], connection.getpeername()[0]
        if not addresses.is_loopback(own_ip) and (self._own_ip is None or own_ip != their_ip):
            self._own_ip = addresses.plain(own_ip)

    def _missing(self, size: int) -> list[int]:
        return [rank for rank in range(size) if rank not in self._present]

    def _describe_wait(self, size: int, denied: int) -> str:
        remedy = "Check that every rank was started and can reach it, or raise the timeout."
        remedy = keys.describe_failures(denied) if denied else remedy + self._hint
        names = protocol.name_all(self._missing(size))
        return f"for {names} of {size} to join at {self._where}. {remedy}"

    def _tell_all(self, message: Message) -> None:
        """A client that has gone is missed when it is next to speak."""
        encoded = protocol.encode(message)
        for connection in self._clients:
            with contextlib.suppress(OSError):
                wire.write(connection, encoded, time.monotonic() + _MESSAGE_S)

    def _tell_latecomers(
        self, authenticator: Authenticator, error: DistError, expected: int
    ) -> None:
        deadline = time.monotonic() + _LINGER_S
        while expected > 0 and (connection := next(authenticator.readable(deadline), None)):
            if connection not in self._clients:
                expected -= 1
                with contextlib.suppress(OSError):
                    protocol.receive(connection, deadline)
                    protocol.send(connection, protocol.pack_error(error), deadline)
            authenticator.drop(connection)

    def _hear(self, connection: socket.socket, deadline: float) -> Message:
        rank, stall_log = self._clients[connection], StallLog()
        name = protocol.name(self._present[rank])
        try:
            while not wire.becomes_readable(connection, min(deadline, stall_log.due)):
                if time.monotonic() >= deadline:
                    break
                stall_log.check(f"for {name}, which has joined and then fallen silent.")
            return protocol.receive(connection, deadline)
        except TimeoutError:
            raise DistTimeoutError(
                f"{name} fell silent while the job was starting: frozen, or cut off.", [rank]
            ) from None
        except OSError:
            raise self._lost(rank) from None

    def exchange(self, message: Message) -> list[Message]:
        deadline = time.monotonic() + self._timeout_s
        try:
            heard = {rank: self._hear(client, deadline) for client, rank in self._clients.items()}
        except DistError as error:
            self._tell_all(protocol.pack_error(error))
            raise
        messages = [message, *(heard[rank] for rank in sorted(heard))]
        self._tell_all({"messages": messages})
        return messages

    def own_ip(self) -> str | None:
        return self._own_ip

    def close(self) -> None:
        for connection in self._clients:
            connection.close()


def serve_at_endpoint(endpoint: Endpoint, own: Message, timeout_s: float) -> Rendezvous:
    key, deadline = endpoint.key(), time.monotonic() + timeout_s
    if isinstance(endpoint, TcpEndpoint):
        endpoint.resolve(deadline)
    try:
        listener = endpoint.listen()
    except OSError as problem:
        if problem.errno != errno.EADDRINUSE:
            raise DistNetworkError(
                f"rank 0 cannot listen at {endpoint}: {problem}. Choose another address or port."
            ) from None
    else:
        authenticator = Authenticator(listener, key, protocol.SERVICE)
        return Server(
            endpoint,
            authenticator,
            key,
            own,
            timeout_s,
            deadline,
            hint=protocol.hint_for(endpoint, True),
        )
    try:
        client.connect_to_endpoint(
            endpoint, own, _RIVAL_S
        )  # if a second rank 0 is there, all ranks are told
    except DistError as error:
        if isinstance(error, MismatchError):
            raise MismatchError(f"{endpoint} is taken: {error}", error.ranks) from None
    raise DistNetworkError(f"{endpoint} is taken by another program or job; choose a free port")


def _listen(ip: str | None) -> socket.socket:
    first, last = settings.port_range()
    for port in range(first, last + 1):
        try:
            return endpoints.listen(ip, port)
        except OSError as problem:
            if problem.errno != errno.EADDRINUSE:
                raise DistNetworkError(f"rank 0 cannot listen: {problem}", [0]) from None
    raise DistNetworkError(
        f"every port from {first} to {last} is taken on rank 0's host; widen PYC10D_PORT_RANGE", [0]
    )


class Listeners:
    """For a server whose address is not known beforehand, and is sent by some other means.

    Ranks of its host come to a Unix socket, and a TCP port is opened only for ranks elsewhere.
    """

    def __init__(self, job_key: bytes, label: str) -> None:
        self.address: Message = {"id": os.urandom(32).hex(), "label": label}
        self.key = protocol.key_of(self.address, job_key)
        self.authenticator = Authenticator(
            UnixEndpoint(self.address["id"]).listen(), self.key, protocol.SERVICE
        )

    def open_to_other_hosts(self) -> None:
        if "port" in self.address:
            return
        chosen = addresses.chosen_by_user()
        listener = _listen(chosen)
        self.authenticator.add_listener(listener)
        ips = [chosen] if chosen else addresses.of_this_host()[:_MOST_ADDRESSES]
        self.address |= {"port": listener.getsockname()[1], "ips": ips or [addresses.loopback()]}
