"""Key-value stores that the processes of a job share, with the API of torch.distributed's."""

from pyc10d.errors import QueueEmptyError, StoreTimeoutError
from pyc10d.store.base import Store
from pyc10d.store.file_store import FileStore
from pyc10d.store.hash_store import HashStore
from pyc10d.store.prefix_store import PrefixStore
from pyc10d.store.tcp_store import TCPStore

__all__ = [
    "FileStore",
    "HashStore",
    "PrefixStore",
    "QueueEmptyError",
    "Store",
    "StoreTimeoutError",
    "TCPStore",
]
