"""The rendezvous client, which every rank but 0 runs."""

import contextlib
import errno
import selectors
import socket
import time
from collections.abc import Callable, Generator
from typing import TypeVar

from pyc10d._net import addresses, authenticate, wire
from pyc10d._net.endpoints import Endpoint, UnixEndpoint
from pyc10d._net.stall_log import StallLog
from pyc10d._timeouts import backoff
from pyc10d.errors import (
    AuthenticationError,
    DistError,
    DistNetworkError,
    DistTimeoutError,
    PeerLostError,
)
from pyc10d.rendezvous import protocol
from pyc10d.rendezvous.protocol import GRACE_S, Message, Rendezvous

_Result = TypeVar("_Result")

# Addresses are tried in order, and one that stays silent holds up the next only for this long.
_HEAD_START_S = 0.25
_CONNECT_S = 3.0
# By all ranks together, so that those who wait do not keep rank 0 from starting.
_ATTEMPTS_PER_S = 500


def keep_trying(
    attempt: Callable[[], _Result], where: object, deadline: float, hint: str = "", size: int = 1
) -> _Result:
    """Repeats while the attempt raises OSError, since rank 0 may not be there yet."""
    start, cause, stall_log = time.monotonic(), "", StallLog()
    remedy = f"Check that it was started, and that no other process took this rank's place.{hint}"
    for _ in backoff(deadline, longest_s=min(max(size / _ATTEMPTS_PER_S, 0.05), 1.0)):
        try:
            return attempt()
        except DistError:
            raise
        except OSError as problem:
            cause = f"for rank 0 at {where} ({problem}). {remedy}"
        stall_log.check(cause)
    raise DistTimeoutError(f"timed out after {round(deadline - start, 1):g} s waiting {cause}", [0])


def _authenticate(
    connection: socket.socket, key: bytes, where: object, deadline: float
) -> socket.socket:
    return authenticate.as_client(connection, key, protocol.SERVICE, where, deadline)


class Client:
    def __init__(
        self, connection: socket.socket, key: bytes, own: Message, timeout_s: float, deadline: float
    ) -> None:
        self._connection, self.key, self._timeout_s = connection, key, timeout_s
        try:
            welcome = self._ask(own | {"patience_s": deadline - time.monotonic()}, deadline)
        except BaseException:
            self.close()
            raise
        self._master_ip: str | None = welcome["ip"]

    def _ask(self, message: Message, deadline: float) -> Message:
        try:
            with contextlib.suppress(ConnectionError):  # its last words may still be readable
                protocol.send(self._connection, message, deadline + GRACE_S)
            answer = self._await_answer(deadline + GRACE_S)
        except TimeoutError:
            raise DistTimeoutError(
                "rank 0 fell silent while the job was starting: frozen, or cut off.", [0]
            ) from None
        except OSError:
            raise PeerLostError(
                "rank 0 went away while the job was starting. Its output may say why.", [0]
            ) from None
        protocol.raise_if_error(answer)
        return answer

    def _await_answer(self, deadline: float) -> Message:
        stall_log, awaited = StallLog(), "for rank 0 to answer."
        while True:
            is_readable = wire.becomes_readable(self._connection, min(deadline, stall_log.due))
            if is_readable or time.monotonic() >= deadline:
                answer = protocol.receive(self._connection, deadline)
                if "awaited" not in answer:
                    return answer
                awaited = answer["awaited"]
            stall_log.check(awaited)

    def exchange(self, message: Message) -> list[Message]:
        messages: list[Message] = self._ask(message, time.monotonic() + self._timeout_s)["messages"]
        return messages

    def own_ip(self) -> str | None:
        """The address that reached the master. On its host, the one that the others reached."""
        if self._connection.family == socket.AF_UNIX:
            return self._master_ip
        ip, reached = self._connection.getsockname()[0], self._connection.getpeername()[0]
        is_beside_master = ip == reached or addresses.is_loopback(ip)
        return self._master_ip if is_beside_master else addresses.plain(ip)

    def close(self) -> None:
        self._connection.close()


def dial_endpoint(endpoint: Endpoint, key: bytes, deadline: float) -> socket.socket:
    return _authenticate(endpoint.connect(deadline), key, endpoint, deadline)


def connect_to_endpoint(endpoint: Endpoint, own: Message, timeout_s: float) -> Rendezvous:
    key, deadline = endpoint.key(), time.monotonic() + timeout_s
    connection = keep_trying(
        lambda: dial_endpoint(endpoint, key, deadline),
        endpoint,
        deadline,
        protocol.hint_for(endpoint, False),
        own["size"],
    )
    return Client(connection, key, own, timeout_s, deadline)


def _connections(ips: list[str], port: int) -> Generator[socket.socket, None, None]:
    """Tries all of rank 0's addresses, so the one that a rank settles on is known to work."""
    with selectors.PollSelector() as pending, contextlib.ExitStack() as dialled:
        for ip in ips:
            with contextlib.suppress(OSError):
                dialler = dialled.enter_context(socket.socket(addresses.family_of(ip)))
                # Otherwise its own port could be lost to PYC10D_PORT_RANGE.
                dialler.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                dialler.setblocking(False)
                if dialler.connect_ex((ip, port)) in (0, errno.EINPROGRESS):
                    pending.register(dialler, selectors.EVENT_WRITE, dialler)
            patience_s = _CONNECT_S if ip == ips[-1] else _HEAD_START_S
            while pending.get_map() and (ready := pending.select(patience_s)):
                dialler = pending.unregister(ready[0][0].fileobj).data
                if dialler.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == 0:
                    connection = socket.socket(fileno=dialler.detach())
                    connection.setblocking(False)
                    yield connection


def _dial_tcp(address: Message, key: bytes, deadline: float) -> socket.socket:
    # An address that this host has too, such as that of Docker's bridge, would lead back here.
    own, port = addresses.of_this_host(), address["port"]
    ips = [ip for ip in address["ips"] if ip not in own] or address["ips"]
    with contextlib.closing(_connections(ips, port)) as connections:
        for connection in connections:
            patience = min(deadline, time.monotonic() + _CONNECT_S)
            # From here, the address may be some other machine's.
            with contextlib.suppress(OSError, AuthenticationError, DistNetworkError):
                return _authenticate(connection, key, "", patience)
    raise ConnectionError(
        f"{address['label']} does not admit this rank at port {port} of {', '.join(ips)}; "
        "see to the firewall, PYC10D_PORT_RANGE, PYC10D_SOCKET_IFNAME and PYC10D_JOB_KEY"
    )


def is_near(address: Message) -> bool:
    """Whether its Unix socket is there. Only trying tells one host from a clone of it."""
    return UnixEndpoint(address["id"]).is_listening()


def dial(address: Message, job_key: bytes, deadline: float) -> socket.socket:
    """Raises OSError if the address leads nowhere, for now or for good."""
    key, endpoint = protocol.key_of(address, job_key), UnixEndpoint(address["id"])
    if "port" in address and not is_near(address):
        return _dial_tcp(address, key, deadline)
    return dial_endpoint(endpoint, key, deadline)
