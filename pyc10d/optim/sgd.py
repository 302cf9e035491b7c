"""Stochastic gradient descent."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from pyc10d.optim.optimizer import Group, Optimizer, State, check_range, refuse_if_set
from pyc10d.tensor.graph import Array


class SGD(Optimizer):
    """torch.optim.SGD for pyc10d's tensors. `foreach` and `fused` have no effect."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        refuse_if_set(differentiable=differentiable)
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
        }
        super().__init__(params, defaults)

    def _check_options(self, group: Group) -> None:
        for name in ("lr", "momentum", "dampening", "weight_decay"):
            check_range(name, group[name])
        if group["nesterov"] and (group["dampening"] or not group["momentum"]):
            raise ValueError("nesterov=True needs a momentum above 0, and a dampening of 0")

    def update(self, value: Array, gradient: Array, state: State, group: Group) -> Array:
        # As Python's floats, since NumPy's would widen the arrays.
        lr, momentum, dampening, decay = (
            float(group[name]) for name in ("lr", "momentum", "dampening", "weight_decay")
        )
        direction = -gradient if group["maximize"] else gradient
        if decay:
            direction = direction + decay * value
        if momentum:
            velocity = state.get("momentum_buffer")
            if velocity is None:
                velocity = state["momentum_buffer"] = np.array(direction)
            else:
                velocity *= momentum
                velocity += (1 - dampening) * direction if dampening else direction
            direction = direction + momentum * velocity if group["nesterov"] else velocity
        return lr * direction
