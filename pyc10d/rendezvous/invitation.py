"""Meeting where rank 0's address is not known beforehand.

Rank 0 sends an invitation by some other means. Ranks of its host come to a Unix socket, and a TCP
port is opened only for ranks elsewhere. They try all of rank 0's addresses, so the one that they
settle on is known to work.
"""

import contextlib
import errno
import hmac
import os
import selectors
import socket
import time
from collections.abc import Generator

from pyc10d._net import addresses, places, settings
from pyc10d._net.doorway import Doorway
from pyc10d._net.places import UnixPlace
from pyc10d._net.wire import Message
from pyc10d.errors import AuthenticationError, DistNetworkError
from pyc10d.rendezvous import entrance

# Addresses are tried in order, and one that stays silent holds up the next only for this long.
_HEAD_START_S = 0.25
_CONNECT_S = 3.0
_MOST_ADDRESSES = 64


def key_of(invitation: Message, job_key: bytes) -> bytes:
    """Opens this meeting alone, so a stale invitation leads into no later one at its address."""
    return hmac.digest(job_key, f"meeting {invitation['id']}".encode(), "sha256")


def _listen(ip: str | None) -> socket.socket:
    first, last = settings.port_range()
    for port in range(first, last + 1):
        try:
            return places.listen(ip, port)
        except OSError as problem:
            if problem.errno != errno.EADDRINUSE:
                raise DistNetworkError(f"rank 0 cannot listen: {problem}", [0]) from None
    raise DistNetworkError(
        f"every port from {first} to {last} is taken on rank 0's host; widen PYC10D_PORT_RANGE", [0]
    )


class Reception:
    """Rank 0's listeners, and the invitation that leads to them."""

    def __init__(self, job_key: bytes, label: str) -> None:
        self.invitation: Message = {"id": os.urandom(32).hex(), "label": label}
        self.key = key_of(self.invitation, job_key)
        self.doorway = Doorway(UnixPlace(self.invitation["id"]).listen(), self.key)

    def open_to_other_hosts(self) -> None:
        if "port" in self.invitation:
            return
        chosen = addresses.chosen_by_user()
        listener = _listen(chosen)
        self.doorway.add_listener(listener)
        ips = [chosen] if chosen else addresses.of_this_host()[:_MOST_ADDRESSES]
        self.invitation |= {"port": listener.getsockname()[1], "ips": ips or [addresses.loopback()]}


def _connections(ips: list[str], port: int) -> Generator[socket.socket, None, None]:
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


def _enter_by_tcp(invitation: Message, key: bytes, deadline: float) -> socket.socket:
    # An address that this host has too, such as that of Docker's bridge, would lead back here.
    own, port = addresses.of_this_host(), invitation["port"]
    ips = [ip for ip in invitation["ips"] if ip not in own] or invitation["ips"]
    with contextlib.closing(_connections(ips, port)) as connections:
        for connection in connections:
            patience = min(deadline, time.monotonic() + _CONNECT_S)
            # From here, the address may be some other machine's.
            with contextlib.suppress(OSError, AuthenticationError, DistNetworkError):
                return entrance.prove(connection, key, "", patience)
    raise ConnectionError(
        f"{invitation['label']} does not admit this rank at port {port} of {', '.join(ips)}; "
        "see to the firewall, PYC10D_PORT_RANGE, PYC10D_SOCKET_IFNAME and PYC10D_JOB_KEY"
    )


def is_near(invitation: Message) -> bool:
    """Whether its Unix socket is there. Only trying tells one host from a clone of it."""
    return UnixPlace(invitation["id"]).is_listening()


def enter(invitation: Message, job_key: bytes, deadline: float) -> socket.socket:
    """Raises OSError if the invitation leads nowhere, for now or for good."""
    key, place = key_of(invitation, job_key), UnixPlace(invitation["id"])
    if "port" in invitation and not is_near(invitation):
        return _enter_by_tcp(invitation, key, deadline)
    return entrance.prove(place.connect(deadline), key, place, deadline)
