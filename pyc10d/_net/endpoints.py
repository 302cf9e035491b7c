"""Where a server listens: a Unix socket on one host, or a TCP port."""

import errno
import hashlib
import hmac
import os
import socket
from dataclasses import dataclass

from pyc10d._net import addresses, keys, wire
from pyc10d.errors import DistNetworkError

_CONNECT_S = 3.0


def _connect(family: socket.AddressFamily, address: str | tuple[str, int]) -> socket.socket:
    connection = socket.socket(family)
    try:
        connection.settimeout(_CONNECT_S)
        connection.connect(address)
        # TCP lets a socket that happens to get the awaited port connect to itself.
        if connection.getsockname() == connection.getpeername():
            raise ConnectionRefusedError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
        connection.setblocking(False)
    except BaseException:
        connection.close()
        raise
    return connection


def listen(ip: str | None, port: int) -> socket.socket:
    """None stands for all addresses, IPv4 and IPv6."""
    both = ip is None and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else addresses.family_of(ip or "")
    return socket.create_server(
        (ip or "", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
    )


@dataclass(frozen=True)
class UnixEndpoint:
    job: str

    def __str__(self) -> str:
        return "this job's Unix socket"

    @property
    def _name(self) -> str:
        digest = hashlib.sha256(os.fsencode(self.job)).hexdigest()[:32]
        return f"\0pyc10d/rendezvous/{os.geteuid()}/{digest}"

    def key(self) -> bytes:
        """None is needed: the kernel vouches for the user, and nobody can listen in."""
        return keys.from_variable() or b""

    def listen(self) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(self._name)
            listener.listen(socket.SOMAXCONN)
        except BaseException:
            listener.close()
            raise
        return listener

    def is_listening(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            return probe.connect_ex(self._name) in (0, errno.EAGAIN)  # the backlog may be full

    def connect(self, deadline: float) -> socket.socket:
        connection = _connect(socket.AF_UNIX, self._name)
        if not wire.is_own_user(connection):
            connection.close()
            raise DistNetworkError(f"another user holds {self}; start the job again")
        return connection


@dataclass(frozen=True)
class TcpEndpoint:
    host: str
    port: int
    is_on_one_host: bool = False
    job: str | None = None  # tells apart jobs that may share both the port and the key

    def __str__(self) -> str:
        return f"{self.host} port {self.port}"

    def key(self) -> bytes:
        key = keys.from_variable() or keys.from_user_file()
        return key if self.job is None else hmac.digest(key, os.fsencode(self.job), "sha256")

    @property
    def _is_local(self) -> bool:
        return self.is_on_one_host or addresses.is_loopback(self.host)

    def _loopback(self) -> str:
        is_number = addresses.is_loopback(self.host) and not self.host[0].isalpha()
        return self.host if is_number else addresses.loopback()

    def resolve(self, deadline: float) -> list[str]:
        """A server does this too, so that a name that is mistyped is reported as such."""
        return [self._loopback()] if self._is_local else addresses.resolve(self.host, deadline)

    def listen(self) -> socket.socket:
        # What the name means here, perhaps 127.0.1.1, says nothing about the other hosts.
        return listen(self._loopback() if self._is_local else None, self.port)

    def connect(self, deadline: float) -> socket.socket:
        *others, last = self.resolve(deadline)
        for ip in others:
            try:
                return _connect(addresses.family_of(ip), (ip, self.port))
            except OSError:
                continue
        return _connect(addresses.family_of(last), (last, self.port))


Endpoint = UnixEndpoint | TcpEndpoint
