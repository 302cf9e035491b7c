"""Which addresses to listen on and to advertise."""

import fcntl
import ipaddress
import socket
import struct
from pathlib import Path

from pyc10d._net import settings
from pyc10d.errors import DistNetworkError

_SIOCGIFADDR = 0x8915
_IPV6_GLOBAL_SCOPE, _IPV6_HOST_SCOPE = "00", "10"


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


def resolve(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as problem:
        raise DistNetworkError(
            f"cannot resolve the master's address {host!r}: {problem}. "
            "Give the name or the IP address of rank 0's host."
        ) from None
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


def _of_interface(name: str) -> str | None:
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
        return socket.inet_ntoa(answer[20:24])
    except OSError:
        table = Path("/proc/net/if_inet6")
    for line in table.read_text().splitlines() if table.exists() else ():
        digits, _, _, scope, _, interface = line.split()
        if interface == name and scope in (_IPV6_GLOBAL_SCOPE, _IPV6_HOST_SCOPE):
            return str(ipaddress.IPv6Address(int(digits, 16)))
    return None


def chosen_by_user() -> str | None:
    """The address of the first interface in PYC10D_SOCKET_IFNAME that has one."""
    wanted = settings.text("PYC10D_SOCKET_IFNAME")
    if wanted is None:
        return None
    present = {name: ip for _, name in socket.if_nameindex() if (ip := _of_interface(name))}
    for name in map(str.strip, wanted.split(",")):
        if ip := present.get(name) or present.get(name.lower()):
            return ip
    raise ValueError(
        f"PYC10D_SOCKET_IFNAME={wanted} names no interface with an address on "
        f"{socket.gethostname()}; choose from {', '.join(present)}"
    )
