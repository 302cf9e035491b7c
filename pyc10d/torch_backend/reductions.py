"""The reductions that torch has and the core lacks: of sparse tensors, and means of integers."""

from typing import Any

import torch

from pyc10d._native import CALLS, label_for
from pyc10d.group.communicator import Caller, Communicator
from pyc10d.group.work import Work
from pyc10d.reduce_op import ReduceOp

_INTEGERS = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}


def _check(tensor: torch.Tensor, op: ReduceOp) -> None:
    if op not in (ReduceOp.SUM, ReduceOp.AVG):
        raise ValueError(f"sparse tensors can be reduced with SUM or AVG, not {op!r}")
    if not tensor.is_cpu:
        raise TypeError(f"the tensor is on {tensor.device}, not in CPU memory; pass tensor.cpu()")
    if op == ReduceOp.AVG and not (tensor.is_floating_point() or tensor.is_complex()):
        raise TypeError(f"{op!r} is not defined for {tensor.dtype}; use SUM, or convert first")


def _sum(call: Caller, size: int, tensor: torch.Tensor, op: ReduceOp) -> None:
    def gather(own: torch.Tensor, counts: list[int], label: bytes = b"") -> Any:
        rows: Any = own.new_empty((sum(counts), *own.shape[1:]))
        call("all_gather", list(rows.split(counts)), own.contiguous(), label=label)
        return rows

    # Both modes belong to a thread, and this is not the caller's.
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        own = tensor.coalesce()
        layout = label_for(f"sparse {tuple(own.shape)} {own.sparse_dim()} {own.dtype}")
        counts = gather(torch.tensor([own._nnz()]), [1] * size, layout).tolist()
        indices, values = gather(own.indices().T, counts), gather(own.values(), counts)
        total = torch.sparse_coo_tensor(
            indices.T, values, own.shape, check_invariants=False
        ).coalesce()
        tensor.copy_(total / size if op == ReduceOp.AVG else total)


def all_reduce_sparse(
    communicator: Communicator, tensor: torch.Tensor, given: object, is_async: bool
) -> Work | None:
    """Gathers every rank's entries.

    Always on the thread for routines, so that it reads the tensor after those ahead of it.
    """
    with communicator.counting("all_gather"):
        _check(tensor, op := ReduceOp(given))
        work = communicator.start(
            "all_gather", lambda call: _sum(call, communicator.size, tensor, op), []
        )
    if is_async:
        return work
    work.wait()
    return None


def average(
    communicator: Communicator,
    name: str,
    output: Any,
    input: Any,
    root: int,
    async_op: bool,
) -> Any:
    """The reducing call of that name, with AVG. As in NCCL, integers round towards zero."""
    outputs = output if isinstance(output, list) else [output]
    collective = CALLS[name].collective
    if not outputs or any(each.dtype not in _INTEGERS for each in outputs):
        return communicator.call(name, output, input, root, ReduceOp.AVG, async_op)

    def routine(call: Caller) -> None:
        call(name, output, input, root, label=label_for("AVG"))
        if name != "reduce" or root == communicator.rank:
            for each in outputs:
                with torch.inference_mode(each.is_inference()):
                    each.div_(communicator.size, rounding_mode="trunc")

    communicator.check(name, output, input, root)
    if async_op:
        return communicator.start(collective, routine, outputs)
    return communicator.run(collective, routine)
