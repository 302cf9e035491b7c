"""torch.distributed's calls, on three ranks."""

import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable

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
    with pytest.raises(TypeError, match="options object or: op, timeout"):
        group.allreduce(of(rank), root=1)


def check_limits(rank, size):
    with pytest.raises(NotImplementedError, match="pass timeout="):
        dist.group.WORLD.set_timeout(timedelta(seconds=1))
    with pytest.raises(ValueError, match="only implemented for GLOO"):
        dist.monitored_barrier()
