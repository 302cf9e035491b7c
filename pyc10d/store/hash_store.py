"""A store for the threads of one process."""

import queue
import threading
import time

from pyc10d._timeouts import SIGNAL_CHECK_S
from pyc10d.store import lifetime, reentry
from pyc10d.store.messages import Message
from pyc10d.store.table import Call, Table
from pyc10d.store.table_store import TableStore


class _GuardedTable:
    """Has no Condition, whose Python code a signal handler or Ctrl-C could leave half run."""

    def __init__(self) -> None:
        self._table = Table()
        self.after_fork()
        lifetime.watch_forks(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._waiters: set[queue.SimpleQueue[None]] = set()

    def ask(self, request: Message, wait_s: float) -> Message:
        call, deadline = Call(request), time.monotonic() + wait_s
        wakeup: queue.SimpleQueue[None] = queue.SimpleQueue()
        while not (reply := reentry.locked(self._lock, lambda: self._try(call, deadline, wakeup))):
            try:
                wakeup.get(timeout=min(max(deadline - time.monotonic(), 0), SIGNAL_CHECK_S))
            except queue.Empty:
                self._waiters.discard(wakeup)
        return reply

    def _try(self, call: Call, deadline: float, wakeup: queue.SimpleQueue[None]) -> Message | None:
        changes, reply = self._table.changes, self._table.attempt(call)
        if self._table.changes != changes:
            waiters, self._waiters = self._waiters.copy(), set()
            for waiter in waiters:
                waiter.put(None)
        if reply is None and time.monotonic() >= deadline:
            return self._table.give_up(call)
        if reply is None:
            self._waiters.add(wakeup)
        return reply


class HashStore(TableStore):
    """A store in this process's memory. A forked child gets a copy."""

    def __init__(self) -> None:
        self._table = _GuardedTable()

    def __repr__(self) -> str:
        return "HashStore()"

    def _ask(self, request: Message, wait_s: float) -> Message:
        return self._table.ask(request, wait_s)
