"""A rendezvous that stays open while a job runs, for processes that join it one by one.

One member serves it, and another takes over when that one goes. A process that finds no server
must not start a second job during such a change, so the members also show their presence.
"""

import contextlib
import errno
import os
import socket
from pathlib import Path
from typing import Protocol

from pyc10d._net import addresses, keys
from pyc10d._net.authenticate import Authenticator
from pyc10d._net.endpoints import TcpEndpoint, UnixEndpoint
from pyc10d.errors import AuthenticationError, DistError, DistNetworkError, DistStoreError
from pyc10d.rendezvous import client, protocol, server, store_adapters, via_store
from pyc10d.rendezvous.store_adapters import FileAdapter, StoreAdapter, TorchAdapter
from pyc10d.store import file_locks
from pyc10d.store.file_locks import Byte

ANY_IPS = ("0.0.0.0", "::")


class Presence(Protocol):
    def claim_first(self) -> bool:
        """Whether this process is to start the job, given that no server answers."""

    def show(self) -> None:
        """May be repeated, and is after each change of members."""

    def hand_on(self) -> None:
        """This member now listens as the server, so it is for the others to show the job."""

    def withdraw(self) -> None: ...

    def forget(self) -> None:
        """In a forked child."""


class _PortPresence:
    """Rank 0 starts the job. One of the members on its host holds a Unix socket's name."""

    def __init__(self, port: int, rank: int) -> None:
        self._endpoint, self._rank = UnixEndpoint(f"standby/{port}"), rank
        self._held: socket.socket | None = None

    def claim_first(self) -> bool:
        return self._rank == 0 and not self._endpoint.is_listening()

    def show(self) -> None:
        with contextlib.suppress(OSError):  # another member has it
            self._held = self._held or self._endpoint.listen()

    def withdraw(self) -> None:
        held, self._held = self._held, None
        if held:
            held.close()

    hand_on = forget = withdraw


class _FilePresence:
    """Whoever comes first starts the job. All members share a lock on a file."""

    def __init__(self, path: str) -> None:
        self._store, self._path = FileAdapter(path), Path(f"{path}.pyc10d-members")
        self._descriptor: int | None = None

    def _open(self) -> int:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        return self._descriptor

    def _is_alone(self) -> bool:
        """If so, nobody else finds that until the turn is given up."""
        descriptor = self._open()
        return (
            file_locks.try_lock(descriptor, Byte.TURN)
            and file_locks.is_alone(descriptor)
            and os.fstat(descriptor).st_nlink > 0
        )

    def claim_first(self) -> bool:
        try:
            if self._is_alone():
                file_locks.try_lock(self._open(), Byte.PRESENCE)
                file_locks.unlocker(self._open(), Byte.TURN)()
                return True
        except OSError as problem:
            raise DistStoreError(
                f"cannot lock {self._path}: {problem}. Choose a path that every worker can write "
                "to, on a file system with locks."
            ) from None
        self.forget()
        return False

    def show(self) -> None:
        with contextlib.suppress(OSError):  # the others' locks still show the job
            file_locks.try_lock(self._open(), Byte.PRESENCE)

    def hand_on(self) -> None:
        """They all do."""

    def withdraw(self) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                if self._is_alone():
                    self._store.erase(via_store.ADDRESS)
                    self._path.unlink()
        self.forget()

    def forget(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


class Place(Protocol):
    key: bytes
    presence: Presence
    needs_first_host: bool  # only a member on the host of the job's first can serve

    def dial(self, deadline: float) -> socket.socket:
        """Authenticated. Raises OSError if there is no server, for now."""

    def listen(self) -> Authenticator:
        """Raises OSError if it is taken."""

    def first_ip(self) -> str:
        """Where the members on the first host listen for their peers. May be one of ANY_IPS."""

    def route_to_first(self, connection: socket.socket, deadline: float) -> str:
        """What such an address then means on another host, whose connection from `dial` this is."""

    def close(self) -> None: ...


def _ip_for(master: TcpEndpoint) -> str:
    """What the master's name means here, perhaps 127.0.1.1, says nothing about the other hosts."""
    if addresses.is_loopback(master.host):
        return addresses.loopback()
    return addresses.chosen_by_user() or ANY_IPS[socket.has_dualstack_ipv6()]


class _AtPort:
    needs_first_host = True

    def __init__(self, endpoint: TcpEndpoint, rank: int) -> None:
        self._endpoint, self.key = endpoint, endpoint.key()
        self.presence: Presence = _PortPresence(endpoint.port, rank)

    def __str__(self) -> str:
        return str(self._endpoint)

    def dial(self, deadline: float) -> socket.socket:
        return client.dial_endpoint(self._endpoint, self.key, deadline)

    def listen(self) -> Authenticator:
        return Authenticator(self._endpoint.listen(), self.key, protocol.SERVICE)

    def first_ip(self) -> str:
        return _ip_for(self._endpoint)

    def route_to_first(self, connection: socket.socket, deadline: float) -> str:
        return addresses.plain(connection.getpeername()[0])

    def close(self) -> None:
        self.presence.withdraw()


class _AtStore:
    """The server's address is an entry. `master` is where torch's store listens, if it is that."""

    needs_first_host = False

    def __init__(self, store: StoreAdapter, presence: Presence, master: TcpEndpoint | None) -> None:
        self.key, self.presence = keys.from_variable() or keys.from_user_file(), presence
        self._entries, self._master = via_store.SignedStore(store, self.key), master

    def __str__(self) -> str:
        return str(self._entries.store)

    def dial(self, deadline: float) -> socket.socket:
        if (entry := self._entries.read(via_store.ADDRESS)) is None:
            raise ConnectionRefusedError("there is no address yet")
        if entry.is_authentic and ("port" in entry.content or client.is_near(entry.content)):
            return client.dial(entry.content, self.key, deadline)
        if not entry.is_authentic and client.is_near(entry.content):
            raise AuthenticationError(f"the job at {self} has another key. {keys.REMEDY}")
        raise ConnectionRefusedError(
            "the address there leads nowhere. If the job runs on another host, give all workers "
            "one key, and set PYC10D_SOCKET_IFNAME for each"
        )

    def _is_open_to_other_hosts(self) -> bool:
        if self._master is None:
            return addresses.chosen_by_user() is not None
        return not addresses.is_loopback(self._master.host)

    def listen(self) -> Authenticator:
        listeners = server.Listeners(self.key, protocol.own_label())
        try:
            if self._is_open_to_other_hosts():
                listeners.open_to_other_hosts()
            self._entries.publish(via_store.ADDRESS, listeners.address)
        except BaseException:
            listeners.authenticator.close(keeping=set())
            raise
        return listeners.authenticator

    def first_ip(self) -> str:
        if self._master is None:
            return addresses.chosen_by_user() or addresses.loopback()
        return _ip_for(self._master)

    def route_to_first(self, connection: socket.socket, deadline: float) -> str:
        return self._master.resolve(deadline)[0] if self._master else ""

    def close(self) -> None:
        self.presence.withdraw()
        if isinstance(self._entries.store, TorchAdapter):
            self._entries.store.close()


def at_file(path: str) -> Place:
    return _AtStore(FileAdapter(path), _FilePresence(path), None)


def at_master(master: TcpEndpoint, rank: int, timeout_s: float) -> Place:
    if store_adapters.is_held_by_torch(master.port):
        return _AtStore(TorchAdapter(master, timeout_s), _PortPresence(master.port, rank), master)
    return _AtPort(master, rank)


def dial_or_start(place: Place, deadline: float) -> socket.socket | Authenticator:
    """A connection to the job's server, or else the server's end for the first of a new job."""
    try:
        return place.dial(deadline)
    except OSError as problem:
        if isinstance(problem, DistError) or not place.presence.claim_first():
            raise
    try:
        return place.listen()
    except OSError as problem:
        place.presence.withdraw()
        if problem.errno == errno.EADDRINUSE or isinstance(problem, DistError):
            raise
        raise DistNetworkError(
            f"cannot listen at {place}: {problem}. Choose another address or port."
        ) from None
