"""Corners of torch's RPC that ported programs rely on."""

import importlib
import pickle
import sys

import pytest

from pyc10d import rpc
from support.jobs import launch, values_of
from support.torch_ranks import use_torch
from support.workers import attempt, drive


def errors_of(rpc, folder):
    """What each mistake raises, in either library."""

    def init(name="w", rank=0, world_size=1, **given):
        given = {"init_method": f"file://{folder}/{rpc.__name__}", "_transports": ["uv"]} | given
        options = rpc.TensorPipeRpcBackendOptions(_channels=["basic"], **given)
        rpc.init_rpc(name, rank=rank, world_size=world_size, rpc_backend_options=options)

    def error_of(call):
        with pytest.raises(Exception) as caught:
            call()
        return caught.value

    before = [
        rpc.get_worker_info,
        rpc.get_rpc_timeout,
        rpc.shutdown,
        lambda: rpc.init_rpc("w", backend="gloo"),
        lambda: rpc.init_rpc("w", rpc_backend_options={}),
        lambda: init(5),
        lambda: init(rank="0"),
        lambda: init(world_size="1"),
        lambda: init(num_worker_threads=0),
        lambda: init(rpc_timeout=-2),
        lambda: init(init_method="no://such"),
    ]
    after = [
        *(lambda to=to: rpc.rpc_sync(to, abs, (1,)) for to in ("x", 3, -1, None, 1.5)),
        lambda: rpc.rpc_async("w", 5),
        lambda: rpc.remote(None, abs),
        lambda: rpc.rpc_sync("w", abs, (1,), timeout="x"),
        lambda: rpc.get_worker_info("x"),
        lambda: pickle.dumps(rpc.RRef(1)),
        init,
    ]
    errors = list(map(error_of, before))
    init(rpc_timeout=7)
    assert rpc.get_rpc_timeout() == 7 and isinstance(rpc.RRef(1), rpc.PyRRef)
    errors += map(error_of, after)
    rpc.shutdown()
    return errors


@pytest.mark.torch
def test_mistakes_can_be_caught_as_torchs_types(monkeypatch, tmp_path):
    def body(_):
        torchs = importlib.import_module("torch.distributed.rpc")
        for ours, theirs in zip(errors_of(rpc, tmp_path), errors_of(torchs, tmp_path), strict=True):
            assert isinstance(ours, type(theirs)), (ours, theirs)

    use_torch(monkeypatch)
    monkeypatch.setenv("TP_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    values_of(launch(body, 1))


def test_no_timeout_and_no_devices():
    assert drive(rpc.get_rpc_timeout, 1, rpc_timeout=0) == 0
    options = rpc.TensorPipeRpcBackendOptions()
    options.set_devices([])
    with pytest.raises(ValueError, match="CPUs only"):
        options.set_device_map("w1", {0: 1})


SCRIPTS = """
import torch

@torch.jit.script
def named(x: torch.Tensor, times: int = 2):
    return x * times

def plain(x: torch.Tensor, times: int = 3):
    return x * times

def is_named(function):
    return function is named
"""


@pytest.mark.torch
def test_script_functions(monkeypatch, tmp_path):
    def body(rank):
        import torch

        from pyc10d import autograd

        if rank == 0:
            rpc.rpc_sync(1, lambda: sys.path.append(str(tmp_path)))
            sys.path.append(str(tmp_path))
            scripts, x = importlib.import_module("scripts"), torch.ones(2, requires_grad=True)
            nameless = torch.jit.script(scripts.plain)
            assert rpc.rpc_sync(1, scripts.is_named, (scripts.named,))
            assert rpc.rpc_async(1, scripts.named, (x,)).wait().tolist() == [2, 2]
            assert rpc.remote(1, nameless, (x,)).to_here().tolist() == [3, 3]
            with autograd.context() as context:
                y = rpc.rpc_sync(1, nameless, (rpc.rpc_sync(1, scripts.named, (x,)),), {"times": 5})
                autograd.backward(context, [y.sum()])
                assert autograd.get_gradients(context)[x].tolist() == [10, 10]

    use_torch(monkeypatch)
    (tmp_path / "scripts.py").write_text(SCRIPTS)
    values_of(attempt(body))
