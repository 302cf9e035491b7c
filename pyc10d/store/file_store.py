"""A store in a file that all processes can reach."""

import os

from pyc10d.store import arguments, lifetime
from pyc10d.store.file_table import FileTable
from pyc10d.store.messages import Message
from pyc10d.store.table_store import TableStore


class FileStore(TableStore):
    """A store in a file, on a file system that has locks.

    Args:
        file_name: A file that is absent, empty or such a store. Any other is refused.
        world_size: If given, the last to close the store removes the file, once this many have
            opened it.
    """

    def __init__(self, file_name: str | os.PathLike[str], world_size: int | None = -1) -> None:
        self._path = os.fsdecode(file_name)
        if not self._path:
            raise ValueError("file_name is empty; give a path that all processes can reach")
        self._table = FileTable(self._path, arguments.user_count(world_size))
        self._lease = lifetime.Lease(self._table.close)
        self._table.join(self._timeout_s)

    def __repr__(self) -> str:
        return f"FileStore({self._path!r})"

    @property
    def path(self) -> str:
        """The file that holds the store."""
        return self._path

    def close(self) -> None:
        """Ends this store and its clones now, as dropping the last of them would."""
        self._table.close()

    def _ask(self, request: Message, wait_s: float) -> Message:
        return self._table.ask(request, wait_s)
