"""Rank 0's side of a meeting at a socket. It listens only until everybody has come."""

import contextlib
import socket
import time
from collections.abc import Callable

from pyc10d._net import addresses, keys, settings, wire
from pyc10d._net.doorway import Doorway
from pyc10d._net.wire import Message
from pyc10d.errors import DistError, DistTimeoutError, PeerLostError
from pyc10d.rendezvous import meeting

# How long a failed meeting stays open to tell ranks that are still starting.
_LINGER_S = 3.0
# The least that a rank gets for a message that it has no reason to delay.
_MESSAGE_S = 10.0
_ATTEND_EVERY_S = 0.02


class StarHost:
    def __init__(
        self,
        place: object,
        doorway: Doorway,
        key: bytes,
        own: Message,
        timeout_s: float,
        attend: Callable[[], None] | None = None,
    ) -> None:
        """Closes the doorway. While ranks are missing, `attend` is called every so often."""
        self._place, self.key, self._timeout_s, self._attend = place, key, timeout_s, attend
        self._present = {0: own}
        self._guests: dict[socket.socket, int] = {}
        self._own_ip: str | None = None
        try:
            self._admit_all(doorway, own["size"])
        except DistError as error:
            self._tell_all(wire.pack_error(error))
            # Under torchrun, a latecomer may belong to the next attempt, which must not fail too.
            may_restart = (settings.text("TORCHELASTIC_MAX_RESTARTS") or "0") != "0"
            if not (isinstance(error, DistTimeoutError) or may_restart):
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

    def _next_readable(self, doorway: Doorway, deadline: float) -> socket.socket | None:
        while self._attend and (pause_end := time.monotonic() + _ATTEND_EVERY_S) < deadline:
            if connection := next(doorway.readable(pause_end), None):
                return connection
            self._attend()
        return next(doorway.readable(deadline), None)

    def _admit_all(self, doorway: Doorway, size: int) -> None:
        deadline = time.monotonic() + self._timeout_s
        while len(self._present) < size:
            connection = self._next_readable(doorway, deadline)
            if connection is None:
                raise self._absence(size, doorway.denied)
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

    def _absence(self, size: int, denied: int) -> DistTimeoutError:
        missing = [rank for rank in range(size) if rank not in self._present]
        remedy = "Check that every rank was started and can reach it, or raise the timeout."
        if denied:
            remedy = f"{denied} attempt(s) to join did not have the job's key. {keys.REMEDY}"
        return DistTimeoutError(
            f"timed out waiting for {meeting.name_all(missing)} of {size} to join at "
            f"{self._place}. {remedy}",
            missing,
        )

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
        rank = self._guests[connection]
        try:
            return wire.receive(connection, deadline)
        except TimeoutError:
            name = meeting.name(self._present[rank])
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
