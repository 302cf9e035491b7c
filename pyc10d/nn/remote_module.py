"""A torch module that stands for one on another worker."""

import re
from collections.abc import Callable
from typing import Any, NoReturn, Self

from pyc10d import rpc
from pyc10d.futures import Future
from pyc10d.rpc import current

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "pyc10d.nn.RemoteModule holds torch modules, and torch is not installed. Run `pip install "
        "torch`, or keep a model of pyc10d's tensors behind rpc.remote().",
        name="torch",
    ) from None

# As Any, so that this file's types check the same with and without torch.
_Module: Any = torch.nn.Module


def _worker_of(remote_device: str) -> rpc.WorkerInfo:
    forms = "'worker/cpu', 'rank:1/cpu' or a worker's name"
    if not isinstance(remote_device, str):
        raise TypeError(f"remote_device must be a string, {forms}, not {remote_device!r}")
    parts = re.fullmatch(r"(?:rank:(\d+)|([^/]+))(?:/([^/]+))?", remote_device)
    if parts is None:
        raise ValueError(f"remote_device must be {forms}, not {remote_device!r}")
    rank, name, device = parts.groups()
    if device not in (None, "cpu", "cpu:0"):
        raise ValueError(f"pyc10d has CPUs only, not {device!r}; write {forms}")
    agent = current.require()
    return agent.workers.info(current.rank_of(agent, name or int(rank)))


def _create(module_cls: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    module = module_cls(*args, **kwargs)
    if not isinstance(module, _Module):
        raise ValueError(f"module_cls must make a torch.nn.Module, not a {type(module).__name__}")
    return module


def _forward(module: rpc.RRef[Any], is_recorded: bool, args: Any, kwargs: Any) -> Any:
    with torch.set_grad_enabled(is_recorded):
        return module.local_value()(*args, **kwargs)


def _parameter_references(module: rpc.RRef[Any], recurse: bool) -> list[rpc.RRef[Any]]:
    return [rpc.RRef(parameter) for parameter in module.local_value().parameters(recurse)]


def _set_mode(module: rpc.RRef[Any], mode: bool) -> None:
    """Not through a proxy, which would send back what train() returns: the whole module."""
    module.local_value().train(mode)


class RemoteModule(_Module):  # type: ignore[misc]
    """Makes `module_cls(*args, **kwargs)` on a worker, and runs its forward pass there.

    It does not wait for the module, so an error in making it comes with the first use.

    Args:
        remote_device: "worker/cpu", "rank:1/cpu" or a worker's name.
    """

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., Any],
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        worker = _worker_of(remote_device)
        if isinstance(module_cls, _Module) or not callable(module_cls):
            raise TypeError(
                f"module_cls must be a class such as torch.nn.Linear, not a "
                f"{type(module_cls).__name__}; its arguments go in args and kwargs"
            )
        self._attach(rpc.remote(worker, _create, current.request(module_cls, args, kwargs)))

    def _attach(self, module_rref: rpc.RRef[Any]) -> None:
        super().__init__()
        self.module_rref, self.on, self.device = module_rref, module_rref.owner_name(), "cpu"

    @staticmethod
    def init_from_module_rref(remote_device: str, module_rref: rpc.RRef[Any]) -> "RemoteModule":
        """One that stands for a module which exists already, on that worker."""
        worker = _worker_of(remote_device)
        if not isinstance(module_rref, rpc.RRef):
            raise TypeError(f"module_rref must be an RRef, not a {type(module_rref).__name__}")
        if module_rref.owner_name() != worker.name:
            raise ValueError(
                f"the module is on {module_rref.owner_name()!r}, so remote_device must name that "
                f"worker, not {worker.name!r}"
            )
        module: RemoteModule = RemoteModule.__new__(RemoteModule)
        module._attach(module_rref)
        return module

    def _ask(self, function: Callable[..., Any], *args: Any) -> Any:
        return rpc.rpc_sync(self.on, function, (self.module_rref, *args))

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the module on its worker, and returns the result."""
        return self._ask(_forward, torch.is_grad_enabled(), args, kwargs)

    def forward_async(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Like `forward`, but returns a future."""
        return rpc.rpc_async(
            self.on, _forward, (self.module_rref, torch.is_grad_enabled(), args, kwargs)
        )

    def remote_parameters(self, recurse: bool = True) -> list[rpc.RRef[Any]]:
        """A reference to each of the module's parameters, as `DistributedOptimizer` takes them."""
        return list(self._ask(_parameter_references, recurse))

    def get_module_rref(self) -> rpc.RRef[Any]:
        """A reference to the module itself."""
        return self.module_rref

    def train(self, mode: bool = True) -> Self:
        """Sets the module's mode on its worker, for everybody who uses it. `eval` does so too."""
        super().train(mode)
        self._ask(_set_mode, mode)
        return self

    def extra_repr(self) -> str:
        """Names the worker."""
        return f"on={self.on!r}"

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise RuntimeError(
            f"a deep copy of a RemoteModule would still share the module on {self.on!r}; "
            "copy the module there, and pass its RRef to init_from_module_rref()"
        )

    def _refuse(self, method: str) -> NoReturn:
        remedy = (
            "use remote_parameters()"
            if method.endswith("parameters")
            else f"run it there, through get_module_rref().remote().{method}(...)"
        )
        raise ValueError(
            f"a RemoteModule does not support {method}(), since its module is on {self.on!r}; "
            + remedy
        )

    # A parent, and DistributedDataParallel, ask each submodule for what it holds itself: nothing.
    # Asked for everything, the same answer would leave an optimizer or a checkpoint empty.

    def _nothing(self, method: str, recurse: bool) -> Any:
        return self._refuse(method) if recurse else iter(())

    def parameters(self, recurse: bool = True) -> Any:
        """Yields nothing, or with `recurse` raises ValueError. Use `remote_parameters`."""
        return self._nothing("parameters", recurse)

    def buffers(self, recurse: bool = True) -> Any:
        """Yields nothing, or with `recurse` raises ValueError."""
        return self._nothing("buffers", recurse)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Any:
        """Like `parameters`."""
        return self._nothing("named_parameters", recurse)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Any:
        """Like `buffers`."""
        return self._nothing("named_buffers", recurse)

    def state_dict(self, *args: Any, destination: Any = None, **kwargs: Any) -> Any:
        """Adds nothing to a parent's state. Asked for its own, it raises ValueError."""
        return self._refuse("state_dict") if destination is None else destination


def _refusal(method: str) -> Callable[..., Any]:
    def refuse(self: RemoteModule, *args: Any, **kwargs: Any) -> NoReturn:
        """Raises ValueError. Call it on the module's worker, through `get_module_rref()`."""
        self._refuse(method)

    return refuse


# These would change the empty stand-in, and leave the module as it was.
for _method in (
    *("add_module", "register_buffer", "register_parameter", "load_state_dict", "apply"),
    *("to", "to_empty", "cpu", "cuda", "ipu", "mtia", "xpu", "share_memory"),
    *("type", "float", "double", "half", "bfloat16", "requires_grad_", "zero_grad"),
):
    setattr(RemoteModule, _method, _refusal(_method))
