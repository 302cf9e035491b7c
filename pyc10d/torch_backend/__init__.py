"""The "pyc10d" backend of torch.distributed. `pyc10d_torch_hook` imports it on first use."""
