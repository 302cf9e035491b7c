"""Where rank 0 waits for the others: a Unix socket on one host, or a TCP port."""

import errno
import hashlib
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
    except BaseException:
        connection.close()
        raise
    return connection


@dataclass(frozen=True)
class UnixPlace:
    job: str

    def __str__(self) -> str:
        return "this job's Unix socket"

    @property
    def _name(self) -> str:
        digest = hashlib.sha256(os.fsencode(self.job)).hexdigest()[:32]
        return f"\0pyc10d/meet/{os.geteuid()}/{digest}"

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

    def connect(self) -> socket.socket:
        connection = _connect(socket.AF_UNIX, self._name)
        if not wire.is_own_user(connection):
            connection.close()
            raise DistNetworkError(f"another user holds {self}; start the job again")
        return connection


@dataclass(frozen=True)
class TcpPlace:
    host: str
    port: int
    is_on_one_host: bool = False

    def __str__(self) -> str:
        return f"{self.host} port {self.port}"

    def key(self) -> bytes:
        return keys.from_variable() or keys.from_user_file()

    def _candidates(self) -> list[str]:
        if not addresses.is_loopback(self.host):
            return [addresses.loopback()] if self.is_on_one_host else addresses.resolve(self.host)
        is_name = self.host[0].isalpha()
        return [addresses.loopback() if is_name else self.host]

    def listen(self) -> socket.socket:
        ip = self._candidates()[0]
        family, both = addresses.family_of(ip), False
        if not (self.is_on_one_host or addresses.is_loopback(self.host)):
            # What the name means here, perhaps 127.0.1.1, says nothing about the other hosts.
            both = socket.has_dualstack_ipv6()
            ip, family = "", socket.AF_INET6 if both else family
        return socket.create_server(
            (ip, self.port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
        )

    def connect(self) -> socket.socket:
        *others, last = self._candidates()
        for ip in others:
            try:
                return _connect(addresses.family_of(ip), (ip, self.port))
            except OSError:
                continue
        return _connect(addresses.family_of(last), (last, self.port))


Place = UnixPlace | TcpPlace
