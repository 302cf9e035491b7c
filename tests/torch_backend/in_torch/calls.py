"""torch.distributed's calls, on three ranks."""

import inspect
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from pyc10d.torch_backend.group import TorchGroup
from pyc10d.torch_backend.versions import HAS_PYTHON_BACKEND
from support.jobs import PATIENCE_S


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def of(rank, count=6):
    return torch.arange(count, dtype=torch.float32) + 10 * rank + 1


def blanks(size, count=6):
    return [torch.zeros(count) for _ in range(size)]


def each_collective(group, finish, **options):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    options["group"], last = group, dist.get_process_group_ranks(group)[-1]
    every = [of(r) for r in range(size)]
    total, is_last = sum(every), rank == size - 1

    finish(dist.all_reduce(x := of(rank), **options))
    same(x, total)
    finish(dist.broadcast(x := of(rank), last, **options))
    same(x, every[-1])
    finish(dist.reduce(x := of(rank), last, **options))
    same(x, total if is_last else of(rank))
    finish(dist.all_gather(xs := blanks(size), of(rank), **options))
    same(xs, every)
    finish(dist.all_gather_single(x := torch.zeros(6 * size), of(rank), **options))
    same(x, torch.cat(every))
    finish(dist.gather(of(rank), xs := blanks(size) if is_last else None, last, **options))
    same(xs, every if is_last else None)
    finish(dist.scatter(x := torch.zeros(6), every if is_last else None, last, **options))
    same(x, of(rank))
    finish(dist.reduce_scatter(x := torch.zeros(6), every, **options))
    same(x, size * of(rank))
    finish(dist.reduce_scatter_single(x := torch.zeros(6 // size), of(rank), **options))
    same(x, total.chunk(size)[rank])
    finish(dist.all_to_all(xs := blanks(size, 6 // size), list(of(rank).chunk(size)), **options))
    same(xs, [theirs.chunk(size)[rank] for theirs in every])
    finish(dist.all_to_all_single(x := torch.zeros(6), of(rank), **options))
    same(x, torch.cat(xs))
    x, counts = torch.zeros(sum(range(size))), list(range(size))
    sent = torch.full((rank * size,), float(rank))
    finish(dist.all_to_all_single(x, sent, counts, [rank] * size, **options))
    same(x, torch.arange(float(size)).repeat_interleave(torch.tensor(counts)))
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        finish(dist.all_reduce_coalesced(xs := [of(rank), of(rank, 2)], **options))
        same(xs, [total, total[:2]])
        rows = [blanks(2) for _ in range(size)]
        finish(dist.all_gather_coalesced(rows, [of(rank), -of(rank)], **options))
        same(rows, [[theirs, -theirs] for theirs in every])
    finish(dist.barrier(**options))


def check_collectives(rank, size):
    assert dist.get_backend() == "pyc10d"
    each_collective(dist.group.WORLD, lambda work: None)
    each_collective(dist.group.WORLD, lambda work: work.wait(), async_op=True)


def check_ops_and_layouts(rank, size):
    every, Op = torch.stack([of(r) for r in range(size)]), dist.ReduceOp
    for op, fold in [
        (Op.AVG, torch.mean),
        (Op.PRODUCT, torch.prod),
        (Op.MIN, torch.amin),
        (Op.MAX, torch.amax),
    ]:
        dist.all_reduce(x := of(rank), op)
        same(x, fold(every, 0))
    for dtype in (torch.bfloat16, torch.float16, torch.int8, torch.int64, torch.complex64):
        dist.all_reduce(x := of(rank).to(dtype))
        same(x, every.sum(0).to(dtype))
    dist.all_reduce(x := of(rank).view(2, 3).T, async_op=True).wait()
    same(x, every.sum(0).view(2, 3).T)
    dist.all_reduce(x := of(rank).requires_grad_())
    same(x, every.sum(0))
    with torch.inference_mode():
        dist.all_reduce(x := of(rank)[::2], async_op=True).wait()
    same(x, every.sum(0)[::2])
    dist.all_reduce(torch.zeros(0))


def check_coalescing(rank, size):
    for is_async in (False, True):
        xs = [of(rank), of(rank, 2)]
        with dist._coalescing_manager(async_ops=is_async) as manager:
            for x in xs:
                dist.all_reduce(x)
        manager.wait()
        same(xs, [sum(of(r, count) for r in range(size)) for count in (6, 2)])


def check_objects(rank, size):
    dist.all_gather_object(names := [None] * size, "x" * rank)
    assert names == ["x" * r for r in range(size)]
    dist.broadcast_object_list(box := [rank], 1)
    assert box == [1]
    dist.scatter_object_list(box, names if rank == 0 else None)
    assert box == ["x" * rank]
    dist.gather_object(rank, ranks := [None] * size if rank == 0 else None)
    assert ranks == (None if rank else [*range(size)])
    if rank == 0:
        dist.send_object_list(["word"], 1)
    if rank == 1:
        assert (dist.recv_object_list(box, 0), box) == (0, ["word"])


def check_point_to_point(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    sends = [dist.isend(of(rank) + tag, after, tag=tag) for tag in (1, 2)]
    x = torch.zeros(6)
    assert dist.recv(x, before, tag=2) == before
    same(x, of(before) + 2)
    assert dist.recv(x, tag=1) == before
    same(x, of(before) + 1)
    receive = dist.irecv(x, before)
    dist.send(of(rank), after)
    assert all(work.wait() for work in [*sends, receive])
    same(x, of(before))
    large = torch.zeros(1 << 20)
    ops = [dist.P2POp(dist.isend, of(rank, 1 << 20), after), dist.P2POp(dist.irecv, large, before)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    same(large, of(before, 1 << 20))


def check_what_depends_on_the_version(rank, size):
    """Before `check_subgroups`, after which torch 2.14 names groups differently on each rank."""
    group = dist.new_group()
    if not HAS_PYTHON_BACKEND:
        with pytest.raises(ValueError, match=r"cuda:gloo.*Use torch 2.14"):
            dist.new_group(backend="cpu:pyc10d,cuda:gloo")
        return
    dist.monitored_barrier(group)
    dist.gather_single(of(rank), whole := torch.zeros(6 * size), dst=1, group=group)
    assert rank != 1 or whole.equal(torch.cat([of(r) for r in range(size)]))
    group.register_pre_hook(1, (seen := []).append)
    dist.all_reduce(of(rank), group=group)
    assert len(seen) == 1

    mixed = dist.new_group(backend="cpu:pyc10d,cuda:gloo")
    assert isinstance(mixed._get_backend(torch.device("cuda")), dist.ProcessGroupGloo)
    each_collective(mixed, lambda work: work.wait(), async_op=True)
    dist.monitored_barrier(mixed)
    part = mixed.split_group([0, 2] if rank != 1 else [1])
    part.allreduce([x := torch.ones(1)]).wait()
    assert x == part.size() == 2 - rank % 2


def check_subgroups(rank, size):
    ends = dist.new_group([0, 2])
    if rank != 1:
        each_collective(ends, lambda work: None)
        if rank == 2:
            dist.send(of(2), 0, ends)
        else:
            assert dist.recv(torch.zeros(6), group=ends) == 2
        dist.destroy_process_group(ends)
    alone, _ = dist.new_subgroups(1)
    each_collective(alone, lambda work: None)
    backwards = dist.new_group([2, 1, 0], sort_ranks=False)
    each_collective(backwards, lambda work: None)
    if rank:
        each_collective(dist.new_group([1, 2], use_local_synchronization=True), lambda work: None)


def check_futures(rank, size):
    def again(done):
        dist.all_reduce(done.value()[0])
        return done.value()[0]

    work = dist.all_reduce(torch.ones(2), async_op=True)
    same(work.get_future().then(again).wait(), torch.full((2,), float(size**2)))
    assert work.is_completed()
    futures = [dist.broadcast(of(rank), r, async_op=True).get_future() for r in range(size)]
    same(torch.futures.wait_all(futures), [[of(r)] for r in range(size)])
    for _ in range(20):
        first, second = (dist.all_reduce(of(rank), async_op=True) for _ in range(2))
        early = first.get_future()
        assert first.wait() and early.done()
        assert second.wait() and second.get_future().done()


def check_the_order_of_callbacks(rank, size):
    """A call that has ended must not overtake the callback of an earlier one."""
    order = []

    def first_callback(_):
        time.sleep(0.1)
        order.append(1)

    time.sleep(0.02 * rank)  # so that rank 0's first future is pending
    first = dist.all_reduce(of(rank), async_op=True).get_future().then(first_callback)
    second = dist.all_reduce(of(rank), async_op=True)
    while not second.is_completed():
        time.sleep(0.001)
    torch.futures.wait_all([first, second.get_future().then(lambda _: order.append(2))])
    assert order == [1, 2]


def check_functional_collectives(rank, size):
    world, every = dist.group.WORLD, [of(r) for r in range(size)]
    total, own = sum(every), of(rank)
    for result, expected in [
        (functional.all_reduce(own, "avg", world), total / size),
        (functional.broadcast(own, 1, world), of(1)),
        (functional.all_gather_single(own, 0, world), torch.cat(every)),
        (functional.reduce_scatter_single(own, "sum", 0, world), total.chunk(size)[rank]),
        (
            functional.all_to_all_single(own, None, None, world),
            torch.cat([theirs.chunk(size)[rank] for theirs in every]),
        ),
    ]:
        same(result + 0, expected)
    both = [own, -own]
    for (first, second), expected in [
        (functional.all_reduce_coalesced(both, "sum", world), total),
        (functional.all_gather_single_coalesced(both, world), torch.cat(every)),
        (
            functional.reduce_scatter_single_coalesced(both, "sum", [0, 0], world),
            total.chunk(size)[rank],
        ),
    ]:
        same([first + 0, -second], [expected, expected])
    own.requires_grad_()
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        (differentiable.all_reduce(own) * (rank + 1)).sum().backward()
    same(own.grad, torch.full((6,), 6.0))


def check_sparse(rank, size):
    def rows(rank):  # none at all on rank 0
        return (of(rank).view(3, 2) * (torch.arange(3) < rank)[:, None]).to_sparse(1)

    dist.all_reduce(x := rows(rank))
    same(x.to_dense(), sum(rows(r).to_dense() for r in range(size)))
    (y,) = dist.all_reduce(rows(rank), async_op=True).get_future().wait()
    same(y, x)
    with pytest.raises(ValueError, match="SUM or AVG"):
        dist.all_reduce(x, dist.ReduceOp.MAX)


def check_methods_with_plain_arguments(rank, size):
    group, every, Op = dist.group.WORLD, [of(r) for r in range(size)], dist.ReduceOp
    limit, is_root = timedelta(seconds=PATIENCE_S), rank == 1
    same(group.allreduce(of(rank)).result(), [sum(every)])
    same(group.allreduce([of(rank)], Op.MAX, limit).result(), every[-1:])
    same(group.broadcast(of(rank), root=1, timeout=limit).result(), [of(1)])
    same(group.reduce(of(rank), 1, op=Op.MIN).result(), [of(0 if is_root else rank)])
    same(group.allgather(blanks(size), of(rank), limit).result(), every)
    same(group.gather(blanks(size * is_root), of(rank), 1, limit).result(), every * is_root)
    same(group.scatter(torch.zeros(6), every * is_root, root=1).result(), [of(rank)])
    same(group.reduce_scatter(torch.zeros(6), every, op=Op.MAX).result(), [of(rank)])
    assert group.all_to_all_single(torch.zeros(6), of(rank), [], [], timeout=limit).wait()
    assert group.barrier(timeout=limit).wait()
    backend = group._get_backend(torch.device("cpu"))
    same(backend.broadcast(of(rank), root=1).result(), [of(1)])
    assert backend.barrier().wait()
    with pytest.raises(TypeError, match="options object or: op, timeout"):
        group.allreduce(of(rank), root=1)


def check_means_of_integers(rank, size):
    every, AVG = [torch.tensor([r, -2 * r - r // 2, 7]) for r in range(size)], dist.ReduceOp.AVG
    mean = torch.tensor([1, -2, 7])
    for options in ({}, {"async_op": True}):
        works = [
            dist.all_reduce(x := every[rank].clone(), AVG, **options),
            dist.reduce(y := every[rank].clone(), 1, AVG, **options),
            dist.reduce_scatter_single(z := torch.tensor([0]), every[rank], AVG, **options),
        ]
        assert all(work.wait() for work in works if options)
        same([x, y, z], [mean, mean if rank == 1 else every[rank], mean[rank : rank + 1]])


def check_works(rank, size):
    (options := dist.AllreduceOptions()).asyncOp = False
    work = dist.group.WORLD.allreduce([torch.ones(1)], options)
    assert isinstance(work, dist.Work) and work.is_completed()
    same(work.get_future().wait(), [torch.tensor([3.0])])

    time.sleep(0.05 * rank)  # so that rank 0's futures are pending
    boxed = dist.all_reduce(x := torch.ones(2), async_op=True).boxed()
    first, second = (dist.all_reduce(torch.ones(1), async_op=True).get_future() for _ in range(2))
    assert first.then(lambda done: done.value()[0] + second.wait()[0]).wait() == 2 * size
    assert dist.Work.unbox(boxed).wait() and x[0] == size


def check_the_fast_path(rank, size):
    """It reads the options by itself, and gives way to Python for all that it does not know."""
    for name in ("allreduce", "broadcast", "all_gather_single", "reduce_scatter_single"):
        assert not inspect.isfunction(vars(TorchGroup)[name]), name
    for op, expected in [("BAND", 8), ("BOR", 15), ("BXOR", 15), ("SUM", 31), ("MIN", 9)]:
        dist.all_reduce(x := torch.tensor([8 | 1 << rank]), getattr(dist.ReduceOp, op))
        assert x == expected, op
    dist.all_reduce(x := torch.ones(1), dist._make_nccl_premul_sum(0.5))
    assert x == size / 2


def check_what_the_dispatcher_does(rank, size):
    def summed(x):
        dist.all_reduce(x := x + 1)
        return x

    for trace in (
        lambda x: make_fx(summed)(x),
        lambda x: torch.jit.trace(summed, x, check_trace=False),
    ):
        try:
            with warnings.catch_warnings(action="ignore"):
                graph = trace(torch.zeros(2))
        except RuntimeError as error:
            assert HAS_PYTHON_BACKEND or "out of the graph" in str(error)
        else:
            same(graph(torch.ones(2)), torch.full((2,), 2.0 * size))
    for _ in range(rank):  # they send nothing
        with FakeTensorMode():
            dist.all_reduce(torch.ones(2))
        dist.broadcast(torch.ones(2, device="meta"), 0)
    dist.all_reduce(x := functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD))
    assert x == size**2
    with functional.allow_inflight_collective_as_graph_input_ctx():
        time.sleep(0.02 * rank)
        dist.all_reduce(x := torch.ones(2), async_op=True)
        assert functional.wait_tensor(x)[0] == size
    with torch.profiler.profile() as profile:
        each_collective(dist.group.WORLD, lambda work: work.wait(), async_op=True)
        check_point_to_point(rank, size)
        assert dist.barrier(async_op=True).wait()
        work = dist.all_reduce(x, async_op=True)
        while not work.is_completed():
            time.sleep(0.001)
    assert any("allreduce" in event.name for event in profile.events())


def check_splitting(rank, size):
    part = dist.group.WORLD.split_group([2, 0])
    if rank == 1:
        assert part is None
    else:
        same(part.allgather(blanks(2), of(rank)).result(), [of(2), of(0)])
        part.shutdown()
