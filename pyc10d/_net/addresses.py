"""Which addresses to listen on and to advertise."""

import array
import contextlib
import fcntl
import ipaddress
import os
import queue
import socket
import struct
import threading
import time
from pathlib import Path

from pyc10d._net import settings
from pyc10d._net.stall_log import StallLog
from pyc10d._timeouts import SIGNAL_CHECK_S, backoff
from pyc10d.errors import DistBackendError, DistNetworkError, DistTimeoutError

_SIOCGIFCONF = 0x8912
_IFCONF, _IFREQ = struct.Struct("iP"), struct.Struct(f"16s4x4s{2 * struct.calcsize('P')}x")
_IPV6_GLOBAL_SCOPE, _IPV6_HOST_SCOPE = "00", "10"
# The least that a name server gets for an answer, however short the timeout.
_LOOK_UP_S = 1.0
_INTERFACE = "PYC10D_SOCKET_IFNAME"

_interface_fallback = _INTERFACE


def plain(ip: str) -> str:
    """Undoes the mapping of IPv4 addresses on a socket that serves both families."""
    return ip.removeprefix("::ffff:") if "." in ip else ip


def is_loopback(host: str) -> bool:
    """Whether the text itself says so. A name may mean loopback here and this host elsewhere."""
    try:
        return ipaddress.ip_address(plain(host)).is_loopback
    except ValueError:
        return host.lower().rstrip(".") in ("localhost", "ip6-localhost", "localhost.localdomain")


def family_of(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def loopback() -> str:
    for ip in ("127.0.0.1", "::1"):
        try:
            with socket.socket(family_of(ip)) as probe:
                probe.bind((ip, 0))
            return ip
        except OSError:
            continue
    raise DistNetworkError("this host has no loopback address; try `ip link set lo up`")


class UnresolvedError(DistNetworkError, DistTimeoutError):
    """A host's name did not resolve within the timeout."""


def _look_up(host: str, deadline: float) -> list[str]:
    """In a thread, since a name server that is silent makes getaddrinfo deaf to Ctrl-C."""
    outcome: queue.SimpleQueue[list[str] | Exception] = queue.SimpleQueue()

    def ask() -> None:
        try:
            found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            outcome.put([str(address[0]) for *_, address in found])
        except Exception as problem:
            outcome.put(problem)

    thread = threading.Thread(target=ask, name="pyc10d-resolver", daemon=True)
    try:
        thread.start()
    except RuntimeError as problem:
        raise DistBackendError(f"cannot resolve {host!r}: {problem}. Raise ulimit -u.") from None
    last_moment = max(deadline, time.monotonic() + _LOOK_UP_S)
    while time.monotonic() < last_moment:
        try:
            answer = outcome.get(timeout=SIGNAL_CHECK_S)
        except queue.Empty:
            continue
        thread.join()
        if isinstance(answer, Exception):
            raise answer
        return answer
    raise TimeoutError("the name server does not answer")


def resolve(host: str, deadline: float) -> list[str]:
    """Tries until the deadline: a container's name is often published after it has started."""
    with contextlib.suppress(ValueError):
        return [str(ipaddress.ip_address(host))]
    remedy = "Give the name or the IP address of rank 0's host."
    stall_log, cause = StallLog(), ""
    for _ in backoff(deadline, first_s=0.05, longest_s=1):
        try:
            # Ranks advertise the family that reached the master, and more hosts have IPv4.
            return sorted(dict.fromkeys(_look_up(host, deadline)), key=family_of)
        except UnicodeError:
            raise DistNetworkError(f"{host!r} cannot be a host's name. {remedy}") from None
        except OSError as problem:
            cause = f"for the master's address {host!r} to resolve ({problem}). {remedy}"
        stall_log.check(cause)
    raise UnresolvedError(f"timed out waiting {cause}")


def _ipv4_by_interface() -> list[tuple[str, str]]:
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            needed, _ = _IFCONF.unpack(fcntl.ioctl(probe, _SIOCGIFCONF, _IFCONF.pack(0, 0)))
            table = array.array("B", bytes(needed))
            request = _IFCONF.pack(needed, table.buffer_info()[0])
            filled, _ = _IFCONF.unpack(fcntl.ioctl(probe, _SIOCGIFCONF, request))
    except OSError:
        return []
    return [
        (os.fsdecode(name.partition(b"\0")[0]), socket.inet_ntoa(ip))
        for name, ip in _IFREQ.iter_unpack(table[:filled])
    ]


def _ipv6_by_interface() -> list[tuple[str, str]]:
    table = Path("/proc/net/if_inet6")
    rows = map(str.split, table.read_text().splitlines() if table.exists() else ())
    return [
        (name, str(ipaddress.IPv6Address(int(digits, 16))))
        for digits, _, _, scope, _, name in sorted(rows, key=lambda row: int(row[1], 16))
        if scope in (_IPV6_GLOBAL_SCOPE, _IPV6_HOST_SCOPE)
    ]


def _by_interface() -> list[tuple[str, str]]:
    return _ipv4_by_interface() + _ipv6_by_interface()


def of_this_host() -> list[str]:
    """All that another host might reach, IPv4 first."""
    return list(dict.fromkeys(ip for _, ip in _by_interface() if not is_loopback(ip)))


def heed_gloos_interface() -> None:
    """For a process in which pyc10d stands in for Gloo."""
    global _interface_fallback
    _interface_fallback = "GLOO_SOCKET_IFNAME"


def chosen_by_user() -> str | None:
    """The address of the first interface in PYC10D_SOCKET_IFNAME that has one."""
    variable = _INTERFACE if settings.text(_INTERFACE) else _interface_fallback
    wanted = settings.text(variable)
    if wanted is None:
        return None
    present = dict(reversed(_by_interface()))
    for name in map(str.strip, wanted.split(",")):
        if ip := present.get(name) or present.get(name.lower()):
            return ip
    raise ValueError(
        f"{variable}={wanted} names no interface with an address on "
        f"{socket.gethostname()}; choose from {', '.join(sorted(present))}"
    )
