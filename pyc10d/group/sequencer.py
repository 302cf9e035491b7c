"""Keeps a group's calls in the order in which they were made, blocking or not.

The core orders single calls itself. A routine is several calls with Python between them. One that
runs in the background takes the lane, and later calls queue there until it is empty again.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

from pyc10d._native import Call, Group, Mail
from pyc10d.errors import DistError, MismatchError, PeerLostError
from pyc10d.group.watcher import Watcher
from pyc10d.group.work import CoreWork, RoutineWork, Work

Routine = Callable[[], object]

_FEWEST_BETWEEN_SWEEPS = 16


class Sequencer:
    def __init__(self, core: Group, set_hot_address: Callable[[int | None], None]) -> None:
        self.core, self._set_hot_address = core, set_hot_address
        self.watcher = Watcher()
        self._lock = threading.RLock()
        self._routine_lock = threading.RLock()
        self._lane: collections.deque[RoutineWork] = collections.deque()
        self._lane_has_thread = False
        self._pending: dict[Work, None] = {}
        self._sweep_at = _FEWEST_BETWEEN_SWEEPS
        self._latest_call: Work | None = None
        self._mismatched: Work | None = None

    def issue(self, action: Call | Routine, outputs: list[Any], async_op: bool) -> Work | None:
        if not async_op and not self._lane:
            self._run(action)
            return None
        if not self._lane and isinstance(action, Call) and not action.needs_copy:
            return self.start(action, outputs)
        work = self._enqueue(functools.partial(self._run, action), outputs)
        if async_op:
            return work
        work.wait()
        return None

    def refuse(self, collective: str) -> None:
        if self._lane:
            self._enqueue(functools.partial(self.core.refuse, collective), [])
        else:
            self.core.refuse(collective)

    def start(self, request: Call | Mail, outputs: list[Any]) -> Work:
        self._forget_completed()
        handle = self.core.handle_for(request)
        work = CoreWork(self, handle, outputs)
        self._pending[work] = None
        try:
            handle.start()
            if isinstance(request, Call):
                self._latest_call = work
        finally:
            if not handle.has_started:
                del self._pending[work]
        return work

    def _run(self, action: Call | Routine) -> None:
        # Python is about to read arrays, which the calls ahead may yet write.
        if (ahead := self._latest_call) and (not isinstance(action, Call) or action.needs_copy):
            ahead.wait()
        if isinstance(action, Call):
            self.core.run(action)
            return
        with self._routine_lock:
            try:
                action()
            except (KeyboardInterrupt, SystemExit, MemoryError) as error:
                self.core.abort(PeerLostError, f"{type(error).__name__} in the middle of a call.")
                raise

    def _enqueue(self, routine: Routine, outputs: list[Any]) -> Work:
        self.core.check_owner()
        work = RoutineWork(self, routine, outputs)
        with self._lock:
            if not self._lane_has_thread:
                threading.Thread(target=self._serve, name="pyc10d routines", daemon=True).start()
                self._lane_has_thread = True
            self._set_hot_address(None)
            self._pending[work] = None
            self._lane.append(work)
        return work

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._lane:
                    self._lane_has_thread = False
                    return
            self._lane[0].run()
            with self._lock:
                self._lane.popleft()
                if not self._lane:
                    self._set_hot_address(self.core.address)

    def note_end(self, work: Work) -> None:
        self._pending.pop(work, None)
        if self._latest_call is work:
            self._latest_call = None
        if self._mismatched is None and isinstance(work._error, MismatchError):
            self._mismatched = work

    def _forget_completed(self) -> None:
        """Lets go of works whose handles were dropped. Transfers may end in any order."""
        with contextlib.suppress(
            StopIteration, RuntimeError
        ):  # empty, or changed by another thread
            while next(iter(self._pending)).is_completed():
                pass
        if len(self._pending) >= self._sweep_at:
            for work in list(self._pending):
                work.is_completed()
            self._sweep_at = 2 * len(self._pending) + _FEWEST_BETWEEN_SWEEPS

    def finish(self, kind: type[Work], patience_s: float | None) -> None:
        """Waits for the works of that kind. Their errors stay with them."""
        if not self.core.is_owned or self.core.is_interrupted_here:
            return
        for work in list(self._pending):
            was_seen = work._was_seen
            if isinstance(work, kind):
                with contextlib.suppress(DistError):
                    work._block(patience_s)
                work._was_seen = was_seen

    def close(self) -> None:
        """Raises a mismatch that nobody has seen."""
        if not self.core.is_owned:
            return
        try:
            self.core.close()
        finally:
            for work in list(self._pending):
                work.is_completed()
        if self._mismatched is not None and not self._mismatched._was_seen:
            self._mismatched.wait()
