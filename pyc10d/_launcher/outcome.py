"""Decides which rank's failure ended a job, and puts that into words."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass

from pyc10d.errors import PeerLostError


@dataclass(frozen=True)
class Failure:
    rank: int
    code: int
    """As in `subprocess`: the exit status, or minus the signal's number."""


def blame(failures: Sequence[Failure], stderr_tails: Sequence[bytes]) -> tuple[int, str]:
    """The status and story of the earliest failure that does not merely follow from another.

    A failing rank leaves its group before its process ends, so a peer can notice and exit sooner.
    """
    marker = f"{PeerLostError.__name__}: ".encode()
    causes = [failure for failure in failures if marker not in stderr_tails[failure.rank]]
    first = (causes or failures)[0]
    story = f"rank {first.rank} failed first: it {describe_exit(first.code)}"
    if not causes:
        story += f", after losing the peer that its {PeerLostError.__name__} names"
    return shell_status(first.code), story


def shell_status(code: int) -> int:
    return code if code >= 0 else 128 - code


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"
