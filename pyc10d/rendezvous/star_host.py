"""Rank 0's side of a meeting at a socket. It listens only until everybody has come."""

import contextlib
import errno
import socket
import time
from collections.abc import Callable

from pyc10d._net import addresses, keys, settings, wire
from pyc10d._net.doorway import Doorway
from pyc10d._net.stall_log import StallLog, warn
from pyc10d._net.wire import Message
from pyc10d.errors import DistBackendError, DistError, DistTimeoutError, PeerLostError
from pyc10d.rendezvous import meeting

# How long a failed meeting stays open to tell ranks that are still starting.
_LINGER_S = 3.0
# The least that a rank gets for a message that it has no reason to delay.
_MESSAGE_S = 10.0
_ATTEND_EVERY_S = 0.02
_STATUS_EVERY_S = 0.5
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class StarHost:
    def __init__(
        self,
        place: object,
        doorway: Doorway,
        key: bytes,
        own: Message,
        timeout_s: float,
        deadline: float,
        attend: Callable[[], None] | None = None,
        hint: str = "",
    ) -> None:
        """Closes the doorway. While ranks are missing, `attend` is called every so often."""
        self._place, self.key, self._timeout_s, self._attend = place, key, timeout_s, attend
        self._present, self._hint = {0: own}, hint
        self._guests: dict[socket.socket, int] = {}
        self._own_ip: str | None = None
        self._stall_log, self._status_due = StallLog(), time.monotonic() + _STATUS_EVERY_S
        self._told = (0, False)  # how many were present, and whether a key had failed
        try:
            self._admit_all(doorway, own["size"], deadline)
        except DistError as error:
            self._tell_all(wire.pack_error(error))
            # Under torchrun, a latecomer may belong to the next attempt, which must not fail too.
            may_restart = (settings.text("TORCHELASTIC_MAX_RESTARTS") or "0") != "0"
            if not (isinstance(error, DistTimeoutError | DistBackendError) or may_restart):
                self._tell_latecomers(doorway, error, own["size"] - len(self._present))
            self.close()
            raise
        except BaseException:
            self.close()
            raise
        finally:
            doorway.close(keeping=set(self._guests))

    def _lost(self, rank: int) -> PeerLostError:
        return PeerLostError(
            f"{meeting.name(self._present[rank])} went away while the job was starting. "
            "Its output may say why.",
            [rank],
        )

    def _next_readable(self, doorway: Doorway, size: int, deadline: float) -> socket.socket:
        while (now := time.monotonic()) < deadline:
            if now >= self._status_due:
                self._status_due = now + _STATUS_EVERY_S
                self._report(size, doorway.denied)
            pause_end = now + _ATTEND_EVERY_S if self._attend else self._status_due
            try:
                if connection := next(doorway.readable(min(pause_end, deadline)), None):
                    return connection
            except OSError as problem:
                if problem.errno not in _SHORTAGES:
                    raise
                raise DistBackendError(
                    f"rank 0 cannot take more than {len(self._present)} of {size} ranks: "
                    f"{problem.strerror}. It needs a descriptor for each; raise ulimit -n.",
                    [0],
                ) from None
            if self._attend:
                self._attend()
        awaited = self._describe_wait(size, doorway.denied)
        raise DistTimeoutError(f"timed out waiting {awaited}", self._missing(size))

    def _report(self, size: int, denied: int) -> None:
        """Only this rank knows who is missing, so it tells the others, for their own logs."""
        awaited, state = self._describe_wait(size, denied), (len(self._present), denied > 0)
        if denied and not self._told[1]:
            warn(f"at {self._place}, {keys.describe_failures(denied)}")
        if state != self._told:
            self._told = state
            self._tell_all({"awaited": awaited})
        self._stall_log.check(awaited)

    def _admit_all(self, doorway: Doorway, size: int, deadline: float) -> None:
        while len(self._present) < size:
            connection = self._next_readable(doorway, size, deadline)
            if connection in self._guests:  # a guest is silent until it is welcomed
                raise self._lost(self._guests[connection])
            try:
                newcomer = wire.receive(connection, time.monotonic() + _MESSAGE_S)
            except OSError:
                doorway.drop(connection)
                continue
            self._guests[connection] = newcomer["rank"]
            meeting.check_newcomer(self._present, newcomer)
            self._present[newcomer["rank"]] = newcomer
            # Only this rank knows who is missing, so it gives up for the least patient.
            deadline = min(deadline, time.monotonic() + newcomer["patience_s"])
            if connection.family != socket.AF_UNIX:
                self._note_route(connection)
        self._tell_all({"ip": self._own_ip})

    def _note_route(self, connection: socket.socket) -> None:
        own_ip, their_ip = connection.getsockname()[0], connection.getpeername()[0]
        if not addresses.is_loopback(own_ip) and (self._own_ip is None or own_ip != their_ip):
            self._own_ip = addresses.plain(own_ip)

    def _missing(self, size: int) -> list[int]:
        return [rank for rank in range(size) if rank not in self._present]

    def _describe_wait(self, size: int, denied: int) -> str:
        remedy = "Check that every rank was started and can reach it, or raise the timeout."
        remedy = keys.describe_failures(denied) if denied else remedy + self._hint
        names = meeting.name_all(self._missing(size))
        return f"for {names} of {size} to join at {self._place}. {remedy}"

    def _tell_all(self, message: Message) -> None:
        """A guest that has gone is missed when it is next to speak."""
        for connection in self._guests:
            with contextlib.suppress(OSError):
                wire.send(connection, message, time.monotonic() + _MESSAGE_S)

    def _tell_latecomers(self, doorway: Doorway, error: DistError, expected: int) -> None:
        deadline = time.monotonic() + _LINGER_S
        while expected > 0 and (connection := next(doorway.readable(deadline), None)):
            if connection not in self._guests:
                expected -= 1
                with contextlib.suppress(OSError):
                    wire.receive(connection, deadline)
                    wire.send(connection, wire.pack_error(error), deadline)
            doorway.drop(connection)

    def _hear(self, connection: socket.socket, deadline: float) -> Message:
        rank, stall_log = self._guests[connection], StallLog()
        name = meeting.name(self._present[rank])
        try:
            while not wire.becomes_readable(connection, min(deadline, stall_log.due)):
                if time.monotonic() >= deadline:
                    break
                stall_log.check(f"for {name}, which has joined and then fallen silent.")
            return wire.receive(connection, deadline)
        except TimeoutError:
            raise DistTimeoutError(
                f"{name} fell silent while the job was starting: frozen, or cut off.", [rank]
            ) from None
        except OSError:
            raise self._lost(rank) from None

    def exchange(self, message: Message) -> list[Message]:
        deadline = time.monotonic() + self._timeout_s
        try:
            heard = {rank: self._hear(guest, deadline) for guest, rank in self._guests.items()}
        except DistError as error:
            self._tell_all(wire.pack_error(error))
            raise
        messages = [message, *(heard[rank] for rank in sorted(heard))]
        self._tell_all({"messages": messages})
        return messages

    def own_ip(self) -> str | None:
        return self._own_ip

    def close(self) -> None:
        for connection in self._guests:
            connection.close()
