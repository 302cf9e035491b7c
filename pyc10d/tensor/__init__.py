"""Reverse-mode gradients on NumPy arrays, with torch's names."""

from pyc10d.tensor.functional import (
    cat,
    cross_entropy,
    define_op,
    layer_norm,
    mse_loss,
    stack,
    where,
)
from pyc10d.tensor.graph import enable_grad, is_grad_enabled, no_grad
from pyc10d.tensor.tensor import Tensor

__all__ = [
    "Tensor",
    "cat",
    "cross_entropy",
    "define_op",
    "enable_grad",
    "is_grad_enabled",
    "layer_norm",
    "mse_loss",
    "no_grad",
    "stack",
    "where",
]
