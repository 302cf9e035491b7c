"""Says what a start-up is waiting for, as the core does for a stalled call."""

import logging
import math
import time

from pyc10d._net import settings


def warn(text: str) -> None:
    logging.getLogger("pyc10d").warning("%s", text)


class StallLog:
    """Logs after PYC10D_STALL_SECONDS, and again each time the wait has doubled."""

    def __init__(self, waiter: str = "start-up") -> None:
        self._waiter, self._start = waiter, time.monotonic()
        self.due = self._start + (settings.stall_seconds() or math.inf)

    def check(self, awaited: str) -> None:
        """`awaited` ends the sentence, as in "for rank 1."."""
        if (now := time.monotonic()) >= self.due:
            self.due = now + (now - self._start)
            warn(f"{self._waiter} has waited {now - self._start:.0f} s {awaited}")
