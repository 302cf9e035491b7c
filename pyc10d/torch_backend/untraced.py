"""Keeps torch.compile out of the backend, whose pointers and locks it cannot trace."""

from types import FunctionType
from typing import Any, TypeVar

import torch

Class = TypeVar("Class", bound=type)


def untraced(cls: Class) -> Class:
    """Like torch.compiler.disable on each method, without its seconds of imports or its wrapper."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    for method in vars(cls).values():
        if isinstance(method, FunctionType):
            frames.set_code_exec_strategy(method.__code__, frames._FrameExecStrategy(skip, skip))
            vars(method)["_torchdynamo_disable"] = True  # or a traced caller would inline it
    return cls
