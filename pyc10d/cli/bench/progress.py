"""A progress bar. It is drawn between cases only: a thread to animate it would spoil the times."""

import os
from typing import TextIO

_CELLS = 24


class ProgressBar:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._is_enabled = stream.isatty() and os.environ.get("TERM") != "dumb"
        self._is_drawn = False

    def draw(self, done: int, total: int, text: str) -> None:
        if self._is_enabled:
            line = f"[{'#' * (_CELLS * done // total):-<{_CELLS}}] {done}/{total} {text}"
            # A line that wrapped could not be erased.
            columns = os.get_terminal_size(self._stream.fileno()).columns or 80
            self._replace_line(line[: columns - 1])

    def erase(self) -> None:
        if self._is_drawn:
            self._replace_line("")

    def _replace_line(self, line: str) -> None:
        self._is_drawn = bool(line)
        print(f"\r\x1b[K{line}", end="", file=self._stream, flush=True)
