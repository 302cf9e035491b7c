"""Finds the moment when no worker has a call in progress or will make another.

In each wave every worker, once idle, tells all the others how many calls it has begun. When two
waves in a row bring the same numbers, nothing happened between them. The first to see that says so.

There is no lock, so a signal handler may run anywhere, and after Ctrl-C `run` can be called again.
"""

import contextlib
import queue
import time
from collections.abc import Callable, Iterable

from pyc10d._timeouts import SIGNAL_CHECK_S, backoff

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.0002, 0.02


class Termination:
    def __init__(self, rank: int, workers: Iterable[int]) -> None:
        self._rank, self._live = rank, set(workers)
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._waves: dict[int, dict[int, int]] = {}
        self._wave = 0
        self._have_said_bye: set[int] = set()
        self.lost: list[int] = []  # without having said bye
        self.is_over = False

    def hear(self, worker: int, wave: int, begun: int) -> None:
        self._waves.setdefault(wave, {})[worker] = begun
        self._news.put(None)

    def hear_bye(self, worker: int) -> None:
        self._have_said_bye.add(worker)
        self.end()

    def lose(self, worker: int) -> None:
        if worker not in self._have_said_bye:
            self.lost.append(worker)
        self._live.discard(worker)
        self._news.put(None)

    def end(self) -> None:
        self.is_over = True
        self._news.put(None)

    def run(
        self,
        begun_if_idle: Callable[[], int | None],
        tell: Callable[[int, int], None],
        deadline: float,
    ) -> list[int]:
        """Returns the workers that were still missing at the deadline."""
        previous = None
        while not self.is_over:
            heard = self._waves.setdefault(self._wave, {})
            for _ in backoff(deadline, _FIRST_PAUSE_S, _LONGEST_PAUSE_S):
                if self.is_over:
                    return []
                if (begun := begun_if_idle()) is not None:
                    break
            else:
                return [self._rank]
            tell(self._wave, heard.setdefault(self._rank, begun))
            while missing := (live := self._live.copy()).difference(heard):
                if self.is_over:
                    return []
                if (left_s := deadline - time.monotonic()) <= 0:
                    return sorted(missing)
                with contextlib.suppress(queue.Empty):
                    self._news.get(timeout=min(left_s, SIGNAL_CHECK_S))
            numbers = {worker: heard[worker] for worker in live}
            if numbers == previous:
                break
            previous = numbers
            self._wave += 1
            del self._waves[self._wave - 1]
        return []
