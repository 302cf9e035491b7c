"""A store for the threads of one process."""

import threading
import time

from pyc10d._timeouts import SIGNAL_CHECK_S
from pyc10d.store import lifetime
from pyc10d.store.messages import Message
from pyc10d.store.table import Call, Table
from pyc10d.store.table_store import TableStore


class _GuardedTable:
    def __init__(self) -> None:
        self._table, self._changed = Table(), threading.Condition()
        lifetime.watch_forks(self)

    def after_fork(self) -> None:
        self._changed = threading.Condition()

    def ask(self, request: Message, wait_s: float) -> Message:
        call, deadline = Call(request), time.monotonic() + wait_s
        with self._changed:
            while True:
                changes, reply = self._table.changes, self._table.attempt(call)
                if self._table.changes != changes:
                    self._changed.notify_all()
                if reply is not None:
                    return reply
                if (left_s := deadline - time.monotonic()) <= 0:
                    return self._table.give_up(call)
                self._changed.wait(min(left_s, SIGNAL_CHECK_S))


class HashStore(TableStore):
    """A store in this process's memory. A forked child gets a copy."""

    def __init__(self) -> None:
        self._table = _GuardedTable()

    def __repr__(self) -> str:
        return "HashStore()"

    def _ask(self, request: Message, wait_s: float) -> Message:
        return self._table.ask(request, wait_s)
