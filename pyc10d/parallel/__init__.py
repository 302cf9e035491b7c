"""Data-parallel training for NumPy arrays and pyc10d's tensors."""

from pyc10d.parallel.data_parallel import DataParallel
from pyc10d.parallel.sampler import DistributedSampler
from pyc10d.parallel.trees import average, broadcast

__all__ = ["DataParallel", "DistributedSampler", "average", "broadcast"]
