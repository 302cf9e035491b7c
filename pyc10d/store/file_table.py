"""One user's copy of the table in a FileStore's file, and that user's coming and going."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from pyc10d.errors import DistError, DistStoreError, StoreTimeoutError
from pyc10d.store import file_locks, lifetime, limits, reentry
from pyc10d.store.file_locks import Byte
from pyc10d.store.file_log import Log
from pyc10d.store.messages import Code, Message
from pyc10d.store.table import Call, Table

_logger = logging.getLogger("pyc10d.store")
_Result = TypeVar("_Result")


class FileTable:
    def __init__(self, path: str, world_size: int | None) -> None:
        self._path, self._world_size = os.path.realpath(path), world_size
        self._descriptor = -1
        self._table, self._joined, self._left = Table(), 0, 0
        self._mutex = threading.RLock()
        self._is_closed = self._is_counted = self._has_given_up = False
        # False from the start of a change until the table and the file both have it.
        self._is_in_step = False
        lifetime.watch_forks(self)

    def join(self, timeout_s: float) -> None:
        reentry.check_may_call()
        try:
            if self._in_turn(self._join, time.monotonic() + timeout_s, may_create=True):
                _logger.warning("%s was left by a job that failed; starting afresh", self._path)
        except BaseException:
            if not self._is_counted:
                self._close_descriptor()
            self.close()
            raise

    def _join(self) -> bool:
        """Returns whether it has emptied the store."""
        if not self._log.check_header():
            self._log.clear()
        self._catch_up()
        if is_stale := self._joined > self._left and file_locks.is_alone(self._descriptor):
            self._log.clear()
            self._forget()
        file_locks.try_lock(self._descriptor, Byte.PRESENCE)
        self._is_in_step = False
        self._log.append(Message(Code.JOIN))
        self._is_counted, self._is_in_step, self._joined = True, True, self._joined + 1
        return is_stale

    def ask(self, request: Message, wait_s: float) -> Message:
        call, deadline = Call(request), time.monotonic() + wait_s

        def attempt() -> Message | None:
            self._check_open()
            reply = self._attempt(call)
            self._has_given_up = reply is None and wait_s > 0
            return reply

        for _ in file_locks.polls(deadline):
            if reply := self._in_turn(attempt, deadline + limits.GRACE_S):
                return reply
        return self._in_turn(
            lambda: attempt() or self._table.give_up(call), time.monotonic() + limits.GRACE_S
        )

    def close(self) -> None:
        """If Ctrl-C cuts this short, the next call of it does the rest."""
        reentry.when_unlocked(self._close)

    def _close(self) -> None:
        self._is_closed = True
        if self._descriptor >= 0:
            with contextlib.suppress(DistError):
                self._in_turn(self._leave, time.monotonic() + limits.GRACE_S)
        reentry.locked(self._mutex, self._close_descriptor)

    def _check_open(self) -> None:
        if self._is_closed:
            raise DistStoreError(f"the store in {self._path} has been closed; open a new one")

    def after_fork(self) -> None:
        """The child opens the file anew if it uses it, but is not one of `world_size`."""
        self._mutex, self._is_counted = threading.RLock(), False
        self._close_descriptor()

    def _close_descriptor(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def _leave(self) -> None:
        # A child that has only just been forked still shares the lock, so closing is not enough.
        file_locks.unlocker(self._descriptor, Byte.PRESENCE)()
        self._catch_up()
        all_came = self._world_size is not None and self._joined >= self._world_size
        if all_came and file_locks.is_alone(self._descriptor) and self._is_at_path():
            os.unlink(self._path)
        # One who waited in vain for the rest of its job leaves nothing that the next should read.
        elif self._is_counted and not (self._has_given_up and self._world_size):
            self._log.append(Message(Code.LEAVE))
        self._is_counted = False

    def _is_at_path(self) -> bool:
        try:
            return os.path.samestat(os.stat(self._path), os.fstat(self._descriptor))
        except FileNotFoundError:
            return False

    def _forget(self) -> None:
        self._table, self._joined, self._left = Table(), 0, 0
        self._log.rewind()

    def _catch_up(self) -> None:
        if not self._is_in_step:
            self._forget()
        self._is_in_step = False
        for request in self._log.read_new():
            self._joined += request.code is Code.JOIN
            self._left += request.code is Code.LEAVE
            self._table.attempt(Call(request))
        self._is_in_step = True

    def _attempt(self, call: Call) -> Message | None:
        self._catch_up()
        request, changes = call.request, self._table.changes
        self._is_in_step = False
        try:
            reply = self._table.attempt(call)
        except (ValueError, DistStoreError):
            self._is_in_step = True
            raise
        if self._table.changes != changes:
            self._log.append(request)
        self._is_in_step = True
        return reply

    def _in_turn(
        self, action: Callable[[], _Result], deadline: float, may_create: bool = False
    ) -> _Result:
        """Runs it with all other threads and processes kept out."""
        try:
            for _ in file_locks.polls(deadline):
                if done := reentry.locked(self._mutex, lambda: self._try_turn(action, may_create)):
                    return done[0]
        except OSError as problem:
            if problem.errno is None:  # a signal handler's, such as a TimeoutError
                raise
            raise DistStoreError(
                f"cannot use {self._path} as a store: {problem.strerror}. It needs a folder that "
                "exists and can be written, on a file system with room and with locks."
            ) from None
        raise StoreTimeoutError(
            f"timed out waiting for the lock on {self._path}. The process that holds it is "
            "frozen, or is another program."
        )

    def _try_turn(self, action: Callable[[], _Result], may_create: bool) -> tuple[_Result] | None:
        if self._descriptor < 0:
            self._open(may_create)
        unlock = file_locks.unlocker(self._descriptor, Byte.TURN)
        try:
            if not file_locks.try_lock(self._descriptor, Byte.TURN):
                return None
            if not may_create or self._is_at_path():
                return (action(),)
        finally:
            unlock()
        self._close_descriptor()  # its last user has just removed it
        return None

    def _open(self, may_create: bool) -> None:
        self._check_open()
        descriptor = os.open(self._path, os.O_RDWR | (os.O_CREAT if may_create else 0), 0o600)
        try:
            self._log, self._is_in_step = Log(descriptor, self._path), False
            if not may_create:
                file_locks.try_lock(descriptor, Byte.PRESENCE)
        except BaseException:
            os.close(descriptor)
            raise
        self._descriptor = descriptor
