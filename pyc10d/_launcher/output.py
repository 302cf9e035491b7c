"""Copies the ranks' output to ours, on a thread, so that a slow reader delays no signal."""

import contextlib
import os
import select
import selectors
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from pyc10d._launcher.lines import LineMerger

OWN_LABEL = "pyc10d run: "

_READ_BYTES = 1 << 16
_LONGEST_HELD_BYTES = 1 << 20
_TAIL_BYTES = 4096
# An unfinished line is held back so that no other rank cuts into it, but not for long, because it
# may be a prompt or a progress bar.
_TERMINAL_HOLD_SECONDS = 0.1
_FILE_HOLD_SECONDS = 1.0


class _Destination:
    def __init__(self, descriptor: int, on_error: Callable[[], None]) -> None:
        self.merger = LineMerger()
        self.hold_seconds = _TERMINAL_HOLD_SECONDS if os.isatty(descriptor) else _FILE_HOLD_SECONDS
        self.error: OSError | None = None
        self._descriptor = descriptor
        self._on_error = on_error

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest and self.error is None:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError as error:
                self.error = error
                self._on_error()


@dataclass(eq=False)
class _Stream:
    descriptor: int
    label: bytes
    destination: _Destination
    held: bytes = b""
    held_until: float = 0.0
    tail: bytes = b""

    def take(self, data: bytes) -> None:
        self.tail = (self.tail + data)[-_TAIL_BYTES:]
        cut = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if cut:
            self.held += data[:cut]
            self.release()
        if not self.held:
            self.held_until = time.monotonic() + self.destination.hold_seconds
        self.held += data[cut:]
        if len(self.held) > _LONGEST_HELD_BYTES:
            self.release()

    def release(self) -> None:
        self.destination.write(self.destination.merger.merge(self, self.label, self.held))
        self.held = b""

    def end(self) -> None:
        self.release()
        self.destination.write(self.destination.merger.end_line(self))


class Output:
    """`wake` is called, from the thread, when `error` or `finished` changes."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.finished = False
        self._wake = wake
        self._stdout = _Destination(1, wake)
        self._stderr = self._stdout if os.path.sameopenfile(1, 2) else _Destination(2, wake)
        self._selector = selectors.DefaultSelector()
        self._streams: list[_Stream] = []
        self._rank_stderrs: list[_Stream] = []
        self._own, self._own_writer = self._open_stream(OWN_LABEL, self._stderr)
        self._last_words: Callable[[], str] = str

    @property
    def error(self) -> OSError | None:
        return self._stdout.error or self._stderr.error

    def add_rank(self, label: str) -> tuple[int, int]:
        """The next rank's stdout and stderr, which the caller closes. Call before `start`."""
        _, stdout = self._open_stream(label, self._stdout)
        stream, stderr = self._open_stream(label, self._stderr)
        self._rank_stderrs.append(stream)
        return stdout, stderr

    def stderr_tails(self) -> list[bytes]:
        return [stream.tail for stream in self._rank_stderrs]

    def start(self) -> None:
        threading.Thread(target=self._copy, daemon=True).start()

    def say(self, message: str) -> None:
        os.write(self._own_writer, os.fsencode(message + "\n"))

    def finish(self, last_words: Callable[[], str]) -> None:
        """Have the thread copy what is left, say `last_words()` and end. Does not wait."""
        self._last_words = last_words
        os.close(self._own_writer)

    def _open_stream(self, label: str, destination: _Destination) -> tuple[_Stream, int]:
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        stream = _Stream(reader, label.encode(), destination)
        self._selector.register(reader, selectors.EVENT_READ, stream)
        self._streams.append(stream)
        return stream, writer

    def _copy(self) -> None:
        try:
            while self._own in self._streams:
                self._copy_what_is_ready()
            # A process outside the job may hold a pipe open, so do not wait for its end.
            for stream in self._streams:
                with contextlib.suppress(BlockingIOError):
                    while data := os.read(stream.descriptor, _READ_BYTES):
                        stream.take(data)
                stream.end()
            self._own.take(os.fsencode(self._last_words()))
            self._own.end()
        finally:
            self.finished = True
            self._wake()

    def _copy_what_is_ready(self) -> None:
        now = time.monotonic()
        waits = (stream.held_until - now for stream in self._streams if stream.held)
        for key, _ in self._selector.select(min(waits, default=None)):
            stream = key.data
            if data := os.read(stream.descriptor, _READ_BYTES):
                stream.take(data)
            else:
                stream.end()
                self._selector.unregister(stream.descriptor)
                self._streams.remove(stream)
        # Judged by the time before the reads: a write that blocked since is not a rank's delay.
        for stream in self._streams:
            if stream.held and stream.held_until <= now:
                stream.release()
