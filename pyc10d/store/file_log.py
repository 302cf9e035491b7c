"""The format of a FileStore's file: a header, and a record of each request that changed it."""

import os
import stat
import struct
import zlib
from collections.abc import Iterator

from pyc10d.errors import DistStoreError
from pyc10d.store import limits, messages
from pyc10d.store.messages import Message

MAGIC = b"pyc10d FileStore"
VERSION = 1
HEADER = MAGIC + struct.pack("<I", VERSION)
# The length comes twice, the second time inverted, so that damage to it is not taken for a tear.
_RECORD = struct.Struct("<III")
_ALL_BITS = 0xFFFFFFFF


class Log:
    """Reads and writes an open file. The caller holds the file's lock."""

    def __init__(self, descriptor: int, path: str) -> None:
        self._descriptor, self._path = descriptor, path
        self._end = len(HEADER)

    def check_header(self) -> bool:
        """Whether there is one yet. Raises if the file is somebody else's."""
        is_regular = stat.S_ISREG(os.fstat(self._descriptor).st_mode)
        found = os.pread(self._descriptor, len(HEADER), 0) if is_regular else b""
        if is_regular and HEADER.startswith(found):
            return found == HEADER
        if found.startswith(MAGIC):
            raise DistStoreError(
                f"{self._path} has version {int.from_bytes(found[len(MAGIC) :], 'little')} of the "
                f"FileStore format, and this pyc10d has version {VERSION}. Install the same "
                "pyc10d version everywhere, and delete the file if it is an old job's."
            )
        raise DistStoreError(
            f"{self._path} is not a FileStore of pyc10d (torch's has another format), and was "
            "left as it is. Give the path of a file that is empty or does not exist yet."
        )

    def clear(self) -> None:
        self._write(0, HEADER)

    def rewind(self) -> None:
        self._end = len(HEADER)

    def read_new(self) -> Iterator[Message]:
        """Stops before a last record that its writer did not live to finish."""
        size = os.fstat(self._descriptor).st_size
        if size < self._end:
            raise self._damage()
        while (start := self._end + _RECORD.size) <= size:
            length, inverted, checksum = _RECORD.unpack(self._read(self._end, _RECORD.size))
            if length ^ inverted != _ALL_BITS or length > 2 * limits.MAX_CALL_BYTES:
                raise self._damage()
            if start + length > size:
                return
            body = self._read(start, length)
            if zlib.crc32(body) != checksum:
                raise self._damage()
            try:
                request = messages.parse_request(memoryview(body))
            except ValueError:
                raise self._damage() from None
            self._end = start + length
            yield request

    def append(self, request: Message) -> None:
        body = b"".join(request.parts())
        if self._end + _RECORD.size + len(body) > limits.MAX_FILE_BYTES:
            raise DistStoreError(
                f"{self._path} has reached the limit of {limits.MAX_FILE_BYTES} bytes, for it "
                "keeps every change. Use a TCPStore for this much traffic."
            )
        self._write(
            self._end, _RECORD.pack(len(body), len(body) ^ _ALL_BITS, zlib.crc32(body)) + body
        )

    def _read(self, offset: int, count: int) -> bytes:
        if len(found := os.pread(self._descriptor, count, offset)) != count:
            raise self._damage()
        return found

    def _write(self, offset: int, content: bytes) -> None:
        if os.fstat(self._descriptor).st_size > offset:
            os.ftruncate(self._descriptor, offset)
        unwritten = memoryview(content)
        while unwritten:
            written = os.pwrite(self._descriptor, unwritten, offset)
            offset, unwritten = offset + written, unwritten[written:]
        self._end = offset

    def _damage(self) -> DistStoreError:
        return DistStoreError(
            f"{self._path} is damaged at byte {self._end}: something else has written to it. "
            "Delete it, and start the job again."
        )
