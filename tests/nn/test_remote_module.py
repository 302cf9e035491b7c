"""RemoteModule, and DistributedOptimizer with torch's optimizers.

Each worker takes seconds to import torch, so the checks share one job.
"""

import copy
import importlib.util
import pickle
from datetime import timedelta

import pytest

import pyc10d.nn
from pyc10d import autograd, rpc
from pyc10d.optim import DistributedOptimizer
from support.jobs import PATIENCE_S, require, values_of
from support.workers import attempt, echo


def seeded(kind, *args, **kwargs):
    import torch

    torch.manual_seed(0)
    return kind(*args, **kwargs)


def twins(kind, *args, **kwargs):
    remote = pyc10d.nn.RemoteModule("w1/cpu", seeded, (kind, *args), kwargs)
    return seeded(kind, *args, **kwargs), remote


def check_calls(torch, nn):
    RemoteModule, x = pyc10d.nn.RemoteModule, torch.ones(3, 4)
    local, remote = twins(nn.Linear, 4, 2)
    adopted = RemoteModule.init_from_module_rref("rank:1/cpu", remote.get_module_rref())
    for result in (
        remote(x),
        remote.forward(input=x),
        remote.forward_async(x).wait(),
        adopted(x),
        rpc.rpc_sync(1, echo, (remote,))(x),
        rpc.rpc_sync(1, lambda module, x: module(x), (nn.Sequential(remote), x)),
    ):
        assert torch.equal(result, local(x))
    with torch.no_grad():
        assert not remote(x).requires_grad
    assert remote(x).requires_grad

    for place, name in (("w1", "w1"), ("rank:1", "w1"), ("rank:0/cpu", "w0")):
        dropout = RemoteModule(place, nn.Dropout, (1.0,))
        parent = nn.Sequential(dropout)
        assert f"on={name!r}" in repr(parent)
        assert torch.equal(parent.eval()(x), x)
        assert not dropout.training
        assert not dropout.train()(x).any()


def check_mistakes(torch, nn):
    RemoteModule = pyc10d.nn.RemoteModule
    local, remote = twins(nn.Linear, 4, 2)
    for mistake, error, message in [
        (lambda: RemoteModule("w1/cuda:0", nn.ReLU), ValueError, "CPUs only"),
        (lambda: RemoteModule("w1/", nn.ReLU), ValueError, "remote_device must be"),
        (lambda: RemoteModule("w9/cpu", nn.ReLU), ValueError, "no worker 'w9'"),
        (lambda: RemoteModule("rank:9/cpu", nn.ReLU), ValueError, "no worker 9"),
        (lambda: RemoteModule(1, nn.ReLU), TypeError, "must be a string"),
        (lambda: RemoteModule("w1", local), TypeError, "must be a class"),
        (lambda: RemoteModule("w1", nn.Linear, 4), TypeError, "must be a tuple"),
        (lambda: RemoteModule("w1", list)(), ValueError, r"w1.*not a list"),
        (lambda: RemoteModule.init_from_module_rref("w0", remote.module_rref), ValueError, "'w1'"),
        (lambda: remote(torch.ones(5)), RuntimeError, "w1"),
        (remote.parameters, ValueError, "remote_parameters"),
        (remote.state_dict, ValueError, "get_module_rref"),
        (remote.double, ValueError, "get_module_rref"),
        (lambda: copy.deepcopy(remote), RuntimeError, "still share"),
        (lambda: pickle.dumps(remote), RuntimeError, "only by RPC"),
    ]:
        with pytest.raises(error, match=message):
            mistake()


def check_optimizers(torch, nn):
    dense = (nn.Linear, 4, 2), {}, torch.linspace(-1, 1, 12).reshape(3, 4)
    sparse = (nn.Embedding, 5, 2), {"sparse": True}, torch.tensor([1, 3, 1])
    for kind, options, (arguments, named, x) in [
        (torch.optim.AdamW, {}, dense),
        # This one writes to the gradients.
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "foreach": True}, dense),
        (torch.optim.SGD, {}, sparse),
        (torch.optim.SparseAdam, {}, sparse),
    ]:
        local, remote = twins(*arguments, **named)
        references = remote.remote_parameters()
        here = kind(local.parameters(), 0.1, **options)
        there = DistributedOptimizer(kind, references, 0.1, **options)
        for _ in range(3):
            here.zero_grad()
            local(x).sin().sum().backward()
            here.step()
            with autograd.context() as context_id:
                autograd.backward(context_id, [remote(x).sin().sum()])
                there.step(context_id)
        for parameter, reference in zip(local.parameters(), references, strict=True):
            assert torch.allclose(parameter, reference.to_here())
            assert rpc.rpc_sync(1, lambda r: r.local_value().grad, (reference,)) is None


def check_inside_ddp(torch, nn, rank, folder):
    """Each rank has a remote layer of its own, below a local one whose gradients are averaged."""
    patience = timedelta(seconds=PATIENCE_S / 2)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", patience, 2, rank)
    top = seeded(nn.Linear, 2, 1)
    remote = pyc10d.nn.RemoteModule(
        f"w{1 - rank}", nn.Embedding.from_pretrained, (torch.eye(2), False)
    )
    model = nn.parallel.DistributedDataParallel(nn.Sequential(remote, top))
    assert list(model.state_dict()) == ["module.1.weight", "module.1.bias"]
    model.load_state_dict(model.state_dict())
    references = [*remote.remote_parameters(), *map(rpc.RRef, model.parameters())]
    optimizer = DistributedOptimizer(torch.optim.SGD, references, lr=1)
    for _ in range(2):
        table, weight = references[0].to_here().detach(), top.weight.detach().clone()
        rows = [torch.empty(2), torch.empty(2)]
        torch.distributed.all_gather(rows, table[rank])
        with autograd.context() as context_id:
            autograd.backward(context_id, [model(torch.tensor([rank])).sum()])
            optimizer.step(context_id)
        assert torch.allclose(top.weight, weight - sum(rows) / 2)
        assert torch.allclose(references[0].to_here()[rank], table[rank] - weight[0])
    torch.distributed.destroy_process_group()


@pytest.mark.torch
def test_remote_modules_and_torchs_optimizers(tmp_path, monkeypatch):
    require(importlib.util.find_spec("torch"), "torch is not installed")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def worker(rank):
        import torch

        torch.optim.SGD([torch.zeros(1)])  # its first use imports for seconds: do so side by side
        if rank == 0:
            for check in (check_calls, check_mistakes, check_optimizers):
                check(torch, torch.nn)
        check_inside_ddp(torch, torch.nn, rank, tmp_path)

    values_of(attempt(worker))
