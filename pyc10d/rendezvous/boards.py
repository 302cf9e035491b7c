"""Places where all ranks can leave and read a short note: a store, or files."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from pyc10d.errors import DistError, DistStoreError

MAX_NOTE_BYTES = 1 << 16


class Board(Protocol):
    def read(self, name: str) -> bytes:
        """Empty if there is no such note. Does not wait for one."""

    def write(self, name: str, note: bytes) -> None: ...

    def erase(self, name: str) -> None:
        """Only tidies up: a note that stays does no harm."""


class StoreBoard:
    def __init__(self, store: Any) -> None:
        if not all(callable(getattr(store, name, None)) for name in ("set", "get", "check")):
            raise TypeError(f"store must be a Store, with set, get and check, not {store!r}")
        self._store = store

    def __str__(self) -> str:
        return f"the {type(self._store).__name__}"

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except DistError:
            raise
        except (OSError, RuntimeError) as problem:
            raise DistStoreError(
                f"{self} failed while the job was starting: {problem}"
            ) from problem

    def read(self, name: str) -> bytes:
        # A get that waited would be deaf to Ctrl-C in torch's stores.
        with self._reporting():
            key = f"pyc10d/{name}"
            return bytes(self._store.get(key)) if self._store.check([key]) else b""

    def write(self, name: str, note: bytes) -> None:
        with self._reporting():
            self._store.set(f"pyc10d/{name}", note)

    def erase(self, name: str) -> None:
        """Deleting a key would stall a rank that is between its check and its get."""


class FileBoard:
    """Uses siblings of the path, which the job's torch process group may be using itself.

    Each note replaces the last by a rename, so the file system needs no locks.
    """

    def __init__(self, path: str) -> None:
        self._path = path

    def __str__(self) -> str:
        return f"file://{self._path}"

    def _sibling(self, name: str) -> Path:
        return Path(f"{self._path}.pyc10d-{name}")

    def _failure(self, problem: OSError) -> DistStoreError:
        return DistStoreError(
            f"cannot meet at {self}: {problem}. Choose a path in a folder that exists, and "
            "that every rank can write to."
        )

    def read(self, name: str) -> bytes:
        path = self._sibling(name)
        try:
            # Opening the folder makes NFS drop what it has cached about the names in it.
            os.close(os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY))
        except OSError as problem:
            raise self._failure(problem) from None
        try:
            with path.open("rb") as file:
                return file.read(MAX_NOTE_BYTES)
        except OSError as problem:
            if problem.errno in (errno.ENOENT, errno.ESTALE):
                return b""
            raise self._failure(problem) from None

    def write(self, name: str, note: bytes) -> None:
        draft = self._sibling(os.urandom(8).hex())
        try:
            with draft.open("xb") as file:
                file.write(note)
            draft.replace(self._sibling(name))
        except OSError as problem:
            raise self._failure(problem) from None
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def erase(self, name: str) -> None:
        with contextlib.suppress(OSError):
            self._sibling(name).unlink()
