"""torch's ProcessGroup methods, on one of ours. The method names and arguments are torch's."""

import contextlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pyc10d.errors import PeerLostError
from pyc10d.group import world
from pyc10d.group.process_group import ProcessGroup
from pyc10d.torch_backend import sparse
from pyc10d.torch_backend.work import TorchWork, await_earlier_hooks, is_for_join

Tensors = list[torch.Tensor]


def _is_async(options: Any) -> bool:
    await_earlier_hooks()
    return bool(getattr(options, "asyncOp", True))


def _op(options: Any) -> Any:
    """A group's methods take an op in place of their options, too."""
    return dist.ReduceOp.SUM if options is None else getattr(options, "reduceOp", options)


def _root(options: Any) -> Any:
    return 0 if options is None else getattr(options, "rootRank", options)


def _lone(tensors: Any) -> Any:
    if isinstance(tensors, torch.Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"expected a list of one, not of {len(tensors)}; make a call for each")
    return tensors[0]


class TorchGroup(dist.ProcessGroup):
    def __init__(self, inner: ProcessGroup, store: Any) -> None:
        super().__init__(inner.rank(), inner.size())  # type: ignore[call-arg]
        self.inner, self._store, self._name = inner, store, ""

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
        self.inner._core.abort(PeerLostError, "it aborted the group.")

    # ---- Reductions ----

    def allreduce(self, tensors: Any, opts: Any = None, *, op: Any = None) -> Any:
        tensor, inner, op = _lone(tensors), self.inner, _op(opts if op is None else op)
        if tensor.is_sparse:
            arguments = (sparse.all_reduce, inner._core, tensor, op)
            return TorchWork(inner._issue("all_gather", [], _is_async(opts), *arguments), [tensor])
        work = TorchWork(pending := inner.all_reduce(tensor, op, _is_async(opts)), [tensor])
        return work.as_native() if pending and tensor.numel() == 1 and is_for_join() else work

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Any:
        inner = self.inner
        arguments = (inner._coalesced_reduction, tensors, _op(opts))
        return TorchWork(inner._issue("all_reduce", [], _is_async(opts), *arguments), tensors)

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Any:
        tensor, op = _lone(tensors), _op(op if isinstance(opts, int) else opts)
        return TorchWork(self.inner.reduce(tensor, _root(opts), op, _is_async(opts)), [tensor])

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        pieces = inputs if isinstance(outputs, torch.Tensor) else _lone(inputs)
        work = self.inner.reduce_scatter(_lone(outputs), pieces, _op(opts), _is_async(opts))
        return TorchWork(work, [_lone(outputs)])

    def reduce_scatter_single(self, output: Any, input: Any, opts: Any = None) -> Any:
        work = self.inner.reduce_scatter_tensor(output, input, _op(opts), _is_async(opts))
        return TorchWork(work, [output])

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Any:
        return self._each(self.reduce_scatter_single, outputs, inputs, opts)

    @staticmethod
    def _each(call: Callable[..., Any], outputs: Tensors, inputs: Tensors, opts: Any) -> Any:
        """Calls end in order, and one that fails takes the later ones along. So the last tells."""
        pairs = list(zip(outputs, inputs, strict=True))
        works = [call(output, source, opts)._work for output, source in pairs]
        return TorchWork(works[-1] if works else None, outputs)

    # ---- Moving tensors ----

    def broadcast(self, tensors: Any, opts: Any = None, *, root: Any = None) -> Any:
        tensor, root = _lone(tensors), _root(opts if root is None else root)
        return TorchWork(self.inner.broadcast(tensor, root, _is_async(opts)), [tensor])

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        pieces = outputs if isinstance(inputs, torch.Tensor) else _lone(outputs)
        return TorchWork(self.inner.all_gather(pieces, _lone(inputs), _is_async(opts)), pieces)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Any:
        arguments = (self.inner._coalesced_gather, outputs, inputs)
        work = self.inner._issue("all_gather", [], _is_async(opts), *arguments)
        return TorchWork(work, [tensor for row in outputs for tensor in row])

    def all_gather_single(self, output: Any, input: Any, opts: Any = None) -> Any:
        return TorchWork(self.inner.all_gather_single(output, input, _is_async(opts)), [output])

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Any:
        return self._each(self.all_gather_single, outputs, inputs, opts)

    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        pieces = outputs if isinstance(inputs, torch.Tensor) or not outputs else _lone(outputs)
        work = self.inner.gather(_lone(inputs), pieces or None, _root(opts), _is_async(opts))
        return TorchWork(work, pieces)

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        pieces = inputs if isinstance(outputs, torch.Tensor) or not inputs else _lone(inputs)
        work = self.inner.scatter(_lone(outputs), pieces or None, _root(opts), _is_async(opts))
        return TorchWork(work, [_lone(outputs)])

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Any:
        return TorchWork(self.inner.all_to_all(outputs, inputs, _is_async(opts)), outputs)

    def all_to_all_single(
        self, output: Any, input: Any, output_splits: Any, input_splits: Any, opts: Any = None
    ) -> Any:
        work = self.inner.all_to_all_single(
            output, input, output_splits, input_splits, _is_async(opts)
        )
        return TorchWork(work, [output])

    def barrier(self, opts: Any = None) -> Any:
        timeout = getattr(opts, "timeout", timedelta(0))  # negative unless it was given
        return TorchWork(
            self.inner.barrier(_is_async(opts), timeout if timeout > timedelta(0) else None), []
        )

    # The names of earlier releases, which parts of torch still call.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    # ---- Point to point ----

    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> Any:
        return TorchWork(self.inner.isend(_lone(tensors), dstRank, tag), tensors)

    def recv(self, tensors: Tensors, srcRank: int | None, tag: int = 0) -> Any:
        return TorchWork(self.inner.irecv(_lone(tensors), srcRank, tag), tensors)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Any:
        return self.recv(tensors, None, tag)
