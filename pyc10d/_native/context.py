"""One process's end of a job."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from pyc10d._native._core import ffi, lib
from pyc10d._native.status import check

KEY_BYTES: int = lib.PYC_KEY_BYTES
PROTOCOL_VERSION: int = lib.PYC_PROTOCOL_VERSION
TRANSPORTS: dict[str, int] = {
    "auto": lib.PYC_TRANSPORT_AUTO,
    "shm": lib.PYC_TRANSPORT_SHM,
    "tcp": lib.PYC_TRANSPORT_TCP,
}


def isa_name() -> str:
    """The instruction set whose reduction kernels this process runs."""
    return str(ffi.string(lib.pyc_isa_name()).decode())


class Peer(NamedTuple):
    id: int
    host: int
    ip: str
    port: int
    label: str


def peer_table(peers: Collection[Peer]) -> Any:
    table = ffi.new("pyc_peer[]", len(peers))
    for entry, peer in zip(table, peers, strict=True):
        entry.id, entry.host, entry.port = peer.id, peer.host, peer.port
        entry.ip = peer.ip.encode()
        entry.label = peer.label.encode(errors="replace")[: len(entry.label) - 1]
    return table


class Context:
    def __init__(self) -> None:
        created = ffi.new("pyc_context **")
        check(lib.pyc_context_create(created))
        self.pointer = ffi.gc(created[0], lib.pyc_context_free)
        self.id: int = lib.pyc_context_id(self.pointer)

    @staticmethod
    def is_near(context_id: int) -> bool:
        return bool(lib.pyc_context_is_near(context_id))

    def listen(self, ip: str, first_port: int, last_port: int) -> int:
        port = ffi.new("uint16_t *")
        check(lib.pyc_context_listen(self.pointer, ip.encode(), first_port, last_port, port))
        return int(port[0])

    def start(self, peers: Sequence[Peer], own_index: int, transport: str, key: bytes) -> None:
        self.own_index = own_index
        table = peer_table(peers)
        check(
            lib.pyc_context_start(
                self.pointer, table, len(peers), own_index, TRANSPORTS[transport], key
            )
        )

    def start_with_room(
        self, peers: Mapping[int, Peer], own_index: int, capacity: int, transport: str, key: bytes
    ) -> None:
        """For active messages alone. The indices that `peers` lacks are free for later ones."""
        self.own_index = own_index
        listed = peer_table(peers.values()), list(peers), len(peers)
        check(
            lib.pyc_context_start_with_room(
                self.pointer, *listed, capacity, own_index, TRANSPORTS[transport], key
            )
        )

    def note_throttling(self) -> None:
        lib.pyc_context_note_throttling(self.pointer)

    def close(self) -> None:
        lib.pyc_context_close(self.pointer)
