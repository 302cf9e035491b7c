"""Lets a test's ranks start with torch imported, which would take each of them seconds."""

import importlib.util
from multiprocessing import forkserver

from support.jobs import require

_server = forkserver.ForkServer()
_server.set_forkserver_preload(
    ["support.jobs", "torch", "torch._dynamo", "torch.distributed.checkpoint"]
)


def require_torch():
    require(importlib.util.find_spec("torch"), "torch is not installed")


def use_torch(monkeypatch):
    require_torch()
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(forkserver, "connect_to_new_process", _server.connect_to_new_process)
