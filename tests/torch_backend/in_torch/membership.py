"""Groups that lose and gain ranks."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import pyc10d
from in_torch.lifetime import start
from in_torch.training import batches, loss_of, network
from pyc10d.group import world
from support.jobs import PATIENCE_S, await_file, die


def members(name, group=None):
    """Each rank's name, by two of the backend's paths."""
    names = torch.zeros(dist.get_world_size(group))
    names[dist.get_rank(group)] = name
    dist.all_reduce(names, group=group)
    dist.all_gather_object(objects := [None] * len(names), name, group)
    assert objects == names.tolist()
    return objects


def train():
    loss_of(DistributedDataParallel(network())(batches()[0])).backward()


def await_loss():
    with pytest.raises(RuntimeError):
        while True:
            dist.all_reduce(torch.ones(1))


def shrink(rank):
    """Rank 0, which has torch's store, dies. So does rank 2, of which torch is not told."""
    start()
    makers = dist.distributed_c10d._create_shrunk_process_group
    part = dist.new_group([1, 3, 4])
    if rank in (3, 4):
        part = dist.shrink_group([0], part)
        assert dist.get_process_group_ranks(part) == members(rank, part) == [3, 4]
    dist.barrier()
    if rank in (0, 2):
        die()
    await_loss()
    assert dist.shrink_group([0]) is dist.group.WORLD
    assert members(rank) == [1, 3, 4] and dist.get_process_group_ranks(None) == [0, 1, 2]
    train()
    pair = dist.new_group([0, 2])
    assert rank == 3 or members(rank, pair) == [1, 4]
    if rank != 3:
        dist.shrink_group([1])
        assert members(rank) == [1, 4]
    assert dist.distributed_c10d._create_shrunk_process_group is makers
    dist.destroy_process_group()
    assert world.group_count() == 0


def shrink_beside_gloo(rank):
    """A group of pyc10d's keeps its global ranks, although it is the first of its own context."""
    start("gloo")
    part = dist.new_group(backend="pyc10d")
    for gone in range(min(rank, 2)):
        part = dist.shrink_group([0], part)
        assert dist.get_process_group_ranks(part) == members(rank, part) == [*range(gone + 1, 4)]
    dist.barrier()
    dist.destroy_process_group()
    assert world.group_count() == 0


def reconfigure(name, folder):
    """Three processes that share no store: two start, one joins, and the first dies."""
    os.environ.pop("PYC10D_JOB_KEY", None)
    start(init_method=None, store=dist.HashStore(), rank=0, world_size=1, enable_reconfigure=True)
    assert dist._supports_reconfigure()
    with pytest.raises(RuntimeError, match="_reconfigure"):
        dist.barrier()
    (folder / f"draft{name}").write_text(dist._get_reconfigure_handle())
    (folder / f"draft{name}").rename(folder / str(name))

    def form(uuid, names, kind=list, seconds=PATIENCE_S / 2):
        for each in names:
            await_file(folder / str(each))
        handles = kind((folder / str(each)).read_text() for each in names)
        dist._reconfigure(uuid, handles, timeout=timedelta(seconds=seconds)).wait()
        return members(name)

    if name < 2:
        assert form(1, [0, 1]) == [0, 1]
    assert form(2, [2, 0, 1]) == [2, 0, 1]
    with pytest.raises(ValueError, match="uuid 2"):
        form(2, [2, 0, 1])
    with pytest.raises(ValueError, match="own handle"):
        form(3, [(name + 1) % 3])
    train()
    dist.barrier()
    if name == 0:
        die()
    await_loss()
    with pytest.raises(pyc10d.DistError, match="rank 0"):
        form(3, [0, 1, 2], seconds=0.2)
    assert sorted(form(4, [1, 2], set)) == [1, 2]
    dist.destroy_process_group()
    assert world.group_count() == 0
