"""Optimizers for pyc10d's tensors, and one that steps parameters on other workers."""

from pyc10d.optim.adam import Adam, AdamW
from pyc10d.optim.distributed import DistributedOptimizer
from pyc10d.optim.optimizer import Optimizer
from pyc10d.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "DistributedOptimizer", "Optimizer"]
