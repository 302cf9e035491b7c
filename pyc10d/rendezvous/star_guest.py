"""The other ranks' side of a meeting at a socket."""

import contextlib
import hmac
import os
import socket
import time

from pyc10d import errors
from pyc10d._net import addresses, keys, wire
from pyc10d._net.places import Place
from pyc10d._net.wire import Message

_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.001, 0.05
# Rank 0 greets at once, so a listener that is silent for this long is some other program.
_GREETING_S = 10.0
# Rank 0 gives up first, and says who is missing.
_GRACE_S = 2.0


class StarGuest:
    def __init__(self, place: Place, own: Message, timeout_s: float) -> None:
        self._place, self._timeout_s = place, timeout_s
        self.key = place.key()
        deadline = time.monotonic() + timeout_s
        self._connection = self._enter(deadline)
        try:
            patience_s = deadline - time.monotonic()
            self._master_ip: str | None = self._ask(own | {"patience_s": patience_s}, deadline)[
                "ip"
            ]
        except BaseException:
            self.close()
            raise

    def _enter(self, deadline: float) -> socket.socket:
        pause_s = _FIRST_RETRY_S
        while True:
            try:
                with contextlib.ExitStack() as on_failure:
                    connection = on_failure.enter_context(self._place.connect())
                    self._prove(connection, deadline)
                    on_failure.pop_all()
                return connection
            except OSError as problem:
                if time.monotonic() >= deadline:
                    raise errors.DistTimeoutError(
                        f"timed out after {self._timeout_s:g} s waiting for rank 0 at "
                        f"{self._place} ({problem}). Check that it was started, and that no other "
                        "process took this rank's place.",
                        [0],
                    ) from None
            time.sleep(pause_s)
            pause_s = min(1.3 * pause_s, _LONGEST_RETRY_S)

    def _read_greeting(self, connection: socket.socket, deadline: float) -> bytes:
        patience = time.monotonic() + _GREETING_S
        try:
            greeting = wire.read_exactly(connection, 1, min(patience, deadline))
        except TimeoutError:
            if deadline < patience:
                raise
            greeting = b""
        if greeting == wire.MAGIC[:1]:
            greeting += wire.read_exactly(connection, wire.GREETING.size - 1, patience)
        if not greeting.startswith(wire.MAGIC):
            raise errors.DistNetworkError(
                f"what listens at {self._place} does not answer as rank 0 would. If another "
                "program has the port, choose a free one."
            )
        if (version := wire.GREETING.unpack(greeting)[1]) != wire.VERSION:
            raise errors.MismatchError(
                f"rank 0 speaks version {version} of the start-up protocol, and this rank version "
                f"{wire.VERSION}. Install the same pyc10d version everywhere.",
                [0],
            )
        return greeting

    def _prove(self, connection: socket.socket, deadline: float) -> None:
        greeting, nonce = self._read_greeting(connection, deadline), os.urandom(wire.NONCE_BYTES)
        request = nonce + wire.proof(self.key, b"guest", greeting, nonce)
        connection.sendall(request, socket.MSG_NOSIGNAL)
        answer = wire.read_exactly(connection, wire.PROOF_BYTES, deadline + _GRACE_S)
        if not hmac.compare_digest(answer, wire.proof(self.key, b"host", greeting, nonce)):
            raise errors.AuthenticationError(
                f"rank 0 at {self._place} has another key than this process, or belongs to "
                f"another job. {keys.REMEDY}",
                [0],
            )

    def _ask(self, message: Message, deadline: float) -> Message:
        try:
            with contextlib.suppress(ConnectionError):  # its last words may still be readable
                wire.send(self._connection, message, deadline + _GRACE_S)
            answer = wire.receive(self._connection, deadline + _GRACE_S)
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

    def exchange(self, message: Message) -> list[Message]:
        messages: list[Message] = self._ask(message, time.monotonic() + self._timeout_s)["messages"]
        return messages

    def own_ip(self) -> str | None:
        """The address that reached the master. On its host, the one that the others reached."""
        if self._connection.family == socket.AF_UNIX:
            return None
        ip = addresses.plain(self._connection.getsockname()[0])
        return self._master_ip if addresses.is_loopback(ip) else ip

    def close(self) -> None:
        self._connection.close()
