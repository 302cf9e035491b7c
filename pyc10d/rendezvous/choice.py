"""Chooses the way to meet, from the arguments and the launcher."""

import contextlib
import errno
from urllib.parse import urlsplit

from pyc10d._net import settings
from pyc10d._net.places import Place, TcpPlace, UnixPlace
from pyc10d._net.wire import Message
from pyc10d.errors import DistError, DistNetworkError, MismatchError
from pyc10d.rendezvous import meeting
from pyc10d.rendezvous.launcher import Launch
from pyc10d.rendezvous.meeting import Meeting
from pyc10d.rendezvous.star_guest import StarGuest
from pyc10d.rendezvous.star_host import StarHost

_RIVAL_S = 1.0


def _place_from_url(url: str, launch: Launch) -> Place:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme == "tcp" and parts.hostname and parts.port:
            return TcpPlace(parts.hostname, parts.port, launch.is_on_one_host)
    raise ValueError(f"init_method must be 'env://' or 'tcp://HOST:PORT', not {url!r}")


def _place_from_environment(launch: Launch) -> Place:
    if launch.job is not None and launch.is_on_one_host:
        return UnixPlace(launch.job)
    host, port = settings.text("MASTER_ADDR"), settings.port("MASTER_PORT")
    if not host or port is None:
        raise ValueError(
            f"rank {launch.rank} of {launch.size} does not know where to meet the others. Set "
            "MASTER_ADDR to rank 0's host and MASTER_PORT to a free port there, or start the "
            "job with `pyc10d run` or mpirun."
        )
    return TcpPlace(host.removeprefix("[").removesuffix("]") or host, port, launch.is_on_one_host)


def _host_meeting(place: Place, own: Message, timeout_s: float) -> Meeting:
    try:
        listener = place.listen()
    except OSError as problem:
        if problem.errno != errno.EADDRINUSE:
            raise DistNetworkError(
                f"rank 0 cannot listen at {place}: {problem}. Choose another address or port."
            ) from None
    else:
        with listener:
            return StarHost(place, listener, own, timeout_s)
    try:
        StarGuest(place, own, _RIVAL_S)  # if a second rank 0 is there, all ranks are told
    except DistError as error:
        if isinstance(error, MismatchError) and "claim" in str(error):
            raise MismatchError(f"{place} is taken: {error}", error.ranks) from None
    raise DistNetworkError(f"{place} is taken by another program or job; choose a free port")


def open_meeting(launch: Launch, init_method: str | None, timeout_s: float) -> Meeting:
    if init_method is None or init_method.strip().lower() == "env://":
        place = _place_from_environment(launch)
    else:
        place = _place_from_url(init_method.strip(), launch)
    own = meeting.introduction(launch.rank, launch.size)
    if launch.rank == 0:
        return _host_meeting(place, own, timeout_s)
    return StarGuest(place, own, timeout_s)
