"""torch's ways to train in parallel, each against one process that sees all the data."""

import contextlib
import copy
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import pyc10d.nn
from pyc10d import autograd, rpc

STEPS = 4
MANY_BUCKETS = {"bucket_cap_mb": 1e-4}


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3)
    )


def batches(rank=0, size=1):
    whole = torch.randn(STEPS, 12, 8, generator=torch.Generator().manual_seed(1))
    return list(whole[:, rank::size])


def loss_of(output):
    return (output - 1).square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(model, inputs, optimizer=None):
    optimizer = optimizer or sgd(model)
    for x in inputs:
        optimizer.zero_grad()
        loss_of(model(x)).backward()
        optimizer.step()
    return model


def same_weights(model, expected, atol=1e-6):
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    torch.testing.assert_close(whole, list(expected.parameters()), rtol=0, atol=atol)


def alone():
    return train(network(), batches())


def check_ddp(rank, size):
    for options in ({}, MANY_BUCKETS, {"gradient_as_bucket_view": True}, {"static_graph": True}):
        model = DistributedDataParallel(network(seed=rank), **options)
        same_weights(train(model, batches(rank, size)), alone())


def check_no_sync(rank, size):
    model = DistributedDataParallel(network())
    optimizer = sgd(model)
    for x in batches(rank, size):
        optimizer.zero_grad()
        for part, context in zip(x.chunk(2), (model.no_sync, contextlib.nullcontext), strict=True):
            with context():
                (loss_of(model(part)) / 2).backward()
        optimizer.step()
    same_weights(model, alone())


class Branches(nn.ModuleList):
    def __init__(self, count):
        super().__init__(network(seed) for seed in range(count))

    def forward(self, inputs):
        return torch.cat([self[branch](x) for branch, x in inputs.items()])


def check_unused_parameters(rank, size):
    """Each rank uses a branch of its own, and nobody the last."""
    model = DistributedDataParallel(Branches(size + 1), find_unused_parameters=True, **MANY_BUCKETS)
    train(model, [{rank: x} for x in batches(rank, size)])
    whole = [{r: x[r::size] for r in range(size)} for x in batches()]
    same_weights(model, train(Branches(size + 1), whole))
    assert model.module[size][0].weight.grad is None


def check_join(rank, size):
    """Rank 0 runs out of data after one step."""
    model = DistributedDataParallel(network(), **MANY_BUCKETS)
    with Join([model], divide_by_initial_world_size=False):
        train(model, batches(rank, size)[: STEPS if rank else 1])
    first, *later = batches()
    others = torch.arange(len(first)) % size != 0
    same_weights(model, train(network(), [first, *(x[others] for x in later)]))


def check_join_with_zero(rank, size):
    """With uneven data, torch itself strays from one process. So Gloo is the judge here."""

    def trained(group):
        model = DistributedDataParallel(network(), process_group=group)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, group, lr=0.1)
        with Join([model, optimizer], divide_by_initial_world_size=False):
            return train(model, batches(rank, size)[: STEPS if rank else 1], optimizer)

    same_weights(trained(None), trained(dist.new_group(backend="gloo")), atol=0)


def check_compiled(rank, size):
    """The compiler sees every Python frame below the model, and must leave ours alone."""
    model = torch.compile(DistributedDataParallel(network()), backend="aot_eager")
    same_weights(train(model, batches(rank, size)), alone())

    @torch.compile(backend="aot_eager")
    def total(x):
        dist.all_reduce(doubled := 2 * x)
        dist.all_reduce(doubled, async_op=True).wait()
        return doubled + 1

    assert total(torch.ones(1)).item() == 2 * size**2 + 1


def check_hooks(rank, size):
    for hook, atol in (
        (default_hooks.fp16_compress_hook, 1e-3),
        (default_hooks.allreduce_hook, 1e-6),
    ):
        model = DistributedDataParallel(network(), **MANY_BUCKETS)
        model.register_comm_hook(None, hook)
        same_weights(train(model, batches(rank, size)), alone(), atol)
    for kind in (dist.BuiltinCommHookType.FP16_COMPRESS, dist.BuiltinCommHookType.ALLREDUCE):
        model = DistributedDataParallel(network(), **MANY_BUCKETS)
        model._register_builtin_comm_hook(kind)
        same_weights(train(model, batches(rank, size)), alone(), 1e-3)


def check_power_sgd(rank, size):
    """It is lossy but linear, so a lone rank that compresses all data takes the same steps."""

    def compressed(group, inputs):
        model = DistributedDataParallel(network(), process_group=group, **MANY_BUCKETS)
        state = powerSGD_hook.PowerSGDState(group, 2, start_powerSGD_iter=2, min_compression_rate=1)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        train(model, 5 * inputs)
        assert len(state.p_memory_dict) > 2
        return model

    lone, _ = dist.new_subgroups(1)
    same_weights(compressed(None, batches(rank, size)), compressed(lone, batches()), 1e-4)


def check_sparse_gradients(rank, size):
    def table():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(20, 4, sparse=True), nn.Linear(4, 2))

    rows = torch.randint(20, (STEPS, 12), generator=torch.Generator().manual_seed(1))
    model = train(DistributedDataParallel(table()), rows[:, rank::size])
    same_weights(model, train(table(), rows))


def check_data_loader(rank, size):
    """Its workers are forked anew in each epoch, and their exits must not pass for the rank's."""
    data, model = torch.cat(batches()), DistributedDataParallel(network())
    sampler = DistributedSampler(data, shuffle=False)
    loader = DataLoader(
        data, 12 // size, sampler=sampler, num_workers=2, multiprocessing_context="fork"
    )
    train(model, (x for _ in range(2) for x in loader))
    same_weights(model, train(network(), 2 * batches()))


def check_zero(rank, size):
    model, expected = DistributedDataParallel(network()), network()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    train(model, batches(rank, size), optimizer)
    same_weights(model, train(expected, batches(), torch.optim.Adam(expected.parameters(), 0.01)))
    optimizer.consolidate_state_dict()
    assert rank or len(optimizer.state_dict()["state"]) == 6


def sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model[::2], model]:
        fully_shard(module, mesh=mesh)
    return model


def check_fsdp(rank, size):
    same_weights(train(sharded(network()), batches(rank, size)), alone())


def check_hybrid_sharding(rank, size):
    for shape in (size, 1), (1, size):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards"))
        same_weights(train(fully_shard(network(), mesh=mesh), batches(rank, size)), alone())


def check_tensor_parallelism(rank, size):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(network(), init_device_mesh("cpu", (size,)), plan)
    same_weights(train(model, batches()), alone())


def check_pipeline(rank, size):
    layers = slice(2, None) if rank else slice(2)
    part = network()[layers]
    stage = PipelineStage(part, rank, size, torch.device("cpu"))
    schedule, optimizer = Schedule1F1B(stage, 3, lambda output, _: loss_of(output)), sgd(part)
    for x in batches():
        optimizer.zero_grad()
        schedule.step(target=x) if rank else schedule.step(x)
        optimizer.step()
    same_weights(part, alone()[layers])


def check_checkpoints(rank, size):
    """Training stops halfway, and goes on in another model."""

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def save_in_background(state, **options):
        checkpoint.async_save(state, **options).result()

    inputs = batches(rank, size)
    for save in (checkpoint.save, save_in_background):
        first, second = sharded(network()), sharded(network(seed=1))
        train(first, inputs[:2], optimizer := sgd(first))
        with tempfile.TemporaryDirectory() as own:
            dist.broadcast_object_list(folder := [own])
            save(state_of(first, optimizer), checkpoint_id=folder[0])
            state = state_of(second, optimizer := sgd(second))
            checkpoint.load(state, checkpoint_id=folder[0])
            dist.barrier()
        set_state_dict(
            second, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        same_weights(train(second, inputs[2:], optimizer), alone())


def first_layer():
    return network()[0]


def remote_gradients(module, context):
    gradients = autograd.get_gradients(context)
    return [gradients[parameter] for parameter in module.local_value().parameters()]


def check_ddp_with_a_remote_module(rank, size):
    """The local layers' gradients are averaged, and the remote layer's are each trainer's own."""
    sample = batches()[0]
    rpc.init_rpc(f"w{rank}")
    remote = pyc10d.nn.RemoteModule(f"w{(rank + 1) % size}", first_layer)
    with torch.no_grad():
        remote(sample)
    dist.barrier()  # both layers are made, so no other thread draws from torch's generator
    local, module = DistributedDataParallel(network()[1:], **MANY_BUCKETS), remote.get_module_rref()
    for whole, own in zip(batches(), batches(rank, size), strict=True):
        on_own = copy.deepcopy(on_whole := network())
        loss_of(on_whole(whole)).backward()
        loss_of(on_own(own)).backward()
        with autograd.context() as context:
            autograd.backward(context, [loss_of(local(remote(own)))])
            gradients = autograd.get_gradients(context)
            torch.testing.assert_close(
                [gradients[parameter] for parameter in local.parameters()],
                [parameter.grad for parameter in on_whole[1:].parameters()],
            )
            torch.testing.assert_close(
                rpc.rpc_sync(module.owner(), remote_gradients, (module, context)),
                [parameter.grad for parameter in on_own[0].parameters()],
            )
    rpc.shutdown()
