"""Reverse-mode gradients on NumPy arrays, with torch's names."""

from pyc10d.tensor.clipping import clip_grad_norm_, clip_grad_value_
from pyc10d.tensor.functional import (
    cat,
    cross_entropy,
    define_op,
    dropout,
    einsum,
    layer_norm,
    mse_loss,
    stack,
    where,
)
from pyc10d.tensor.graph import enable_grad, is_grad_enabled, no_grad
from pyc10d.tensor.images import adaptive_avg_pool2d, avg_pool2d, conv2d, max_pool2d, pad
from pyc10d.tensor.tensor import Tensor

__all__ = [
    "Tensor",
    "adaptive_avg_pool2d",
    "avg_pool2d",
    "cat",
    "clip_grad_norm_",
    "clip_grad_value_",
    "conv2d",
    "cross_entropy",
    "define_op",
    "dropout",
    "einsum",
    "enable_grad",
    "is_grad_enabled",
    "layer_norm",
    "max_pool2d",
    "mse_loss",
    "no_grad",
    "pad",
    "stack",
    "where",
]
