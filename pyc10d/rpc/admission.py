"""How a worker gets into a job that has no world size. Both ends of the conversation are here.

    newcomer                    server, which is the oldest member that can listen
    hello                  ->   checks the version and the transport
                           <-   the members, from which the newcomer finds its host
    name, rank and address ->   gives it an index, and tells the members
                           <-   the index, the members, and the salt of the job's key

The messages are those of the rendezvous, so a process of a job with a world size is told why it
does not fit.
"""

import contextlib
import hmac
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pyc10d._native import KEY_BYTES, Context, Peer
from pyc10d._net import addresses, settings
from pyc10d._net.authenticate import Authenticator
from pyc10d.errors import (
    DistError,
    DistNetworkError,
    DistTimeoutError,
    MismatchError,
    PeerLostError,
)
from pyc10d.rendezvous import client, limits, protocol, standing
from pyc10d.rendezvous.protocol import Message
from pyc10d.rendezvous.standing import Place

# So many workers can join in a job's life. A place in the tables costs no memory until it is used.
CAPACITY = 1 << 16
FIRST_HOST = 0

_NO_SIZE = "none (its workers join and leave)"
# For the rest of a message that has begun to arrive, and for an answer to leave.
_MESSAGE_S = 2.0
# The worker whose name or rank a newcomer wants may have died a moment ago.
_TAKEN_S = 2.0
_RETRY_S = 0.05

_log = logging.getLogger("pyc10d.rpc")


class Member(NamedTuple):
    slot: int  # its index in the peer table, which is also its age
    name: str
    id: int
    peer: Peer


def _members(listed: list[Message]) -> list[Member]:
    return [Member(m["slot"], m["name"], m["id"], Peer(*m["peer"])) for m in listed]


@dataclass(frozen=True)
class Admitted:
    """A started context, and what its owner knows of the job."""

    place: Place
    context: Context
    own: Member
    members: list[Member]
    hello: Message
    salt: str
    route: str | None  # to the first host, from another
    authenticator: Authenticator | None  # of the job's first member

    def reachable(self, peer: Peer) -> Peer:
        if peer.ip not in standing.ANY_IPS:
            return peer
        return peer._replace(ip=self.route or addresses.loopback())


def _host_and_ip(context: Context, peers: list[Peer], connection: socket.socket) -> tuple[int, str]:
    if near := next((peer for peer in peers if Context.is_near(peer.id)), None):
        return near.host, near.ip
    if connection.family == socket.AF_UNIX:
        raise ConnectionError("the job has just ended")
    # Two who come from a new host at once get two numbers for it, and merely use TCP.
    ip = addresses.chosen_by_user() or addresses.plain(connection.getsockname()[0])
    return context.id >> 33 | 1, ip


class _Newcomer:
    def __init__(
        self, place: Place, name: str, rank: int, transport: str, timeout_s: float
    ) -> None:
        self._place, self._name, self._rank, self._transport = place, name, rank, transport
        self._hello = protocol.hello(rank, 0) | {"size": _NO_SIZE, "transport": transport}
        self.deadline, self.refused_until = time.monotonic() + timeout_s, math.inf
        self.refusal: MismatchError | None = None

    def attempt(self) -> Admitted:
        """Each has a context of its own, so members who heard of a failed one see it end."""
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._place.presence.withdraw)
            context = on_failure.enter_context(contextlib.closing(Context()))
            found = standing.dial_or_start(self._place, self.deadline)
            if isinstance(found, Authenticator):
                on_failure.callback(found.close, set())
                peer = self._listen(context, FIRST_HOST, self._place.first_ip())
                own = Member(0, self._name, self._rank, peer)
                admitted = self._start(context, [own], os.urandom(KEY_BYTES).hex(), None, found)
            else:
                with found:
                    admitted = self._join(context, found)
            on_failure.pop_all()
        return admitted

    def _listen(self, context: Context, host: int, ip: str) -> Peer:
        if self._transport == "shm":
            if host != FIRST_HOST:
                raise DistNetworkError(
                    "the transport 'shm' needs all workers on one host, and this one is not on "
                    "the others'. Use 'auto', which adds TCP between hosts."
                )
            return Peer(context.id, host, "", 0, self._hello["label"])
        port = context.listen(ip, *settings.port_range())
        return Peer(context.id, host, ip, port, self._hello["label"])

    def _join(self, context: Context, connection: socket.socket) -> Admitted:
        self._place.presence.show()
        left_s = self.deadline - time.monotonic()
        try:
            server = client.Client(connection, b"", self._hello, left_s, self.deadline)
            peers = [each.peer for each in _members(server.exchange({}))]
            host, ip = _host_and_ip(context, peers, connection)
            route = (
                None
                if host == FIRST_HOST
                else self._place.route_to_first(connection, self.deadline)
            )
            own = Member(-1, self._name, self._rank, self._listen(context, host, ip))
            secret, *listed = server.exchange(own._asdict())
        except (PeerLostError, DistTimeoutError):
            raise ConnectionError("the worker that admits newcomers is gone or silent") from None
        if "taken" in secret:
            self.refusal = MismatchError(secret["taken"], [self._rank])
            self.refused_until = min(self.refused_until, time.monotonic() + _TAKEN_S)
            if time.monotonic() < self.refused_until:
                raise ConnectionError(secret["taken"])
            raise self.refusal
        return self._start(context, _members(listed), secret["salt"], route, None)

    def _start(
        self,
        context: Context,
        members: list[Member],
        salt: str,
        route: str | None,
        first: Authenticator | None,
    ) -> Admitted:
        own = next(each for each in members if each.peer.id == context.id)
        limits.raise_descriptor_limit(len(members))
        key = hmac.digest(self._place.key, bytes.fromhex(salt), "sha256")
        admitted = Admitted(self._place, context, own, members, self._hello, salt, route, first)
        peers = {each.slot: admitted.reachable(each.peer) for each in members}
        context.start_with_room(peers, own.slot, CAPACITY, self._transport, key)
        return admitted


def join(place: Place, name: str, rank: int, transport: str, timeout_s: float) -> Admitted:
    """Joins the job at that place, or starts one."""
    newcomer = _Newcomer(place, name, rank, transport, timeout_s)
    try:
        return client.keep_trying(newcomer.attempt, place, newcomer.deadline)
    except DistTimeoutError:
        if newcomer.refusal and newcomer.deadline <= newcomer.refused_until:
            raise newcomer.refusal from None
        raise


class Server:
    """A thread that admits newcomers, one at a time. One that is silent holds up nobody.

    `admit` gives the members with the newcomer among them, or else why its name or rank is taken.
    `on_listening` is called on the thread once newcomers can connect, before it admits any.
    """

    def __init__(
        self,
        own: Admitted,
        members: Callable[[], list[Member]],
        admit: Callable[[Member], list[Member] | str],
        on_listening: Callable[[], None],
    ) -> None:
        self._own, self._members, self._admit = own, members, admit
        self._on_listening = on_listening
        self._authenticator = own.authenticator
        self._is_stopping = threading.Event()
        self._wake, self._woken = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name="pyc10d admission", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self, timeout_s: float) -> None:
        """May be repeated."""
        self._is_stopping.set()
        with contextlib.suppress(OSError):
            self._wake.send(b"\0", socket.MSG_NOSIGNAL)
        if self._thread is not threading.current_thread():
            self._thread.join(timeout_s)

    def close_sockets(self) -> None:
        """Also for a forked child, which must not keep the port when its parent has gone."""
        if self._authenticator:
            self._authenticator.close(keeping=set())
        self._wake.close()
        self._woken.close()

    def _run(self) -> None:
        has_warned, pause_s = False, _RETRY_S
        while not self._is_stopping.is_set():
            try:
                if self._authenticator is None:
                    self._authenticator = self._own.place.listen()
                    self._on_listening()
                self._serve(self._authenticator)
            except (OSError, MemoryError, DistError) as problem:
                if pause_s >= 1 and not has_warned:
                    has_warned = True
                    _log.warning("no worker can join at %s for now: %s", self._own.place, problem)
                self._is_stopping.wait(pause_s)
                pause_s = min(2 * pause_s, 1)
        self.close_sockets()

    def _serve(self, authenticator: Authenticator) -> None:
        authenticator.wake_on(self._woken)
        while not self._is_stopping.is_set():
            for connection in authenticator.select(math.inf):
                if not self._is_stopping.is_set() and authenticator.advance(connection):
                    try:
                        request = protocol.receive(connection, time.monotonic() + _MESSAGE_S)
                        answer = self._answer(request)
                        protocol.send(connection, answer, time.monotonic() + _MESSAGE_S)
                    except (OSError, ValueError, KeyError, TypeError):
                        authenticator.drop(connection)

    def _answer(self, request: Message) -> Message:
        try:
            if "version" in request:
                protocol.check_agreement(self._own.hello, request, "version", "pyc10d version")
                protocol.check_agreement(self._own.hello, request, "size", "world size")
                protocol.check_agreement(self._own.hello, request, "transport", "transport")
                return {"ip": self._own.own.peer.ip}
            if not request:
                return {"messages": [each._asdict() for each in self._members()]}
            if isinstance(outcome := self._admit(*_members([request])), str):
                return {"messages": [{"taken": outcome}]}
            return {"messages": [{"salt": self._own.salt}, *(each._asdict() for each in outcome)]}
        except DistError as error:
            return protocol.pack_error(error)
