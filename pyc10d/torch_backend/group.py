"""torch's ProcessGroup methods, on one of ours. The method names and arguments are torch's."""

import contextlib
from collections.abc import Callable
from datetime import timedelta
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from pyc10d.errors import DistBackendError, PeerLostError
from pyc10d.group import dispatch, world
from pyc10d.group.process_group import ProcessGroup, communicator_of
from pyc10d.torch_backend import options, sparse
from pyc10d.torch_backend.untraced import untraced
from pyc10d.torch_backend.work import TorchWork, await_earlier_hooks, is_for_join

Tensors = list[torch.Tensor]
Method = TypeVar("Method", bound=Callable[..., Any])


def _begin(given: tuple[Any, ...], named: dict[str, Any], *names: str) -> options.Options:
    await_earlier_hooks()
    return options.read(given, named, *names)


def _lone(tensors: Any) -> Any:
    if isinstance(tensors, torch.Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"expected a list of one, not of {len(tensors)}; make a call for each")
    return tensors[0]


def _each(call: Callable[..., Any], outputs: Tensors, inputs: Tensors, how: options.Options) -> Any:
    """Calls end in order, and one that fails takes the later ones along. So the last tells."""
    pairs = list(zip(outputs, inputs, strict=True))
    works = [call(output, source, async_op=how.is_async) for output, source in pairs]
    return TorchWork(works[-1] if works else None, outputs, how.timeout)


def _telling_peers(method: Method) -> Method:
    """Without this, a call that fails before it reaches our group would pair with the next."""

    @wraps(method)
    def call(self: "TorchGroup", *given: Any, **named: Any) -> Any:
        try:
            return method(self, *given, **named)
        except MemoryError:
            self._communicator.abort(DistBackendError, "it ran out of memory in a call.")
            raise
        except KeyboardInterrupt:
            self._communicator.abort(PeerLostError, "it was interrupted by a signal.")
            raise

    return cast(Method, call)


@untraced
class TorchGroup(dist.ProcessGroup):
    def __init__(self, inner: ProcessGroup, store: Any) -> None:
        super().__init__(inner.rank(), inner.size())  # type: ignore[call-arg]
        self.inner, self._store, self._name = inner, store, ""
        self._communicator = communicator_of(inner)

    def __repr__(self) -> str:
        return f"<pyc10d group {self._name!r}: rank {self.rank()} of {self.size()}>"

    def getBackendName(self) -> str:
        return "pyc10d"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def shutdown(self) -> None:
        with contextlib.suppress(ValueError):  # the default group has taken it along
            world.destroy_process_group(self.inner)

    def abort(self) -> None:
        self._communicator.abort(PeerLostError, "it aborted the group.")

    def set_timeout(self, timeout: timedelta) -> None:
        """torch's own would do nothing, in silence."""
        raise NotImplementedError(
            "a pyc10d group keeps its timeout; pass timeout= to init_process_group or new_group"
        )

    # ---- Reductions ----

    @_telling_peers
    def allreduce(self, tensors: Any, *given: Any, **named: Any) -> Any:
        tensor, inner, how = _lone(tensors), self.inner, _begin(given, named, "op")
        if tensor.is_sparse:
            pending = sparse.all_reduce(self._communicator, tensor, how.op, how.is_async)
        else:
            pending = inner.all_reduce(tensor, how.op, how.is_async)
        work = TorchWork(pending, [tensor], how.timeout)
        return work.as_native() if pending and tensor.numel() == 1 and is_for_join() else work

    @_telling_peers
    def allreduce_coalesced(self, tensors: Tensors, *given: Any, **named: Any) -> Any:
        how = _begin(given, named, "op")
        with self._communicator.counting("all_reduce"):
            work = dispatch.all_reduce_coalesced(self._communicator, tensors, how.op, how.is_async)
        return TorchWork(work, tensors, how.timeout)

    @_telling_peers
    def reduce(self, tensors: Any, *given: Any, **named: Any) -> Any:
        tensor, how = _lone(tensors), _begin(given, named, "root", "op")
        work = self.inner.reduce(tensor, how.root, how.op, how.is_async)
        return TorchWork(work, [tensor], how.timeout)

    @_telling_peers
    def reduce_scatter(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> Any:
        blocks = inputs if isinstance(outputs, torch.Tensor) else _lone(inputs)
        output, how = _lone(outputs), _begin(given, named, "op")
        work = self.inner.reduce_scatter(output, blocks, how.op, how.is_async)
        return TorchWork(work, [output], how.timeout)

    @_telling_peers
    def reduce_scatter_single(self, output: Any, input: Any, *given: Any, **named: Any) -> Any:
        how = _begin(given, named, "op")
        work = self.inner.reduce_scatter_tensor(output, input, how.op, how.is_async)
        return TorchWork(work, [output], how.timeout)

    @_telling_peers
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, *given: Any, **named: Any
    ) -> Any:
        how = _begin(given, named, "op")
        return _each(partial(self.inner.reduce_scatter_tensor, op=how.op), outputs, inputs, how)

    # ---- Moving tensors ----

    @_telling_peers
    def broadcast(self, tensors: Any, *given: Any, **named: Any) -> Any:
        tensor, how = _lone(tensors), _begin(given, named, "root")
        work = self.inner.broadcast(tensor, how.root, how.is_async)
        return TorchWork(work, [tensor], how.timeout)

    @_telling_peers
    def allgather(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> Any:
        blocks = outputs if isinstance(inputs, torch.Tensor) else _lone(outputs)
        how = _begin(given, named)
        work = self.inner.all_gather(blocks, _lone(inputs), how.is_async)
        return TorchWork(work, blocks, how.timeout)

    @_telling_peers
    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, *given: Any, **named: Any
    ) -> Any:
        how = _begin(given, named)
        with self._communicator.counting("all_gather"):
            work = dispatch.all_gather_coalesced(self._communicator, outputs, inputs, how.is_async)
        return TorchWork(work, [tensor for row in outputs for tensor in row], how.timeout)

    @_telling_peers
    def all_gather_single(self, output: Any, input: Any, *given: Any, **named: Any) -> Any:
        how = _begin(given, named)
        work = self.inner.all_gather_single(output, input, how.is_async)
        return TorchWork(work, [output], how.timeout)

    @_telling_peers
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, *given: Any, **named: Any
    ) -> Any:
        return _each(self.inner.all_gather_single, outputs, inputs, _begin(given, named))

    @_telling_peers
    def gather(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> Any:
        blocks = outputs if isinstance(inputs, torch.Tensor) or not outputs else _lone(outputs)
        how = _begin(given, named, "root")
        work = self.inner.gather(_lone(inputs), blocks or None, how.root, how.is_async)
        return TorchWork(work, blocks, how.timeout)

    @_telling_peers
    def scatter(self, outputs: Any, inputs: Any, *given: Any, **named: Any) -> Any:
        blocks = inputs if isinstance(outputs, torch.Tensor) or not inputs else _lone(inputs)
        output, how = _lone(outputs), _begin(given, named, "root")
        work = self.inner.scatter(output, blocks or None, how.root, how.is_async)
        return TorchWork(work, [output], how.timeout)

    @_telling_peers
    def alltoall(self, outputs: Tensors, inputs: Tensors, *given: Any, **named: Any) -> Any:
        how = _begin(given, named)
        return TorchWork(self.inner.all_to_all(outputs, inputs, how.is_async), outputs, how.timeout)

    @_telling_peers
    def all_to_all_single(
        self,
        output: Any,
        input: Any,
        output_split_sizes: Any,
        input_split_sizes: Any,
        *given: Any,
        **named: Any,
    ) -> Any:
        how = _begin(given, named)
        work = self.inner.all_to_all_single(
            output, input, output_split_sizes, input_split_sizes, how.is_async
        )
        return TorchWork(work, [output], how.timeout)

    @_telling_peers
    def barrier(self, *given: Any, **named: Any) -> Any:
        how = _begin(given, named)
        return TorchWork(self.inner.barrier(how.is_async, how.timeout), [])

    # The names of earlier releases, which parts of torch still call.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    # ---- Point to point ----

    @_telling_peers
    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> Any:
        return TorchWork(self.inner.isend(_lone(tensors), dstRank, tag), tensors)

    @_telling_peers
    def recv(self, tensors: Tensors, srcRank: int | None, tag: int = 0) -> Any:
        return TorchWork(self.inner.irecv(_lone(tensors), srcRank, tag), tensors)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Any:
        return self.recv(tensors, None, tag)
