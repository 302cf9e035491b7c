"""One user's copy of the table in a FileStore's file, and that user's coming and going."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator

from pyc10d.errors import DistError, DistStoreError, StoreTimeoutError
from pyc10d.store import file_locks, lifetime, limits
from pyc10d.store.file_locks import Byte
from pyc10d.store.file_log import Log
from pyc10d.store.messages import Code, Message
from pyc10d.store.table import Call, Table

_logger = logging.getLogger("pyc10d.store")


class _Thread(threading.local):
    # A list while this thread has some file's turn, which a close() called by the garbage
    # collector would wait for in vain.
    postponed: "list[FileTable] | None" = None


_thread = _Thread()


class FileTable:
    def __init__(self, path: str, world_size: int | None) -> None:
        self._path, self._world_size = os.path.realpath(path), world_size
        self._descriptor = -1
        self._mutex = threading.Lock()
        self._is_closed = self._is_counted = self._has_given_up = False
        # False from the start of a change until the table and the file both have it.
        self._is_in_step = False
        lifetime.watch_forks(self)

    def join(self, timeout_s: float) -> None:
        try:
            self._join(timeout_s)
        except BaseException:
            self._close_descriptor()
            raise

    def _join(self, timeout_s: float) -> None:
        with self._turn(time.monotonic() + timeout_s, may_create=True):
            if not self._log.check_header():
                self._log.clear()
            self._catch_up()
            if self._joined > self._left and file_locks.is_alone(self._descriptor):
                _logger.warning("%s was left by a job that failed; starting afresh", self._path)
                self._log.clear()
                self._forget()
            file_locks.try_lock(self._descriptor, Byte.PRESENCE)
            self._log.append(Message(Code.JOIN))
            self._joined += 1
            self._is_counted = True

    def ask(self, request: Message, wait_s: float) -> Message:
        call, deadline = Call(request), time.monotonic() + wait_s
        for _ in file_locks.polls(deadline):
            with self._turn(deadline + limits.GRACE_S):
                reply = self._attempt(call)
            self._has_given_up = reply is None and wait_s > 0
            if reply is not None:
                return reply
        with self._turn(time.monotonic() + limits.GRACE_S):
            reply = self._attempt(call)
            self._has_given_up = reply is None and wait_s > 0
            return reply or self._table.give_up(call)

    def close(self) -> None:
        if _thread.postponed is not None:
            _thread.postponed.append(self)
            return
        if self._descriptor >= 0:
            with contextlib.suppress(DistError), self._turn(time.monotonic() + limits.GRACE_S):
                self._is_closed = True
                self._leave()
        self._is_closed = True
        with self._mutex:
            self._close_descriptor()

    def after_fork(self) -> None:
        """The child opens the file anew if it uses it, but is not one of `world_size`."""
        self._mutex, self._is_counted = threading.Lock(), False
        self._close_descriptor()

    def _close_descriptor(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def _leave(self) -> None:
        # A child that has only just been forked still shares the lock, so closing is not enough.
        file_locks.unlock(self._descriptor, Byte.PRESENCE)
        self._catch_up()
        all_came = self._world_size is not None and self._joined >= self._world_size
        if all_came and file_locks.is_alone(self._descriptor) and self._is_at_path():
            os.unlink(self._path)
        # One who waited in vain for the rest of its job leaves nothing that the next should read.
        elif self._is_counted and not (self._has_given_up and self._world_size):
            self._log.append(Message(Code.LEAVE))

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

    @contextlib.contextmanager
    def _turn(self, deadline: float, may_create: bool = False) -> Iterator[None]:
        """Keeps out all other threads and processes."""
        outer, _thread.postponed = _thread.postponed, []
        try:
            for _ in file_locks.polls(deadline):
                with self._mutex:
                    try:
                        if self._try_lock(may_create):
                            yield
                            return
                    finally:
                        if self._descriptor >= 0:
                            file_locks.unlock(self._descriptor, Byte.TURN)
        except OSError as problem:
            raise DistStoreError(
                f"cannot use {self._path} as a store: {problem.strerror}. It needs a folder that "
                "exists and can be written, on a file system with room and with locks."
            ) from None
        finally:
            postponed, _thread.postponed = _thread.postponed, outer
            for table in postponed:
                table.close()
        raise StoreTimeoutError(
            f"timed out waiting for the lock on {self._path}. The process that holds it is "
            "frozen, or is another program."
        )

    def _try_lock(self, may_create: bool) -> bool:
        if self._is_closed:
            raise DistStoreError(f"the store in {self._path} has been closed; open a new one")
        if self._descriptor < 0:
            flags = os.O_RDWR | (os.O_CREAT if may_create else 0)
            self._descriptor = os.open(self._path, flags, 0o600)
            self._log, self._is_in_step = Log(self._descriptor, self._path), False
            if not may_create:
                file_locks.try_lock(self._descriptor, Byte.PRESENCE)
        if not file_locks.try_lock(self._descriptor, Byte.TURN):
            return False
        if may_create and not self._is_at_path():  # its last user has just removed it
            self._close_descriptor()
        return self._descriptor >= 0
