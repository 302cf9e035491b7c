"""From a rendezvous to a started context: the hosts, who listens where, and the links' key."""

import collections
import contextlib
import functools
import hmac
import operator
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pyc10d._native import KEY_BYTES, TRANSPORTS, Context, Peer
from pyc10d._net import addresses, settings
from pyc10d.errors import DistError, DistNetworkError
from pyc10d.rendezvous import limits, protocol
from pyc10d.rendezvous.protocol import Message, Rendezvous


@dataclass(frozen=True)
class Job:
    context: Context
    rank: int
    peers: list[Peer]
    is_oversubscribed: bool  # this host's ranks outnumber the CPUs, or the quota, that they may use
    transport: str
    master_host: str | None = None  # a name that the user gave, and that other hosts may know


def choose_transport(argument: object) -> str:
    source = "PYC10D_TRANSPORT" if argument is None else "transport"
    value = (settings.text(source) or "auto") if argument is None else argument
    name = str(value).strip().lower()
    if name not in TRANSPORTS:
        raise ValueError(f"{source} must be one of {', '.join(TRANSPORTS)}, not {value!r}")
    return name


def host_hint() -> str:
    """Equal wherever a Unix socket could connect, so that few are tried.

    It proves nothing: the clones of a virtual machine have the same.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.readlink('/proc/self/ns/net')}"
    except OSError:
        return ""


def _first_rank_of_host(hellos: list[Message], own: Message) -> int:
    for hello in hellos[: own["rank"]]:
        may_be_near = hello["hint"] == own["hint"] or not (hello["hint"] and own["hint"])
        if may_be_near and Context.is_near(hello["id"]):
            return int(hello["rank"])
    return int(own["rank"])


def _throttled_ranks(hellos: list[Message]) -> list[int]:
    """Those in a cgroup whose quota is less than a CPU for each of its ranks."""
    sharers = collections.Counter(cgroup for hello in hellos for cgroup in hello["quotas"])
    return [
        hello["rank"]
        for hello in hellos
        if any(sharers[cgroup] > cpus for cgroup, cpus in hello["quotas"].items())
    ]


class _Joiner:
    def __init__(self, context: Context, rank: int, size: int, transport: str) -> None:
        self._context, self._transport = context, transport
        self._ports, self._chosen_ip = settings.port_range(), addresses.chosen_by_user()
        self._own: Message = protocol.hello(rank, size) | {
            "id": context.id,
            "hint": host_hint(),
            "cpus": f"{sum(1 << cpu for cpu in os.sched_getaffinity(0)):x}",
            "quotas": limits.cpu_quotas(),
            "transport": transport,
            "salt": os.urandom(KEY_BYTES).hex() if rank == 0 else None,
        }

    def _listen(self, hosts: list[int], route_ip: str | None) -> Message:
        if self._transport == "shm":
            if hosts[self._own["rank"]] != 0:
                raise DistNetworkError(
                    "the transport 'shm' needs all ranks on one host, and this one is not on "
                    "rank 0's. Use 'auto', which adds TCP between hosts."
                )
            return {"ip": "", "port": 0}
        ip = (self._chosen_ip or route_ip if any(hosts) else None) or addresses.loopback()
        return {"ip": ip, "port": self._context.listen(ip, *self._ports)}

    def join_alone(self) -> Job:
        peers = [Peer(self._context.id, 0, "", 0, self._own["label"])]
        self._context.start(peers, 0, self._transport, os.urandom(KEY_BYTES))
        return Job(self._context, 0, peers, False, self._transport)

    def join(self, rendezvous: Rendezvous) -> Job:
        hellos = rendezvous.exchange(self._own)
        for hello in hellos:
            protocol.check_agreement(hellos[0], hello, "transport", "transport")
        rank = self._own["rank"]
        own_host = _first_rank_of_host(hellos, self._own)
        hosts = [other["host"] for other in rendezvous.exchange({"host": own_host})]
        try:
            listener = self._listen(hosts, rendezvous.own_ip())
        except DistError as error:
            listener = protocol.pack_error(
                type(error)(f"{protocol.name(self._own)}: {error}", [rank])
            )
        listeners = rendezvous.exchange(listener)
        peers, cpus = [], []
        for hello, host, other in zip(hellos, hosts, listeners, strict=True):
            protocol.raise_if_error(other)
            peers.append(Peer(hello["id"], host, other["ip"], other["port"], hello["label"]))
            if host == own_host:
                cpus.append(int(hello["cpus"], 16))
        # The salt binds the key to this one job. Over a private channel it is the whole secret.
        key = hmac.digest(rendezvous.key, bytes.fromhex(hellos[0]["salt"]), "sha256")
        self._context.start(peers, rank, self._transport, key)
        usable = functools.reduce(operator.or_, cpus).bit_count()
        throttled = _throttled_ranks(hellos)
        if rank in throttled:
            self._context.note_throttling()
        # The same on all ranks of a host, since they choose their methods by it.
        is_short = len(cpus) > usable or any(hosts[other] == own_host for other in throttled)
        return Job(self._context, rank, peers, is_short, self._transport)


def join(rank: int, size: int, transport: str, open_rendezvous: Callable[[], Rendezvous]) -> Job:
    limits.raise_descriptor_limit(size)
    context = Context()
    try:
        joiner = _Joiner(context, rank, size, transport)
        if size == 1:
            return joiner.join_alone()
        with contextlib.closing(open_rendezvous()) as rendezvous:
            return joiner.join(rendezvous)
    except BaseException:
        context.close()
        raise
