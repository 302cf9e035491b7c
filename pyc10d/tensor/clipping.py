"""Limits gradients in place, as torch.nn.utils does."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from pyc10d.tensor.tensor import Tensor


def _gradients(parameters: Any, name: str, limit: float) -> list[Tensor]:
    if not float(limit) >= 0:
        raise ValueError(f"{name} must be at least 0, not {limit}")
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not given:
        raise ValueError("parameters is empty; an iterator may have been used up already")
    for each in given:
        if not isinstance(each, Tensor):
            raise TypeError(
                f"parameters must hold pyc10d's tensors, not a {type(each).__name__}; of a dict, "
                "pass values()"
            )
    # Tied weights may be listed twice, but have one gradient.
    return list({id(each): each.grad for each in given if each.grad is not None}.values())


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales the gradients so that their norm, as one vector, is at most `max_norm`.

    Returns the norm that they had. `foreach` has no effect.
    """
    gradients, p = _gradients(parameters, "max_norm", max_norm), float(norm_type)
    norms = [each.norm(p).numpy() for each in gradients if each.numel()]
    total = Tensor(norms).norm(p) if norms else Tensor(0.0)
    if error_if_nonfinite and not np.isfinite(total.item()):
        raise RuntimeError(
            f"the gradients' norm is {total.item()}, so they cannot be clipped; skip this step"
        )
    factor = float(max_norm) / (total.item() + 1e-6)
    if not factor >= 1:  # as in torch, a NaN spreads
        for each in gradients:
            each.mul_(factor)
    return total


def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Limits each element of the gradients to `clip_value` and its negative."""
    for each in _gradients(parameters, "clip_value", clip_value):
        each.copy_(each.clamp(-float(clip_value), float(clip_value)))
