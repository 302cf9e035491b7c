"""Merges several byte streams into one in which every line carries its writer's label."""


class LineMerger:
    """Remembers whose line is unfinished on one destination. Does no I/O."""

    def __init__(self) -> None:
        self._owner: object = None
        self._after_return = False
        self._interrupted: set[object] = set()

    def merge(self, writer: object, label: bytes, data: bytes) -> bytes:
        """What to send to the destination to show `data`."""
        parts = []
        for piece in data.splitlines(keepends=True):
            has_text = piece[0] not in b"\r\n"
            ends_line = piece.endswith(b"\n")
            if self._owner is not writer:
                if not has_text and not ends_line:
                    continue
                if writer in self._interrupted:
                    self._interrupted.remove(writer)
                    if not has_text:
                        continue
                parts += [self.end_line(self._owner), label]
            elif self._after_return and has_text:
                parts.append(label)
            parts.append(piece)
            self._owner = None if ends_line else writer
            self._after_return = piece.endswith(b"\r")
        return b"".join(parts)

    def end_line(self, writer: object) -> bytes:
        """What to send to the destination so that `writer` has no unfinished line there."""
        if writer is None or self._owner is not writer:
            return b""
        self._interrupted.add(writer)
        self._owner = None
        return b"\n"
