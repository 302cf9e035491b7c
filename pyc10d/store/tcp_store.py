"""A store that one process serves to the others over TCP."""

import errno
import ipaddress
import socket
import threading
import time
import weakref

from pyc10d._net import addresses
from pyc10d._net.endpoints import TcpEndpoint
from pyc10d._timeouts import Timeout
from pyc10d.errors import DistNetworkError
from pyc10d.store import arguments, lifetime, limits, reentry
from pyc10d.store.messages import Message
from pyc10d.store.table_store import TableStore
from pyc10d.store.tcp_client import Client
from pyc10d.store.tcp_server import Server


class _Tenancy(lifetime.Lease):
    def __init__(self, server: Server) -> None:
        super().__init__(server.stop)
        self.server = server


class _SharedServers:
    def __init__(self) -> None:
        self.after_fork()
        lifetime.watch_forks(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._by_port: weakref.WeakValueDictionary[int, _Tenancy] = weakref.WeakValueDictionary()

    def rent(self, endpoint: TcpEndpoint, key: bytes, descriptor: int | None) -> _Tenancy:
        def find_or_serve() -> _Tenancy:
            tenancy = self._by_port.get(endpoint.port) or _serve(endpoint, key, descriptor)
            self._by_port[tenancy.server.address[1]] = tenancy
            return tenancy

        return reentry.locked(self._lock, find_or_serve)


_shared_servers = _SharedServers()


def _adopt_listener(descriptor: int, port: int) -> socket.socket:
    try:
        listener = socket.socket(fileno=descriptor)
    except OSError as problem:
        raise ValueError(f"master_listen_fd={descriptor} is not a socket: {problem}") from None
    is_tcp = listener.family in (socket.AF_INET, socket.AF_INET6)
    bound = listener.getsockname()[1] if is_tcp and listener.type == socket.SOCK_STREAM else 0
    if not bound or port not in (0, bound):
        listener.detach()
        raise ValueError(f"master_listen_fd must be a TCP socket that is bound to port {port}")
    listener.set_inheritable(False)
    listener.listen(socket.SOMAXCONN)
    return listener


def _serve(endpoint: TcpEndpoint, key: bytes, descriptor: int | None) -> _Tenancy:
    try:
        listener = (
            endpoint.listen() if descriptor is None else _adopt_listener(descriptor, endpoint.port)
        )
    except OSError as problem:
        if problem.errno == errno.EADDRINUSE:
            raise DistNetworkError(
                f"{endpoint} is taken by another program, job or store. Choose a free port, or "
                "pass multi_tenant=True to all stores of this process that are to share it."
            ) from None
        raise DistNetworkError(
            f"a TCPStore cannot listen at {endpoint}: {problem}. Choose another address or port."
        ) from None
    try:
        tenancy = _Tenancy(Server(listener, key))
    except BaseException:
        listener.close()
        raise
    try:
        tenancy.server.start()
    except BaseException:
        tenancy.server.stop()
        raise
    return tenancy


class _Handles:
    """What a store shares with its clones."""

    def __init__(self, client: Client, tenancy: _Tenancy | None, is_shared: bool = False) -> None:
        self.client = client
        self._own_server = tenancy.server if tenancy and not is_shared else None
        self._leases = [tenancy, lifetime.Lease(client.close)]

    def close(self) -> None:
        """Leaves little to the leases' finalizers, in which Python would swallow Ctrl-C."""
        self.client.close()
        if self._own_server is not None:
            self._own_server.stop()
        self._leases.clear()


class TCPStore(TableStore):
    """A store that the process with `is_master` serves, to all that hold the job's key.

    Args:
        host_name: The master's host. If it is a loopback name, the server listens only there.
        port: The master may give 0, and read the port that it got from `port`.
        world_size: How many open the store, the master included.
        timeout: For connecting, for the workers to come, and for each later wait.
        wait_for_workers: Whether the master returns only once `world_size` have opened the store.
        multi_tenant: Masters in one process that all set this share a port and its contents.
        master_listen_fd: A bound socket for the master to take over, instead of opening one.
        use_libuv: Has no effect.
    """

    def __init__(
        self,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        timeout: Timeout = limits.DEFAULT_TIMEOUT_S,
        wait_for_workers: bool = True,
        multi_tenant: bool = False,
        master_listen_fd: int | None = None,
        use_libuv: bool = True,
    ) -> None:
        reentry.check_may_call()
        if not isinstance(host_name, str):
            raise TypeError(f"host_name must be a str, not {host_name!r}")
        if not (host := host_name.strip().removeprefix("[").removesuffix("]")):
            raise ValueError("host_name is empty; give the name or address of the master's host")
        self._host = host_name
        self._port = arguments.whole_number("port", port, 0 if is_master else 1, 65535)
        users = arguments.user_count(world_size)
        self.set_timeout(timeout)
        endpoint = TcpEndpoint(host, self._port)
        if is_master:
            server = self._open_as_master(endpoint, multi_tenant, master_listen_fd)
        else:
            self._handles = _Handles(Client(endpoint, endpoint.key(), repr(self)), None)
        try:
            self._handles.client.join(max(self._timeout_s, limits.GRACE_S if is_master else 0))
            if is_master and wait_for_workers and users:
                server.wait_for_users(users, repr(self), self._timeout_s)
        except BaseException:
            self.close()
            raise

    def _open_as_master(
        self, endpoint: TcpEndpoint, is_shared: bool, descriptor: int | None
    ) -> Server:
        key = endpoint.key()
        if descriptor is None:
            endpoint.resolve(time.monotonic() + self._timeout_s)
        tenancy = (_shared_servers.rent if is_shared else _serve)(endpoint, key, descriptor)
        ip, self._port = tenancy.server.address
        own_ip = addresses.loopback() if ipaddress.ip_address(ip).is_unspecified else ip
        client = Client(TcpEndpoint(own_ip, self._port), key, repr(self))
        self._handles = _Handles(client, tenancy, is_shared)
        return tenancy.server

    def __repr__(self) -> str:
        return f"TCPStore({self._host!r}, {self._port})"

    @property
    def host(self) -> str:
        """The master's name or address."""
        return self._host

    @property
    def port(self) -> int:
        """The master's port. On a master that was given 0, this is the one that it picked."""
        return self._port

    def close(self) -> None:
        """Ends this store and its clones now, as dropping the last of them would."""
        self._handles.close()

    def _ask(self, request: Message, wait_s: float) -> Message:
        return self._handles.client.ask(request, wait_s)
