"""Finds the moment when no worker has a call in progress or will make another.

In each wave every worker, once idle, tells all the others how many calls it has begun. When two
waves in a row bring the same numbers, nothing happened between them. The first to see that says so.
"""

import threading
import time
from collections.abc import Callable

from pyc10d._timeouts import SIGNAL_CHECK_S, backoff


class Termination:
    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._live = rank, set(range(size))
        self._changed = threading.Condition()
        self._waves: dict[int, dict[int, int]] = {}
        self.is_over = False

    def hear(self, worker: int, wave: int, begun: int) -> None:
        with self._changed:
            self._waves.setdefault(wave, {})[worker] = begun
            self._changed.notify_all()

    def lose(self, worker: int) -> None:
        with self._changed:
            self._live.discard(worker)
            self._changed.notify_all()

    def end(self) -> None:
        with self._changed:
            self.is_over = True
            self._changed.notify_all()

    def run(
        self,
        begun_if_idle: Callable[[], int | None],
        tell: Callable[[int, int], None],
        deadline: float,
    ) -> list[int]:
        """Returns the workers that were still missing at the deadline."""
        previous = None
        for wave in range(2**62):
            for _ in backoff(deadline, first_s=0.0002, longest_s=0.02):
                if (begun := begun_if_idle()) is not None or self.is_over:
                    break
            else:
                return [self._rank]
            if begun is not None:
                self.hear(self._rank, wave, begun)
                tell(wave, begun)
            with self._changed:
                while not self.is_over and (missing := self._live - self._waves[wave].keys()):
                    if (left_s := deadline - time.monotonic()) <= 0:
                        return sorted(missing)
                    self._changed.wait(min(left_s, SIGNAL_CHECK_S))
                if self.is_over:
                    break
                heard = self._waves.pop(wave)
                numbers = {worker: heard[worker] for worker in self._live}
            if numbers == previous:
                break
            previous = numbers
        return []
