"""pyc10d's side, once for each transport and algorithm."""

import contextlib
import functools

import numpy as np

import pyc10d
from pyc10d.cli.bench.cases import Case
from pyc10d.cli.bench.catalog import ROOT
from pyc10d.cli.bench.errors import UnsupportedError
from pyc10d.cli.bench.sides import Binding, Call, Side, patterns
from pyc10d.group import world
from pyc10d.rendezvous import connect

_WITH_ALGORITHMS = (
    *("all_reduce", "all_reduce_shared", "all_reduce_async"),
    *("broadcast", "reduce", "all_gather", "reduce_scatter"),
)


def _bind(algorithm: str, case: Case) -> Binding:
    name, source, output = case.collective.name, case.input, case.output
    if algorithm != "auto" and name not in _WITH_ALGORITHMS:
        raise UnsupportedError(f"{name} has no algorithm but auto")
    if case.collective.is_transfer:
        library = patterns.Transfers(pyc10d.send, pyc10d.recv, pyc10d.isend, pyc10d.irecv)
        return patterns.transfer(case, library)
    if case.collective.is_of_objects:
        return patterns.objects(case, pyc10d)
    received, sent = case.output_splits, case.input_splits
    op = pyc10d.ReduceOp.__members__[(case.op or "sum").upper()]
    if name == "all_reduce_planned":
        plan = pyc10d.plan_all_reduce(source, op)
        return Binding(lambda: plan(), source, output)
    if name == "all_reduce_shared":
        source = output = pyc10d.shared_empty(source.shape, source.dtype)
        name = "all_reduce"
    blocks = None
    if name in ("gather", "scatter") and case.rank == ROOT:
        blocks = np.split(output if name == "gather" else source, case.ranks)
    calls: dict[str, Call] = {
        "all_reduce": lambda: pyc10d.all_reduce(source, op, algorithm=algorithm),
        "all_reduce_async": lambda: pyc10d.all_reduce(
            source, op, async_op=True, algorithm=algorithm
        ).wait(),
        "broadcast": lambda: pyc10d.broadcast(source, ROOT, algorithm=algorithm),
        "reduce": lambda: pyc10d.reduce(source, ROOT, op, algorithm=algorithm),
        "all_gather": lambda: pyc10d.all_gather_into_tensor(output, source, algorithm=algorithm),
        "reduce_scatter": lambda: pyc10d.reduce_scatter_tensor(
            output, source, op, algorithm=algorithm
        ),
        "all_to_all": lambda: pyc10d.all_to_all_single(output, source),
        "all_to_all_uneven": lambda: pyc10d.all_to_all_single(output, source, received, sent),
        "gather": lambda: pyc10d.gather(source, blocks, ROOT),
        "scatter": lambda: pyc10d.scatter(output, blocks, ROOT),
        "barrier": lambda: pyc10d.barrier(),
    }
    return Binding(calls[name], source, output)


def _make_default(group: pyc10d.ProcessGroup) -> None:
    # Calls on the default group take the shortest path, so each transport's gets to be it.
    world.default = group


def start(
    transports: list[str], algorithms: list[str], timeout_s: float, cleanup: contextlib.ExitStack
) -> list[Side]:
    """The default group must exist, on the first of the transports."""
    groups = [world.resolve(None)]
    for transport in transports[1:]:
        join = functools.partial(connect.connect, None, None, -1, -1, timeout_s, transport)
        groups.append(world.found(join, timeout_s))
        cleanup.callback(pyc10d.destroy_process_group, groups[-1])
    cleanup.callback(_make_default, groups[0])
    sides = []
    for transport, group in zip(transports, groups, strict=True):
        for algorithm in algorithms:
            details = [each for each in (transport, algorithm) if each != "auto"]
            side = Side(
                " ".join(["pyc10d", *details]),
                "pyc10d",
                f"version {pyc10d.__version__}, transport {transport}, algorithm {algorithm}",
                pyc10d.barrier,
                functools.partial(_bind, algorithm),
                enter=functools.partial(_make_default, group),
                refusal=ValueError,
                transport=transport,
                algorithm=algorithm,
            )
            sides.append(side)
    return sides
