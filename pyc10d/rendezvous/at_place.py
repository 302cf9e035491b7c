"""Meeting at a socket whose address every rank knows beforehand."""

import errno
import time

from pyc10d._net import addresses
from pyc10d._net.doorway import Doorway
from pyc10d._net.places import Place, TcpPlace
from pyc10d._net.wire import Message
from pyc10d.errors import DistError, DistNetworkError, MismatchError
from pyc10d.rendezvous import entrance
from pyc10d.rendezvous.meeting import Meeting
from pyc10d.rendezvous.star_guest import StarGuest
from pyc10d.rendezvous.star_host import StarHost

_RIVAL_S = 1.0


def _hint(place: Place, is_rank_0: bool) -> str:
    """Some cluster operators give rank 0 alone the address localhost."""
    if not isinstance(place, TcpPlace) or place.is_on_one_host:
        return ""
    remedy = "give every rank, rank 0 too, a MASTER_ADDR by which other hosts reach rank 0's."
    if not addresses.is_loopback(place.host):
        return "" if is_rank_0 else f" If rank 0 was given a loopback address, {remedy}"
    return f" {place.host} is a loopback address, so if the job spans hosts, {remedy}"


def _visit(place: Place, own: Message, timeout_s: float) -> Meeting:
    key, deadline = place.key(), time.monotonic() + timeout_s
    connection = entrance.keep_trying(
        lambda: entrance.prove(place.connect(deadline), key, place, deadline),
        place,
        deadline,
        _hint(place, False),
    )
    return StarGuest(connection, key, own, timeout_s, deadline)


def _host(place: Place, own: Message, timeout_s: float) -> Meeting:
    key, deadline = place.key(), time.monotonic() + timeout_s
    if isinstance(place, TcpPlace):
        place.resolve(deadline)
    try:
        listener = place.listen()
    except OSError as problem:
        if problem.errno != errno.EADDRINUSE:
            raise DistNetworkError(
                f"rank 0 cannot listen at {place}: {problem}. Choose another address or port."
            ) from None
    else:
        doorway = Doorway(listener, key)
        return StarHost(place, doorway, key, own, timeout_s, deadline, hint=_hint(place, True))
    try:
        _visit(place, own, _RIVAL_S)  # if a second rank 0 is there, all ranks are told
    except DistError as error:
        if isinstance(error, MismatchError):
            raise MismatchError(f"{place} is taken: {error}", error.ranks) from None
    raise DistNetworkError(f"{place} is taken by another program or job; choose a free port")


def meet(place: Place, own: Message, timeout_s: float) -> Meeting:
    return (_host if own["rank"] == 0 else _visit)(place, own, timeout_s)
