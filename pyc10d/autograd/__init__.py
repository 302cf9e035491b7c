"""Gradients across RPC, for torch's tensors and pyc10d's, with torch.distributed.autograd's API."""

from pyc10d.autograd.functions import backward, context, get_gradients, is_available

__all__ = ["backward", "context", "get_gradients", "is_available"]
