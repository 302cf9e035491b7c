"""The other ranks' side of a meeting at a socket."""

import contextlib
import socket
import time

from pyc10d import errors
from pyc10d._net import addresses, wire
from pyc10d._net.stall_log import StallLog
from pyc10d._net.wire import Message
from pyc10d.rendezvous.entrance import GRACE_S


class StarGuest:
    def __init__(
        self, connection: socket.socket, key: bytes, own: Message, timeout_s: float, deadline: float
    ) -> None:
        self._connection, self.key, self._timeout_s = connection, key, timeout_s
        try:
            welcome = self._ask(own | {"patience_s": deadline - time.monotonic()}, deadline)
        except BaseException:
            self.close()
            raise
        self._master_ip: str | None = welcome["ip"]

    def _ask(self, message: Message, deadline: float) -> Message:
        try:
            with contextlib.suppress(ConnectionError):  # its last words may still be readable
                wire.send(self._connection, message, deadline + GRACE_S)
            answer = self._await_answer(deadline + GRACE_S)
        except TimeoutError:
            raise errors.DistTimeoutError(
                "rank 0 fell silent while the job was starting: frozen, or cut off.", [0]
            ) from None
        except OSError:
            raise errors.PeerLostError(
                "rank 0 went away while the job was starting. Its output may say why.", [0]
            ) from None
        wire.raise_if_error(answer)
        return answer

    def _await_answer(self, deadline: float) -> Message:
        stall_log, awaited = StallLog(), "for rank 0 to answer."
        while True:
            is_readable = wire.becomes_readable(self._connection, min(deadline, stall_log.due))
            if is_readable or time.monotonic() >= deadline:
                answer = wire.receive(self._connection, deadline)
                if "awaited" not in answer:
                    return answer
                awaited = answer["awaited"]
            stall_log.check(awaited)

    def exchange(self, message: Message) -> list[Message]:
        messages: list[Message] = self._ask(message, time.monotonic() + self._timeout_s)["messages"]
        return messages

    def own_ip(self) -> str | None:
        """The address that reached the master. On its host, the one that the others reached."""
        if self._connection.family == socket.AF_UNIX:
            return self._master_ip
        ip, reached = self._connection.getsockname()[0], self._connection.getpeername()[0]
        is_beside_master = ip == reached or addresses.is_loopback(ip)
        return self._master_ip if is_beside_master else addresses.plain(ip)

    def close(self) -> None:
        self._connection.close()
