"""Rank 1 goes wrong at some point, and each function returns what its rank was told."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import pyc10d
from in_torch.lifetime import start, sums
from in_torch.training import MANY_BUCKETS, batches, loss_of, network, sharded, train
from support.jobs import die


def _backward(model):
    train(model, batches())
    loss = loss_of(model(batches()[0]))
    return lambda model=model: loss.backward()  # its hooks last only as long as the model


def _ddp(state=None, hook=None, **options):
    model = DistributedDataParallel(network(), **MANY_BUCKETS, **options)
    if hook:
        model.register_comm_hook(state, hook)
    return _backward(model)


def _power_sgd():
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    return _ddp(state, powerSGD_hook.powerSGD_hook)


def _join():
    model = DistributedDataParallel(network())

    def steps():
        with Join([model], divide_by_initial_world_size=False):
            train(model, batches())

    return steps


def _sparse():
    model = DistributedDataParallel(torch.nn.Embedding(4, 2, sparse=True))
    return lambda: model(torch.tensor([1])).sum().backward()


# Each prepares, and returns the step that is to fail.
PLACES = {
    "call": lambda: sums,
    "future": lambda: lambda: dist.all_reduce(torch.ones(1), async_op=True).get_future().wait(),
    "functional": lambda: lambda: functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD) + 1,
    "ddp": _ddp,
    "unused": lambda: _ddp(find_unused_parameters=True),
    "fp16": lambda: _ddp(None, default_hooks.fp16_compress_hook),
    "power_sgd": _power_sgd,
    "join": _join,
    "sparse": _sparse,
    "fsdp": lambda: _backward(sharded(network())),
}


def fail(rank, place, fault):
    start()
    step = PLACES[place]()
    dist.barrier()
    if rank == 1:
        if fault == "death":
            # Rank 0 must have left the barrier, or the death would strike it there.
            dist.recv(torch.zeros(1), 0)
            die()
        step = lambda: dist.all_reduce(torch.ones(12345))  # noqa: E731
    elif fault == "death":
        dist.isend(torch.zeros(1), 1)
    with pytest.raises(RuntimeError) as caught:
        step()
    dist.destroy_process_group()
    return type(caught.value).__name__, str(caught.value)


def time_out(rank, _):
    start()
    hasty = dist.new_group(timeout=timedelta(seconds=0.2))
    patient, changed = dist.new_group(), dist.new_group()
    changed.set_timeout(timedelta(seconds=0.2))
    assert changed._get_backend(torch.device("cpu")).options._timeout == timedelta(seconds=0.2)
    if rank == 0:
        with pytest.raises(pyc10d.DistTimeoutError, match="rank 1"):
            sums(hasty)
        with pytest.raises(pyc10d.DistTimeoutError, match="rank 1"):
            patient.allreduce(torch.ones(1), timeout=timedelta(seconds=0.2)).wait()
        with pytest.raises(dist.DistError, match="rank 1"):
            sums(changed)
    assert sums()
    for name in ("DistBackendError", "DistNetworkError", "DistStoreError", "QueueEmptyError"):
        assert issubclass(getattr(pyc10d, name), getattr(dist, name))
        assert issubclass(getattr(pyc10d, name), pyc10d.DistError)


def count_a_refused_call(rank, _):
    start()
    if rank == 0:
        with pytest.raises(ValueError, match="list of one"):
            dist.group.WORLD.allreduce([torch.ones(1)] * 2)
    with pytest.raises(pyc10d.MismatchError):
        sums()
