"""Where all ranks can leave and read a short entry: a store object, files, or torch's server."""

import contextlib
import errno
import os
import socket
import struct
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from pyc10d._net import settings, wire
from pyc10d._net.endpoints import TcpEndpoint
from pyc10d.errors import DistError, DistStoreError
from pyc10d.rendezvous import client
from pyc10d.rendezvous.protocol import GRACE_S

MAX_ENTRY_BYTES = 1 << 16

_VALIDATE, _SET, _GET, _CHECK = b"\0", b"\1", b"\3", b"\5"
_MAGIC = struct.pack("=I", 0x3C85F7CE)
_PRESENT = b"\0"
_LENGTH = struct.Struct("=Q")


class StoreAdapter(Protocol):
    def read(self, name: str) -> bytes:
        """Empty if there is no such entry. Does not wait for one."""

    def write(self, name: str, entry: bytes) -> None: ...

    def erase(self, name: str) -> None:
        """Only tidies up: an entry that stays does no harm."""


class ObjectAdapter:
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

    def write(self, name: str, entry: bytes) -> None:
        with self._reporting():
            self._store.set(f"pyc10d/{name}", entry)

    def erase(self, name: str) -> None:
        """Deleting a key would stall a rank that is between its check and its get."""


class FileAdapter:
    """Uses siblings of the path, which the job's torch process group may be using itself.

    Each entry replaces the last by a rename, so the file system needs no locks.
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
                return file.read(MAX_ENTRY_BYTES)
        except OSError as problem:
            if problem.errno in (errno.ENOENT, errno.ESTALE):
                return b""
            raise self._failure(problem) from None

    def write(self, name: str, entry: bytes) -> None:
        draft = self._sibling(os.urandom(8).hex())
        try:
            with draft.open("xb") as file:
                file.write(entry)
            draft.replace(self._sibling(name))
        except OSError as problem:
            raise self._failure(problem) from None
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def erase(self, name: str) -> None:
        with contextlib.suppress(OSError):
            self._sibling(name).unlink()


def _port_of_own_process_group() -> int | None:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is None or not c10d.is_initialized():
        return None
    store = c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "port", None)


def is_held_by_torch(port: int) -> bool:
    """Whether a store of this job's torch listens at the master's port."""
    has_agent = (settings.text("TORCHELASTIC_USE_AGENT_STORE") or "").lower() == "true"
    return (has_agent and port == settings.port("MASTER_PORT")) or (
        port == _port_of_own_process_group()
    )


def _string(value: bytes) -> bytes:
    return _LENGTH.pack(len(value)) + value


def _key(name: str) -> bytes:
    return _string(f"/pyc10d/{name}".encode())


class TorchAdapter:
    """The TCPStore of torchrun's agent or of torch's process group, without importing torch.

    A request is an opcode and its arguments. A string is a 64-bit length and its bytes.
    """

    def __init__(self, endpoint: TcpEndpoint, timeout_s: float) -> None:
        self._endpoint, self._deadline = endpoint, time.monotonic() + timeout_s
        self._connection = client.keep_trying(
            lambda: endpoint.connect(self._deadline), self, self._deadline
        )
        self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._ask(_VALIDATE + _MAGIC, 0)

    def __str__(self) -> str:
        return f"torch's store on {self._endpoint}"

    def _ask(self, request: bytes, answer_bytes: int) -> bytes:
        deadline = max(self._deadline, time.monotonic()) + GRACE_S
        try:
            wire.write(self._connection, request, deadline)
            return wire.read_exactly(self._connection, answer_bytes, deadline)
        except OSError as problem:
            raise DistStoreError(
                f"lost {self} while the job was starting ({problem}). The output of its host "
                "may say why."
            ) from None

    def read(self, name: str) -> bytes:
        if self._ask(_CHECK + _LENGTH.pack(1) + _key(name), 1) != _PRESENT:
            return b""
        (length,) = _LENGTH.unpack(self._ask(_GET + _key(name), _LENGTH.size))
        if length > MAX_ENTRY_BYTES:
            raise DistStoreError(f"{self} holds {length} bytes under pyc10d's key; use a new store")
        return self._ask(b"", length)

    def write(self, name: str, entry: bytes) -> None:
        self._ask(_SET + _key(name) + _string(entry), 0)

    def erase(self, name: str) -> None:
        """Deleting a key would stall a rank that is between its check and its get."""

    def close(self) -> None:
        self._connection.close()
