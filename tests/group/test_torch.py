"""torch's tensors and ops, and programs written for torch.distributed."""

import importlib.util
import inspect

import pytest

import pyc10d
from pyc10d import _pickling
from support.jobs import pyc10d_run, require, run_script

pytestmark = pytest.mark.torch


@pytest.fixture(autouse=True)
def needs_torch():
    require(importlib.util.find_spec("torch"), "torch is not installed")


NEW_IN_2_14 = ("weights_only", "enable_reconfigure")  # the manual lists them as left out


def test_functions_take_torchs_arguments():
    from torch.distributed import distributed_c10d

    names = [
        name for name in pyc10d.__all__ if inspect.isfunction(getattr(distributed_c10d, name, None))
    ]
    assert len(names) > 45
    for name in names:
        ours, theirs = (
            inspect.signature(getattr(m, name)).parameters for m in (pyc10d, distributed_c10d)
        )
        positional = [p.name for p in ours.values() if p.kind is not p.KEYWORD_ONLY]
        assert positional == [p for p in theirs if p[0] != "_" and p not in NEW_IN_2_14], name


PORTED = """
    import os, torch
    import {module} as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    rank, size, log = dist.get_rank(), dist.get_world_size(), []

    def fresh(count=6):
        return torch.arange(count, dtype=torch.float32) * (rank + 1)

    def note(*tensors):
        log.append([tensor.tolist() for tensor in tensors])

    for op in (dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MAX, dist.ReduceOp.AVG):
        dist.all_reduce(x := fresh(), op=op)
        note(x)
    dist.broadcast(x := fresh().bfloat16(), src=2)
    dist.reduce(y := fresh(), dst=1)
    note(x, y if rank == 1 else x)
    dist.all_gather(blocks := [torch.zeros(6) for _ in range(size)], fresh())
    dist.all_gather_single(whole := torch.zeros(6 * size), fresh())
    dist.reduce_scatter_single(part := torch.zeros(2), fresh())
    note(*blocks, whole, part)
    dist.scatter(x := fresh(), blocks[::-1] if rank == 0 else None)
    dist.gather(x, blocks if rank == 1 else None, dst=1)
    dist.all_to_all_single(y := torch.zeros(3 * rank + 3), fresh(), [rank + 1] * 3, [1, 2, 3])
    note(x, y, *blocks)
    future = dist.all_reduce(fresh(), async_op=True).get_future()
    note(future.then(lambda done: done.value()[0] / size).wait())
    after, before = (rank + 1) % size, (rank - 1) % size
    ops = [dist.P2POp(dist.isend, fresh(), after), dist.P2POp(dist.irecv, x, before)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    group = dist.new_group([0, 2])
    if dist.get_rank(group) >= 0:
        dist.broadcast(x, group=group, group_src=1)
    dist.all_gather_object(objects := [None] * size, dict(x=fresh(10_000)[::2], rank=rank))
    note(x, *(each["x"].sum() for each in objects))
    dist.barrier()
    print(log)
    dist.destroy_process_group()
"""


def test_a_program_for_gloo_gives_the_same_results(tmp_path):
    outputs = []
    for module in ("torch.distributed", "pyc10d"):
        done = run_script(tmp_path, PORTED.format(module=module), pyc10d_run(3))
        assert done.returncode == 0, done.stderr
        outputs.append(sorted(line for line in done.stdout.splitlines() if "[[" in line))
    assert len(outputs[0]) == 3 and outputs[0] == outputs[1]


def test_every_kind_of_tensor(tmp_path):
    program = """
        import tracemalloc, ml_dtypes, numpy as np, pytest, torch, pyc10d
        from torch.distributed import ReduceOp

        pyc10d.init_process_group()
        rank = pyc10d.get_rank()

        def fresh(dtype=torch.float32, scale=rank + 1):
            return (torch.arange(12).reshape(3, 4) * scale).to(dtype)

        def reduced(tensor, op=ReduceOp.SUM):
            pyc10d.all_reduce(tensor, op)
            return tensor

        for dtype in (torch.bfloat16, torch.half, torch.double, torch.cfloat, torch.int8):
            assert torch.equal(reduced(fresh(dtype)), fresh(dtype, 3))
        assert torch.equal(reduced(fresh().requires_grad_()), fresh(scale=3))
        parameter = torch.nn.Parameter(fresh())
        assert torch.equal(reduced(parameter, ReduceOp(ReduceOp.MAX)), fresh(scale=2))
        assert torch.equal(reduced(fresh(), ReduceOp.PREMUL_SUM(2.0)), fresh(scale=6))
        assert torch.equal(reduced(fresh().T if rank else fresh().T.contiguous()), fresh(scale=3).T)
        custom = pyc10d.ReduceOp.custom(torch.maximum)
        assert torch.equal(reduced(fresh(torch.bfloat16), custom), fresh(torch.bfloat16, 2))
        assert reduced(torch.tensor(rank + 1)) == 3 and reduced(torch.zeros(0, 2)).shape == (0, 2)
        assert reduced(torch.tensor([1j]).conj() if rank else torch.tensor([3j])).tolist() == [2j]
        mixed = torch.ones(2, dtype=torch.bfloat16) if rank else np.ones(2, ml_dtypes.bfloat16)
        assert reduced(mixed)[1] == 2
        with torch.inference_mode():
            made_there = fresh()
        assert torch.equal(reduced(made_there), fresh(scale=3))
        pyc10d.broadcast(small := fresh(torch.float8_e5m2), 1)
        assert torch.equal(small.float(), fresh(torch.float8_e5m2, 2).float())

        refused = {"cpu": torch.ones(2, device="meta"), "to_dense": fresh().to_sparse()}
        for words, tensor in refused.items():
            with pytest.raises(TypeError, match=words):
                reduced(tensor)

        large = torch.ones(2**22, dtype=torch.bfloat16, requires_grad=True)
        tracemalloc.start()
        reduced(large)
        pyc10d.broadcast_object_list(objects := [large], 1)
        assert tracemalloc.get_traced_memory()[1] < (1 - rank + 0.1) * large.nbytes
        assert objects[0].requires_grad and torch.equal(objects[0], large)
        assert large.untyped_storage().resizable()
    """
    done = run_script(tmp_path, program, pyc10d_run(2))
    assert done.returncode == 0, done.stderr


def test_views_beyond_their_storage_are_refused(tmp_path):
    program = """
        import pytest, torch, pyc10d

        pyc10d.init_process_group()
        for count, kept_bytes in [(100, 0), (100, 396), (100_000, 0), (100_000, 4)]:
            whole = torch.ones(count)
            views = [whole, whole[50:], whole[1::2]]
            whole.untyped_storage().resize_(kept_bytes)
            for view in views:
                with pytest.raises(ValueError, match="storage has been freed"):
                    pyc10d.all_reduce(view)
                with pytest.raises(ValueError, match="storage has been freed"):
                    pyc10d.all_gather_object([None] * 2, view)
    """
    done = run_script(tmp_path, program, pyc10d_run(2))
    assert done.returncode == 0, done.stderr


def test_a_tensor_arrives_while_another_thread_imports_torch(tmp_path):
    import torch

    (tmp_path / "tensor").write_bytes(_pickling.pack_buffers(torch.arange(3))[0])
    program = f"""
        import concurrent.futures, pathlib, pickle, sys
        import pyc10d._pickling

        content = pathlib.Path({str(tmp_path / "tensor")!r}).read_bytes()
        pool, arrivals = concurrent.futures.ThreadPoolExecutor(), []

        def arrive_meanwhile(event, arguments):
            if event == "import" and arguments[0].startswith("torch.") and not arrivals:
                arrivals.append(pool.submit(pickle.loads, content))

        sys.addaudithook(arrive_meanwhile)
        import torch
        assert arrivals[0].result().tolist() == [0, 1, 2]
    """
    done = run_script(tmp_path, program)
    assert done.returncode == 0, done.stderr
