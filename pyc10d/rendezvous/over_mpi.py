"""Meeting through an MPI communicator. Only collectives are used, so no receive of the program's
can take a message. MPI is private to the job, which makes the invitation's random id its key."""

import contextlib
import json
import time
from typing import Any

from pyc10d._net import keys, wire
from pyc10d._net.stall_log import StallLog
from pyc10d._net.wire import Message
from pyc10d._timeouts import backoff
from pyc10d.errors import DistError, DistTimeoutError, MismatchError
from pyc10d.rendezvous import entrance, invitation
from pyc10d.rendezvous.meeting import Meeting
from pyc10d.rendezvous.star_guest import StarGuest
from pyc10d.rendezvous.star_host import StarHost

_INVITATION_BYTES = 4096
# Rank 0 is known to be listening, so longer would only delay the news of a firewall.
_REACH_S = 30.0
_WHERE = "the address that it sent over MPI"

# A collective cannot be cancelled, so MPI may yet write to the buffers of one that was given up.
_unfinished: list[object] = []


def _wait(request: Any, buffers: object, deadline: float) -> None:
    _unfinished.append(held := (request, buffers))
    stall_log = StallLog()
    awaited = (
        "for the other ranks of the MPI communicator; MPI does not say which. Check that all of "
        "them make this call, or raise the timeout."
    )
    for _ in backoff(deadline, first_s=0.0001, longest_s=0.01):
        if request.Test():
            _unfinished[:] = [other for other in _unfinished if other is not held]
            return
        stall_log.check(awaited)
    raise DistTimeoutError(f"timed out waiting {awaited}")


def _all_gather(comm: Any, flag: bool, deadline: float) -> list[bool]:
    own, flags = bytes([flag]), bytearray(comm.Get_size())
    _wait(comm.Iallgather(own, flags), (own, flags), deadline)
    return list(map(bool, flags))


def _broadcast(comm: Any, message: Message, root: int, deadline: float) -> Message:
    buffer = bytearray(json.dumps(message).encode().ljust(_INVITATION_BYTES))
    _wait(comm.Ibcast(buffer, root), buffer, deadline)
    received: Message = json.loads(buffer)
    wire.raise_if_error(received)
    return received


def meet(comm: Any, own: Message, timeout_s: float) -> Meeting:
    deadline, job_key = time.monotonic() + timeout_s, keys.from_variable() or b""
    is_rank_0 = _all_gather(comm, own["rank"] == 0, deadline)
    if not any(is_rank_0):
        raise MismatchError("no process claims rank 0. Number the ranks from 0.", [0])
    if comm.Get_rank() != (root := is_rank_0.index(True)):
        sent = _broadcast(comm, {}, root, deadline)
        if not all(_all_gather(comm, invitation.is_near(sent), deadline)):
            sent = _broadcast(comm, {}, root, deadline)
        patience = min(deadline, time.monotonic() + _REACH_S)
        connection = entrance.keep_trying(
            lambda: invitation.enter(sent, job_key, patience), _WHERE, patience
        )
        return StarGuest(connection, invitation.key_of(sent, job_key), own, timeout_s, deadline)

    reception = invitation.Reception(job_key, own["label"])
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(reception.doorway.close, keeping=set())
        _broadcast(comm, reception.invitation, root, deadline)
        if not all(_all_gather(comm, True, deadline)):
            try:
                reception.open_to_other_hosts()
                message = reception.invitation
            except DistError as error:
                message = wire.pack_error(error)
            _broadcast(comm, message, root, deadline)
        on_failure.pop_all()
    return StarHost(_WHERE, reception.doorway, reception.key, own, timeout_s, deadline)
