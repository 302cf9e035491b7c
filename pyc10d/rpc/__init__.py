"""Remote calls and remote references, with the API of torch.distributed.rpc."""

from pyc10d.rpc import functions
from pyc10d.rpc.api import remote, rpc_async, rpc_sync
from pyc10d.rpc.failures import RemoteError
from pyc10d.rpc.lifetime import (
    get_rpc_timeout,
    get_worker_info,
    get_worker_infos,
    init_rpc,
    is_available,
    shutdown,
)
from pyc10d.rpc.options import (
    BackendType,
    RpcBackendOptions,
    TensorPipeRpcBackendOptions,
    WorkerInfo,
)
from pyc10d.rpc.rref import RRef

PyRRef = RRef  # torch's name for its base class

__all__ = [
    "BackendType",
    "PyRRef",
    "RRef",
    "RemoteError",
    "RpcBackendOptions",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "get_worker_infos",
    "init_rpc",
    "is_available",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]
