"""The TCPStore of torchrun's agent or of torch's process group, reached without importing torch.

A request is an opcode and its arguments. A string is a 64-bit length and its bytes.
"""

import socket
import struct
import sys
import time

from pyc10d._net import settings, wire
from pyc10d._net.places import TcpPlace
from pyc10d.errors import DistStoreError
from pyc10d.rendezvous import entrance
from pyc10d.rendezvous.boards import MAX_NOTE_BYTES

_VALIDATE, _SET, _GET, _CHECK = b"\0", b"\1", b"\3", b"\5"
_MAGIC = struct.pack("=I", 0x3C85F7CE)
_PRESENT = b"\0"
_LENGTH = struct.Struct("=Q")


def _port_of_own_process_group() -> int | None:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is None or not c10d.is_initialized():
        return None
    store = c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "port", None)


def holds(port: int) -> bool:
    """Whether a store of this job's torch listens at the master's port."""
    has_agent = (settings.text("TORCHELASTIC_USE_AGENT_STORE") or "").lower() == "true"
    return (has_agent and port == settings.port("MASTER_PORT")) or (
        port == _port_of_own_process_group()
    )


def _string(value: bytes) -> bytes:
    return _LENGTH.pack(len(value)) + value


def _key(name: str) -> bytes:
    return _string(f"/pyc10d/{name}".encode())


class TorchStoreBoard:
    def __init__(self, place: TcpPlace, timeout_s: float) -> None:
        self._place, self._deadline = place, time.monotonic() + timeout_s
        self._connection = entrance.keep_trying(
            lambda: place.connect(self._deadline), self, self._deadline
        )
        self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._ask(_VALIDATE + _MAGIC, 0)

    def __str__(self) -> str:
        return f"torch's store on {self._place}"

    def _ask(self, request: bytes, answer_bytes: int) -> bytes:
        deadline = max(self._deadline, time.monotonic()) + entrance.GRACE_S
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
        if length > MAX_NOTE_BYTES:
            raise DistStoreError(f"{self} holds {length} bytes under pyc10d's key; use a new store")
        return self._ask(b"", length)

    def write(self, name: str, note: bytes) -> None:
        self._ask(_SET + _key(name) + _string(note), 0)

    def erase(self, name: str) -> None:
        """Deleting a key would stall a rank that is between its check and its get."""

    def close(self) -> None:
        self._connection.close()
