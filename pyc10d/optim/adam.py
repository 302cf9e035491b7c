"""Adam, with AMSGrad and decoupled weight decay as options."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from pyc10d.optim.optimizer import Group, Optimizer, State, check_range, refuse_if_set
from pyc10d.tensor.graph import Array


class Adam(Optimizer):
    """torch.optim.Adam for pyc10d's tensors. `foreach` and `fused` have no effect."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        refuse_if_set(capturable=capturable, differentiable=differentiable)
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults)

    def _check_options(self, group: Group) -> None:
        for name in ("lr", "eps", "weight_decay"):
            check_range(name, group[name])
        if np.shape(group["betas"]) != (2,):
            raise TypeError(f"betas must be two numbers, not {group['betas']!r}")
        for beta in group["betas"]:
            check_range("each of betas", beta, below=1)

    def update(self, value: Array, gradient: Array, state: State, group: Group) -> Array:
        # As Python's floats, since NumPy's would widen the arrays.
        lr, eps, decay = (float(group[name]) for name in ("lr", "eps", "weight_decay"))
        beta1, beta2 = map(float, group["betas"])
        is_decoupled = group["decoupled_weight_decay"]
        if group["maximize"]:
            gradient = -gradient
        if decay and not is_decoupled:
            gradient = gradient + decay * value

        if not state:
            state.update(step=0, exp_avg=np.zeros_like(value), exp_avg_sq=np.zeros_like(value))
        state["step"] += 1
        mean, square = state["exp_avg"], state["exp_avg_sq"]
        mean += (1 - beta1) * (gradient - mean)
        square *= beta2
        square += (1 - beta2) * gradient * gradient
        if group["amsgrad"]:
            largest = state.get("max_exp_avg_sq", 0)
            square = state["max_exp_avg_sq"] = np.asarray(np.maximum(largest, square))

        # Both averages start at 0, so early on they are too small by these factors.
        mean_share, square_share = 1 - beta1 ** state["step"], 1 - beta2 ** state["step"]
        change: Array = lr / mean_share * mean / (np.sqrt(square) / math.sqrt(square_share) + eps)
        return change + lr * decay * value if decay and is_decoupled else change


class AdamW(Adam):
    """torch.optim.AdamW: Adam whose weight decay is decoupled from the gradient."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            decoupled_weight_decay=True,
        )
