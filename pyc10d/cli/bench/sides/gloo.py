"""Gloo's side, through torch.distributed."""

import contextlib
import datetime
import functools
import importlib
import os
import tempfile
from typing import Any

import numpy as np

import pyc10d
from pyc10d.cli.bench.cases import Array, Case
from pyc10d.cli.bench.catalog import ROOT
from pyc10d.cli.bench.errors import RefusalError
from pyc10d.cli.bench.sides import Binding, Call, Side, patterns


def _bind(torch: Any, case: Case) -> Binding:
    def tensor(array: Array) -> Any:
        if case.dtype == "bfloat16":  # torch does not know the NumPy type of ml_dtypes
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    dist, name = torch.distributed, case.collective.name
    if case.collective.is_transfer:
        library = patterns.Transfers(dist.send, dist.recv, dist.isend, dist.irecv, tensor)
        return patterns.transfer(case, library)
    if case.collective.is_of_objects:
        return patterns.objects(case, dist)
    received, sent = case.output_splits, case.input_splits
    source, output = tensor(case.input), tensor(case.output)
    op = getattr(dist.ReduceOp, (case.op or "sum").upper())
    blocks = None
    if name in ("gather", "scatter") and case.rank == ROOT:
        blocks = list((output if name == "gather" else source).chunk(case.ranks))
    # Where torch has the new names, the old ones spend time on a warning.
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    calls: dict[str, Call] = {
        "all_reduce": lambda: dist.all_reduce(source, op),
        "all_reduce_async": lambda: dist.all_reduce(source, op, async_op=True).wait(),
        "broadcast": lambda: dist.broadcast(source, ROOT),
        "reduce": lambda: dist.reduce(source, ROOT, op),
        "all_gather": lambda: all_gather(output, source),
        "reduce_scatter": lambda: reduce_scatter(output, source, op),
        "all_to_all": lambda: dist.all_to_all_single(output, source),
        "all_to_all_uneven": lambda: dist.all_to_all_single(output, source, received, sent),
        "gather": lambda: dist.gather(source, blocks, ROOT),
        "scatter": lambda: dist.scatter(output, blocks, ROOT),
        "barrier": lambda: dist.barrier(),
    }
    return Binding(calls.get(name) or calls[case.collective.kind], case.input, case.output)


def _init_method(is_one_host: bool, cleanup: contextlib.ExitStack) -> str:
    if not is_one_host:
        if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            raise RefusalError("across hosts, --compare gloo needs MASTER_ADDR and MASTER_PORT set")
        return "env://"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    is_root = pyc10d.get_rank() == ROOT
    folders = [cleanup.enter_context(tempfile.TemporaryDirectory()) if is_root else None]
    pyc10d.broadcast_object_list(folders, ROOT)
    return f"file://{folders[0]}/store"


def start(is_one_host: bool, timeout_s: float, cleanup: contextlib.ExitStack) -> Side:
    url = _init_method(is_one_host, cleanup)
    torch = importlib.import_module("torch")
    dist = torch.distributed
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # as under torchrun; otherwise the ranks' pools fight for cores
    dist.init_process_group(
        "gloo",
        url,
        datetime.timedelta(seconds=timeout_s),
        rank=pyc10d.get_rank(),
        world_size=pyc10d.get_world_size(),
    )

    def leave(error_type: type[BaseException] | None, *_: object) -> None:
        if not error_type:
            dist.destroy_process_group()
            # Every rank must be done with the store's file before its folder goes.
            pyc10d.barrier()

    cleanup.push(leave)
    description = f"torch {torch.__version__}, over TCP"
    bind = functools.partial(_bind, torch)
    return Side("Gloo through torch", "gloo", description, dist.barrier, bind, refusal=RuntimeError)
