"""Recognises torch's objects. Nobody can hold one before importing torch, so this never does."""

import sys


def reduce_op_parts(op: object) -> tuple[str, object] | None:
    """The name and the factor of one of torch's reduce ops, or None for anything else."""
    torch_op = getattr(sys.modules.get("torch.distributed"), "ReduceOp", None)
    if torch_op is None:
        return None
    if type(op) is torch_op.RedOpType:
        return op.name, None  # type: ignore[attr-defined]
    if type(op) is not torch_op:
        return None
    name = op.op.name  # type: ignore[attr-defined]
    return name, op.factor if name == "PREMUL_SUM" else None  # type: ignore[attr-defined]
