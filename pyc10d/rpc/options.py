"""What init_rpc takes and get_worker_info gives, under torch's names."""

import enum
from dataclasses import dataclass
from typing import Any

from pyc10d._timeouts import Timeout


class BackendType(enum.Enum):
    """There is one backend, whatever it is called."""

    TENSORPIPE = "TENSORPIPE"


@dataclass(frozen=True)
class WorkerInfo:
    """A worker's name, and its rank."""

    name: str
    id: int


class RpcBackendOptions:
    """Settings for `init_rpc`.

    Attributes:
        rpc_timeout: The default for calls, in seconds; 0 for none.
        init_method: Where to meet, as for `init_process_group`.
    """

    def __init__(self, rpc_timeout: Timeout = 60.0, init_method: str = "env://") -> None:
        self.rpc_timeout, self.init_method = rpc_timeout, init_method


class TensorPipeRpcBackendOptions(RpcBackendOptions):
    """More settings for `init_rpc`.

    Attributes:
        num_worker_threads: How many functions run at once, not counting those that wait for RPC.
        transport: As for `init_process_group`.
    """

    def __init__(
        self,
        *,
        num_worker_threads: int = 16,
        rpc_timeout: Timeout = 60.0,
        init_method: str = "env://",
        device_maps: Any = None,
        devices: Any = None,
        _transports: Any = None,
        _channels: Any = None,
        transport: str | None = None,
    ) -> None:
        _refuse_devices(device_maps or devices)
        super().__init__(rpc_timeout, init_method)
        self.num_worker_threads, self.transport = num_worker_threads, transport
        self.device_maps: dict[str, Any] = {}
        self.devices: list[Any] = []

    def set_device_map(self, to: str, device_map: Any) -> None:
        """Takes only an empty one, since pyc10d is for CPUs."""
        _refuse_devices(device_map)

    def set_devices(self, devices: Any) -> None:
        """Takes only an empty list, since pyc10d is for CPUs."""
        _refuse_devices(devices)


def _refuse_devices(given: object) -> None:
    if given:
        raise ValueError("pyc10d runs on CPUs only; leave out device_maps and devices")
