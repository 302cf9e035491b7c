"""Sums sparse tensors, by gathering every rank's entries."""

from typing import Any

import torch

from pyc10d._native import Group, label_for
from pyc10d.group import calls
from pyc10d.group.sequencer import Routine
from pyc10d.reduce_op import ReduceOp


def all_reduce(seat: calls.Seat, core: Group, tensor: torch.Tensor, given: object) -> Routine:
    if (op := ReduceOp(given)) not in (ReduceOp.SUM, ReduceOp.AVG):
        raise ValueError(f"sparse tensors can be reduced with SUM or AVG, not {op!r}")
    if not tensor.is_cpu:
        raise TypeError(f"the tensor is on {tensor.device}, not in CPU memory; pass tensor.cpu()")
    if op == ReduceOp.AVG and not (tensor.is_floating_point() or tensor.is_complex()):
        raise TypeError(f"{op!r} is not defined for {tensor.dtype}; use SUM, or convert first")

    def gather(own: torch.Tensor, counts: list[int], label: bytes = b"") -> Any:
        rows: Any = own.new_empty((sum(counts), *own.shape[1:]))
        call = calls.all_gather(seat, list(rows.split(counts)), own.contiguous())
        if label:
            call.struct.type_label = label
        core.run(call)
        return rows

    def run() -> None:
        # Both modes belong to a thread, and this may not be the caller's.
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            own = tensor.coalesce()
            layout = label_for(f"sparse {tuple(own.shape)} {own.sparse_dim()} {own.dtype}")
            counts = gather(torch.tensor([own._nnz()]), [1] * seat.size, layout).tolist()
            indices, values = gather(own.indices().T, counts), gather(own.values(), counts)
            total = torch.sparse_coo_tensor(
                indices.T, values, own.shape, check_invariants=False
            ).coalesce()
            tensor.copy_(total / seat.size if op == ReduceOp.AVG else total)

    return run
