"""Puts a collective into torch's graph."""

from typing import Any

import torch

from pyc10d.nn.recording import Arrays, Transform


class Collective(torch.autograd.Function):
    """It is linear, so its gradient is another one, with the two transforms swapped."""

    @staticmethod
    def forward(
        node: Any, forward: Transform, backward: Transform, outputs: Arrays, *inputs: Any
    ) -> Any:
        node.transforms = backward, forward
        node.inputs = [(each.shape, each.dtype) for each in inputs]
        forward([each.detach() for each in inputs], outputs)
        return tuple(outputs)

    @staticmethod
    def backward(node: Any, *given: Any) -> Any:
        wanted = [torch.zeros(shape, dtype=dtype, device="cpu") for shape, dtype in node.inputs]
        return None, None, None, *_apply(*node.transforms, wanted, *given)


_apply: Any = Collective.apply


def record(
    forward: Transform, backward: Transform, inputs: Arrays, into: Arrays, count: int
) -> Any:
    like = inputs[0]
    outputs = [each.detach() for each in into] or [like.new_zeros(like.shape) for _ in range(count)]
    return _apply(forward, backward, outputs, *inputs)
