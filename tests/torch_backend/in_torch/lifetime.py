"""Default groups of each kind, one after another in the same processes."""

import ctypes
import logging.handlers
import os
import sys
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import pyc10d
import pyc10d_torch_hook
from in_torch.calls import each_collective
from in_torch.training import MANY_BUCKETS, batches, loss_of, network
from pyc10d.group import world
from pyc10d.torch_backend import group_from_store, versions
from support.jobs import PATIENCE_S


def start(backend="pyc10d", init_method="pyc10d://", **options):
    dist.init_process_group(backend, init_method, timedelta(seconds=PATIENCE_S / 2), **options)


def sums(group=None):
    dist.all_reduce(x := torch.ones(1), group=group)
    return x.item() == dist.get_world_size(group)


def mix_backends(rank, folder):
    pairs = [("gloo", "pyc10d"), ("pyc10d", "gloo"), ("cpu:pyc10d", None), ("pyc10d", "pyc10d")]
    for number, (default, other) in enumerate(2 * pairs):
        if number < len(pairs):
            start(default, f"file://{folder}/{number}", rank=rank, world_size=3)
        else:
            start(default)
        group = dist.new_group([1, 2], backend=other)
        assert sums() and (rank == 0 or sums(group))
        dist.all_gather_object(ranks := [None] * 3, rank)
        assert ranks == [0, 1, 2]
        if rank and other != "gloo":
            each_collective(group, lambda work: None)
            loss_of(
                DistributedDataParallel(network(), process_group=group)(batches()[0])
            ).backward()
        dist.barrier()
        dist.destroy_process_group()
        assert world.group_count() == 0, (default, other)


def start_again_on_one_store(rank, folder):
    """As under torchrun, whose agent keeps the store."""
    store = dist.FileStore(f"{folder}/store", 2)
    for _ in range(3):
        start(init_method=None, store=store, rank=rank, world_size=2)
        assert sums() and sums(dist.new_group())
        dist.destroy_process_group()


def keep_apart_from_our_own_api(rank, folder):
    start(init_method=f"file://{folder}/store", rank=rank, world_size=2)
    with pytest.raises(ValueError, match="no default process group"):
        pyc10d.all_gather_object([None, None], rank)
    with pytest.raises(TypeError, match="must be a ProcessGroup"):
        pyc10d.all_gather_object([None, None], rank, dist.group.WORLD)
    pyc10d.init_process_group()
    pyc10d.barrier()
    pyc10d.destroy_process_group()
    assert sums()


def take_the_key_from_the_store_last(rank, folder):
    def has_key_in_store(*arguments, **options):
        start("pyc10d", *arguments, **options)
        has_key = dist.group.WORLD.get_group_store().check(["pyc10d/key"])
        dist.barrier()
        dist.destroy_process_group()
        return has_key

    assert not has_key_in_store("pyc10d://")
    assert has_key_in_store(f"file://{folder}/open", rank=rank, world_size=2)
    os.environ["PYC10D_JOB_KEY"] = "known to both"
    assert not has_key_in_store(f"file://{folder}/closed", rank=rank, world_size=2)


def replace_gloo(rank, folder):
    c10d, log = dist.distributed_c10d, logging.handlers.BufferingHandler(99)
    logging.getLogger("pyc10d").addHandler(log)
    assert not hasattr(c10d._new_process_group_helper, "__wrapped__")
    os.environ["PYC10D_REPLACE_GLOO"] = "maybe"
    del dist.Backend.PYC10D  # torch was imported before the variable was set
    del sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers["pyc10d"]
    pyc10d_torch_hook.register()
    with pytest.raises(ValueError, match="PYC10D_REPLACE_GLOO must be 1 or 0"):
        start("gloo", None, store=dist.HashStore(), rank=0, world_size=1)

    os.environ.update(PYC10D_REPLACE_GLOO=" True", GLOO_SOCKET_IFNAME="nowhere0")
    with pytest.raises(ValueError, match="GLOO_SOCKET_IFNAME=nowhere0 names no interface"):
        start("gloo", None, store=dist.HashStore(), rank=0, world_size=1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for number, asked in enumerate([None, "GLOO", "cpu:gloo"]):
        start(asked, f"file://{folder}/{number}", rank=rank, world_size=2)
        groups = [dist.new_group(), dist.new_group(backend="gloo"), dist.new_group([0])]
        assert sums() and sums(groups[0]) and sums(groups[1])
        assert world.group_count() == 4 - rank
        loss_of(DistributedDataParallel(network())(batches()[0])).backward()
        assert dist.get_backend() == (asked or "undefined").lower()
        assert dist.get_backend(groups[1]) == "gloo"
        dist.monitored_barrier()
        dist.monitored_barrier(groups[1])
        if rank == 0:
            with pytest.raises(dist.DistError, match="rank 1"):
                dist.monitored_barrier(groups[1], timedelta(seconds=0.1))
        dist.barrier()
        dist.destroy_process_group()
    assert [record.getMessage().count("in place of Gloo") for record in log.buffer] == [1]

    start("cpu:gloo,cuda:gloo", f"file://{folder}/mixed", rank=rank, world_size=2)
    assert isinstance(dist.group.WORLD._get_backend(torch.device("cuda")), dist.ProcessGroupGloo)
    assert sums() and world.group_count() == versions.HAS_PYTHON_BACKEND
    assert versions.HAS_PYTHON_BACKEND or "keep Gloo" in log.buffer[-1].getMessage()
    dist.barrier()
    dist.destroy_process_group()


def meet_in_a_store(rank, folder):
    store = dist.FileStore(f"{folder}/store", 2)
    for end in ("shutdown", "abort"):
        group = group_from_store(dist.PrefixStore(end, store), rank, 2, PATIENCE_S)
        assert group.allreduce(torch.ones(1)).result() == [2] and not dist.is_initialized()
        store.set(f"{end} {rank}", "")
        store.wait([f"{end} {1 - rank}"])
        getattr(group, end)()
        assert world.group_count() == 0
    with pytest.raises(ValueError, match="rank"):
        group_from_store(store, 2, 2)
    with pytest.raises(TypeError, match="stores"):
        group_from_store({}, 0, 1)


def connect_two_jobs(rank, folder):
    """As libraries do that send a trainer's weights to a server."""
    start(init_method=None, store=dist.HashStore(), rank=0, world_size=1)
    store, limit = dist.FileStore(f"{folder}/store", 2), timedelta(seconds=PATIENCE_S)
    both, _ = dist.distributed_c10d._new_process_group_helper(
        2, rank, [], "pyc10d", store, "both", timeout=limit
    )
    assert both.allreduce(torch.ones(1)).result() == [2] and sums()
    dist.destroy_process_group()
    assert world.group_count() == 0


def meet_another_version(rank, folder):
    versions.IS_TESTED = False
    with warnings.catch_warnings(record=True, action="always") as caught:
        start()
        assert sums(dist.new_group())
    assert sum("tested with torch 2.13 and 2.14" in str(each.message) for each in caught) == 1
    del dist.Backend.PYC10D, dist.Backend.register_backend
    pyc10d_torch_hook.register()  # as `import torch` would, which must survive


def hold_the_gil(pipe):
    """Blocks in a C call that keeps the GIL, until the other rank writes."""
    descriptor = os.open(pipe, os.O_RDWR)
    assert ctypes.PyDLL(None).read(descriptor, ctypes.create_string_buffer(1), 1) == 1
    os.close(descriptor)


def progress_without_python(rank, folder):
    """Rank 1's call can end only if rank 0's goes on while that rank runs no Python at all."""
    start()
    pipe = folder / "pipe"
    if rank == 0:
        os.mkfifo(pipe)
    dist.barrier()
    descriptor = os.open(pipe, os.O_RDWR)
    work = dist.all_reduce(x := torch.ones(1 << 22), async_op=True)
    if rank == 0:
        hold_the_gil(pipe)
    else:
        work.wait()
        os.write(descriptor, b"x")
    assert work.wait() and x.eq(2).all()

    # The same within backward, where rank 1 waits for the first bucket.
    model, works = DistributedDataParallel(network(), **MANY_BUCKETS), []

    def hook(_, bucket):
        works.append(dist.all_reduce(bucket.buffer(), async_op=True))
        return works[-1].get_future().then(lambda done: done.value()[0])

    def in_first_layer(_):
        assert works
        if rank == 0:
            hold_the_gil(pipe)
        else:
            works[0].wait()
            os.write(descriptor, b"x")

    model.register_comm_hook(None, hook)
    for _ in range(2):  # the first step has one bucket
        loss_of(model(batches()[0])).backward()
    works.clear()
    model.module[0].weight.register_hook(in_first_layer)
    loss_of(model(batches()[0])).backward()
