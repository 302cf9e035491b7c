"""One attempt to make a larger group, on the members' side and on a newcomer's.

All make a new context, by the usual rendezvous. The members carry its messages in collectives on
their old group, and each passes them on to the newcomers that it sponsors. They then agree on
whether all of them have the new group. Until then the old one is untouched, so a newcomer that dies
or freezes costs only the attempt.

A newcomer counts itself in only after a barrier on the new group, which shows that every member has
adopted it. If the barrier fails, it leaves for certain. So newcomers never give a quorum to members
that the others have left behind.
"""

import contextlib
import json
import os
import time
from dataclasses import dataclass

import numpy as np

from pyc10d._net import addresses
from pyc10d.errors import DistBackendError, DistError, DistNetworkError, PeerLostError
from pyc10d.group import shrink, tracing
from pyc10d.group.communicator import Communicator
from pyc10d.group.process_group import ProcessGroup, communicator_of
from pyc10d.group.world import World
from pyc10d.reduce_op import ReduceOp
from pyc10d.rendezvous.join import Job, join
from pyc10d.rendezvous.join_address import Member
from pyc10d.rendezvous.join_server import JoinServer, Newcomer
from pyc10d.rendezvous.newcomer import Applicant, Invitation
from pyc10d.rendezvous.protocol import Message

LABEL = b"grow"
# A process that the members reach but cannot connect to must not hold them up for ever.
_MOST_ATTEMPTS = 5


def patience_s(communicator: Communicator) -> float:
    """For a call that another member makes only after it has waited for newcomers."""
    return communicator.options.timeout_s + 3 * shrink.silence_s(communicator)


def all_gather(communicator: Communicator, message: Message) -> list[Message]:
    own, timeout_s = json.dumps(message).encode(), patience_s(communicator)
    length = np.array([len(own)], np.int64)
    communicator.call("all_reduce", length, op=ReduceOp.MAX, timeout_s=timeout_s, label=LABEL)
    padded = np.frombuffer(own.ljust(int(length[0])), np.uint8)
    table = np.empty((communicator.size, len(padded)), np.uint8)
    communicator.call("all_gather_into_tensor", table, padded, timeout_s=timeout_s, label=LABEL)
    return [json.loads(row.tobytes()) for row in table]


@dataclass(frozen=True)
class Plan:
    size: int
    joined: list[int]
    sponsored: dict[int, Newcomer]  # by rank
    reached_ip: str | None  # at which a newcomer has reached some member


class _NewcomerLostError(Exception):
    """Raised on all members alike."""


class _Relay:
    """The rendezvous of a member. Its rank in the new group is its name in the old one."""

    def __init__(self, old: Communicator, plan: Plan, key: bytes, own_ip: str | None) -> None:
        self._old, self._plan, self.key, self._own_ip = old, plan, key, own_ip

    def exchange(self, message: Message) -> list[Message]:
        old, sponsored = self._old, self._plan.sponsored
        deadline = time.monotonic() + shrink.silence_s(old)
        own = {str(rank): newcomer.hear(deadline) for rank, newcomer in sponsored.items()}
        parts = all_gather(old, own | {str(old.names[old.rank]): message})
        by_rank = {int(rank): each for part in parts for rank, each in part.items()}
        if None in by_rank.values():
            raise _NewcomerLostError
        messages = [by_rank[rank] for rank in range(self._plan.size)]
        deadline = time.monotonic() + shrink.silence_s(old)
        for newcomer in sponsored.values():
            newcomer.tell({"messages": messages}, deadline)
        return messages

    def own_ip(self) -> str | None:
        return self._own_ip

    def close(self) -> None:
        for newcomer in self._plan.sponsored.values():
            newcomer.connection.close()


def _form(rendezvous: _Relay | Invitation, terms: Message, rank: int, server: JoinServer) -> World:
    with contextlib.closing(rendezvous):
        listed = rendezvous.exchange({"member": server.own})
        job: Job = join(rank, terms["size"], terms["transport"], lambda: rendezvous)
    world = World(job, terms["world_timeout_s"], terms["backend"], list(range(terms["size"])))
    world.join_members = [Member(*each["member"]) for each in listed]
    try:
        group = world.create_first(
            terms["id"], terms["timeout_s"], terms["silence_s"], terms["keeps_going"]
        )
    except BaseException:
        job.context.close()
        raise
    group.joined = terms["joined"]
    return world


def _discard(world: World | None) -> None:
    if world is not None:
        shrink.discard(world.first)
        world.job.context.close()
        tracing.finish(world.job)


def _invite(home: World, old: Communicator, plan: Plan, group_id: int) -> World | None:
    server, peer = home.join_server, home.job.peers[home.job.rank]
    assert server is not None
    own_ip = plan.reached_ip if not peer.ip or addresses.is_loopback(peer.ip) else peer.ip
    terms = {
        "job": server.job,
        "id": group_id,
        "size": plan.size,
        "joined": plan.joined,
        "backend": home.backend,
        "transport": home.job.transport,
        "keeps_going": old.options.keeps_going,
        "timeout_s": old.options.timeout_s,
        "world_timeout_s": home.timeout_s,
        "silence_s": shrink.silence_s(old),
        "patience_s": patience_s(old),
        "sponsor_ip": own_ip,
        "sponsor_host": server.own.host,
    }
    for rank, newcomer in plan.sponsored.items():
        newcomer.tell(terms | {"rank": rank}, time.monotonic())
    try:
        return _form(_Relay(old, plan, server.key, own_ip), terms, old.names[old.rank], server)
    except (_NewcomerLostError, PeerLostError, TimeoutError):
        return None  # if a member is the cause, the old group's next call says so
    except (DistNetworkError, DistBackendError) as error:
        if error.ranks and set(error.ranks) <= set(plan.joined):
            return None
        raise


def admit(home: World, group: ProcessGroup, plan: Plan) -> World | None:
    """All members of the group call this, and all that stay in touch get a world, or all None."""
    old = communicator_of(group)
    # The agreement retires the group that carries it, so it gets one of its own.
    home.admissions[old.options.id] += 1
    attempt = -home.admissions[old.options.id]  # a shrink's attempts count upwards
    try:
        voters = home.create_successor(
            group, list(range(old.size)), attempt, patience_s(old), keeps_names=True
        )
    except DistError:
        old.retire()  # the others may have it
        raise
    new = None
    try:
        try:
            new = _invite(home, old, plan, communicator_of(voters).options.id)
        finally:
            is_agreed = shrink.is_unanimous(home, voters, new is not None)
        if is_agreed:
            return new
    except BaseException:
        _discard(new)
        raise
    finally:
        shrink.discard(voters)
    _discard(new)
    return None


def _accept(invitation: Invitation) -> World:
    terms = invitation.terms
    own = Member(int.from_bytes(os.urandom(8)), invitation.own_host())
    server = JoinServer(terms["job"], own, invitation.key)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(invitation.close)
        on_failure.callback(server.close)
        server.open()
        world = _form(invitation, terms, terms["rank"], server)
        on_failure.callback(tracing.finish, world.job)
        on_failure.callback(world.close, world.groups, False, None)
        communicator_of(world.first).call("barrier", timeout_s=terms["patience_s"])
        world.join_server = server
        on_failure.pop_all()
    return world


def enter(applicant: Applicant, timeout_s: float) -> World:
    """The newcomer's side. After an attempt that fails, it waits for the next."""
    deadline, failures = time.monotonic() + timeout_s, 0
    while True:
        invitation = applicant.await_invitation(deadline)
        try:
            return _accept(invitation)
        except (PeerLostError, TimeoutError) as error:
            if (failures := failures + 1) == _MOST_ATTEMPTS:
                raise DistNetworkError(
                    f"this process was invited {failures} times, but never got into the job. Check "
                    f"that it and every member can reach each other. The last time, {error}"
                ) from None
