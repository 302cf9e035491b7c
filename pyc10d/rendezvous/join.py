"""From a meeting to a started node: who shares a host, who listens where, and the links' key."""

import contextlib
import functools
import hmac
import operator
import os
from collections.abc import Callable
from dataclasses import dataclass

from pyc10d._native import KEY_BYTES, TRANSPORTS, Node, Peer
from pyc10d._net import addresses, settings, wire
from pyc10d._net.wire import Message
from pyc10d.errors import DistError, DistNetworkError
from pyc10d.rendezvous import meeting
from pyc10d.rendezvous.meeting import Meeting


@dataclass(frozen=True)
class Job:
    node: Node
    rank: int
    peers: list[Peer]
    is_crowded: bool  # this host's ranks outnumber the CPUs that they may use


def choose_transport(argument: object) -> str:
    source = "PYC10D_TRANSPORT" if argument is None else "transport"
    value = (settings.text(source) or "auto") if argument is None else argument
    name = str(value).strip().lower()
    if name not in TRANSPORTS:
        raise ValueError(f"{source} must be one of {', '.join(TRANSPORTS)}, not {value!r}")
    return name


def _first_rank_of_host(cards: list[Message], own: Message) -> int:
    for card in cards[: own["rank"]]:
        may_be_near = card["hint"] == own["hint"] or not (card["hint"] and own["hint"])
        if may_be_near and Node.is_near(card["id"]):
            return int(card["rank"])
    return int(own["rank"])


class _Joiner:
    def __init__(self, node: Node, rank: int, size: int, transport: str) -> None:
        self._node, self._transport = node, transport
        self._ports, self._chosen_ip = settings.port_range(), addresses.chosen_by_user()
        self._own: Message = meeting.introduction(rank, size) | {
            "id": node.id,
            "hint": meeting.host_hint(),
            "cpus": f"{sum(1 << cpu for cpu in os.sched_getaffinity(0)):x}",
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
        return {"ip": ip, "port": self._node.listen(ip, *self._ports)}

    def join_alone(self) -> Job:
        peers = [Peer(self._node.id, 0, "", 0, self._own["label"])]
        self._node.start(peers, 0, self._transport, os.urandom(KEY_BYTES))
        return Job(self._node, 0, peers, is_crowded=False)

    def join(self, venue: Meeting) -> Job:
        cards = venue.exchange(self._own)
        for card in cards:
            meeting.check_agreement(cards[0], card, "transport", "transport")
        rank = self._own["rank"]
        own_host = _first_rank_of_host(cards, self._own)
        hosts = [other["host"] for other in venue.exchange({"host": own_host})]
        try:
            seat = self._listen(hosts, venue.own_ip())
        except DistError as error:
            seat = wire.pack_error(type(error)(f"{meeting.name(self._own)}: {error}", [rank]))
        seats = venue.exchange(seat)
        peers, cpus = [], []
        for card, host, other in zip(cards, hosts, seats, strict=True):
            wire.raise_if_error(other)
            peers.append(Peer(card["id"], host, other["ip"], other["port"], card["label"]))
            if host == own_host:
                cpus.append(int(card["cpus"], 16))
        # The salt binds the key to this one job. Over a private channel it is the whole secret.
        key = hmac.digest(venue.key, bytes.fromhex(cards[0]["salt"]), "sha256")
        self._node.start(peers, rank, self._transport, key)
        usable = functools.reduce(operator.or_, cpus).bit_count()
        return Job(self._node, rank, peers, is_crowded=len(cpus) > usable)


def join(rank: int, size: int, transport: str, open_meeting: Callable[[], Meeting]) -> Job:
    node = Node()
    try:
        joiner = _Joiner(node, rank, size, transport)
        if size == 1:
            return joiner.join_alone()
        with contextlib.closing(open_meeting()) as venue:
            return joiner.join(venue)
    except BaseException:
        node.close()
        raise
