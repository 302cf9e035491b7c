"""How a rank gets through rank 0's doorway."""

import contextlib
import hmac
import os
import socket
import time
from collections.abc import Callable
from typing import TypeVar

from pyc10d import errors
from pyc10d._net import keys, wire
from pyc10d._net.stall_log import StallLog
from pyc10d._timeouts import backoff

# Rank 0 greets at once, so a listener that is silent for this long is some other program.
GREETING_S = 10.0
# Rank 0 gives up first, and says who is missing.
GRACE_S = 2.0

_Result = TypeVar("_Result")


def keep_trying(
    attempt: Callable[[], _Result], where: object, deadline: float, hint: str = ""
) -> _Result:
    """Repeats while the attempt raises OSError, since rank 0 may not be there yet."""
    start, cause, stall_log = time.monotonic(), "", StallLog()
    remedy = f"Check that it was started, and that no other process took this rank's place.{hint}"
    for _ in backoff(deadline):
        try:
            return attempt()
        except errors.DistError:
            raise
        except OSError as problem:
            cause = f"for rank 0 at {where} ({problem}). {remedy}"
        stall_log.check(cause)
    raise errors.DistTimeoutError(
        f"timed out after {round(deadline - start, 1):g} s waiting {cause}", [0]
    )


def _read_greeting(connection: socket.socket, where: object, deadline: float) -> bytes:
    patience = time.monotonic() + GREETING_S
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
            f"what listens at {where} does not answer as rank 0 would. If another "
            "program has the port, choose a free one."
        )
    if (version := wire.GREETING.unpack(greeting)[1]) != wire.VERSION:
        raise errors.MismatchError(
            f"rank 0 speaks version {version} of the start-up protocol, and this rank version "
            f"{wire.VERSION}. Install the same pyc10d version everywhere.",
            [0],
        )
    return greeting


def prove(connection: socket.socket, key: bytes, where: object, deadline: float) -> socket.socket:
    """Returns the connection once each end has proved the key, and otherwise closes it."""
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(connection)
        greeting, nonce = _read_greeting(connection, where, deadline), os.urandom(wire.NONCE_BYTES)
        wire.write(connection, nonce + wire.proof(key, b"guest", greeting, nonce), deadline)
        answer = wire.read_exactly(connection, wire.PROOF_BYTES, deadline + GRACE_S)
        if not hmac.compare_digest(answer, wire.proof(key, b"host", greeting, nonce)):
            raise errors.AuthenticationError(
                f"rank 0 at {where} has another key than this process, or belongs to "
                f"another job. {keys.REMEDY}",
                [0],
            )
        on_failure.pop_all()
    return connection
