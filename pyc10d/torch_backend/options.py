"""Reads a call's options, which come as one of torch's objects or as plain arguments."""

from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

_ZERO = timedelta(0)


class Options(NamedTuple):
    op: Any
    root: Any
    timeout: timedelta | None
    is_async: bool


def read(given: tuple[Any, ...], named: dict[str, Any], *names: str) -> Options:
    """`names` are the plain arguments that come before `timeout`."""
    whole: Any = given[0] if given else named.get("opts")
    if len(given) + len(named) == 1 and hasattr(whole, "timeout"):
        timeout = whole.timeout if whole.timeout > _ZERO else None  # negative unless it was given
        op, root = getattr(whole, "reduceOp", None), getattr(whole, "rootRank", None)
        # The Work enforces the timeout, and torch waits for that of a blocking call.
        return Options(op, root, timeout, timeout is not None or getattr(whole, "asyncOp", True))
    names = (*names, "timeout")
    if len(given) > len(names) or not named.keys() <= set(names[len(given) :]):
        raise TypeError(f"after the tensors, pass either an options object or: {', '.join(names)}")
    plain = dict(zip(names, given, strict=False)) | named
    op, root = plain.get("op", dist.ReduceOp.SUM), plain.get("root", 0)
    return Options(op, root, plain.get("timeout"), True)
