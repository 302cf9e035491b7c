"""Keeps torch.compile out of the backend, whose pointers and locks it cannot trace."""

from types import FunctionType
from typing import Any, TypeVar

import torch

Class = TypeVar("Class", bound=type)


def untraced_function(function: Any) -> Any:
    """Like torch.compiler.disable, without its seconds of imports or its wrapper."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # or a traced caller would inline it
    return function


def untraced(cls: Class) -> Class:
    """Likewise, for each method."""
    for method in vars(cls).values():
        if isinstance(method, FunctionType):
            untraced_function(method)
    return cls
