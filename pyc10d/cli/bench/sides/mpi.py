"""MPI's side, through mpi4py."""

import contextlib
import importlib
import os
from typing import Any

import numpy as np

from pyc10d.cli.bench.cases import Array, Case
from pyc10d.cli.bench.catalog import ROOT
from pyc10d.cli.bench.errors import RefusalError, UnsupportedError, WrongResultError
from pyc10d.cli.bench.sides import Binding, Call, Side, patterns
from pyc10d.rendezvous.launcher import Launch

_TCP_ONLY = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_coll": "^sm,han",
    # MPICH goes through libfabric, since its UCX does not start when held to TCP on loopback.
    "MPIR_CVAR_NOLOCAL": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "I_MPI_FABRICS": "ofi",
    "FI_PROVIDER": "tcp",
}
_LOOPBACK_ONLY = {"OMPI_MCA_btl_tcp_if_include": "lo", "FI_TCP_IFACE": "lo"}
_THREAD_LEVELS = ("single", "funneled", "serialized", "multiple")


def configure(launch: Launch, tcp_only: bool) -> None:
    """Before joining the job, since ranks on several hosts may start MPI to meet."""
    variables = (_TCP_ONLY if tcp_only else {}) | (_LOOPBACK_ONLY if launch.is_on_one_host else {})
    for name, value in variables.items():
        os.environ.setdefault(name, value)
    with contextlib.suppress(ImportError):  # reported once the ranks can agree who says so
        # mpi4py asks for "multiple" by default, which makes MPI take locks in every call.
        importlib.import_module("mpi4py").rc.thread_level = "single"


def _bind_objects(world: Any, case: Case) -> Binding:
    """mpi4py returns what it has received."""
    own, latest = case.as_object(), list[Any]([None])

    def all_gather() -> None:
        latest[:] = world.allgather(own)

    def broadcast() -> None:
        latest[0] = world.bcast(own, ROOT)

    call = all_gather if case.collective.is_split else broadcast
    return Binding(call, case.input, case.output, lambda: case.take_objects(latest))


def _bind(case: Case) -> Binding:
    from mpi4py import MPI

    def buffer(array: Array) -> Array:
        return array.view(np.uint16) if case.dtype.endswith("float16") else array

    world, in_place = MPI.COMM_WORLD, MPI.IN_PLACE
    if case.collective.is_transfer:
        transfers = world.Send, world.Recv, world.Isend, world.Irecv
        return patterns.transfer(case, patterns.Transfers(*transfers, buffer, MPI.Request.Waitall))
    if case.collective.is_of_objects:
        return _bind_objects(world, case)
    if case.op == "avg":
        raise UnsupportedError("MPI has no average")
    if case.op and case.dtype.endswith("float16"):
        raise UnsupportedError(f"standard MPI cannot reduce {case.dtype}")
    source, output = buffer(case.input), buffer(case.output)
    op = getattr(MPI, "PROD" if case.op == "product" else (case.op or "sum").upper())
    uneven: Any = [source, case.input_splits], [output, case.output_splits]
    sent, reduced = (in_place, source) if case.rank == ROOT else (source, None)
    calls: dict[str, Call] = {
        "all_reduce": lambda: world.Allreduce(in_place, source, op),
        "all_reduce_async": lambda: world.Iallreduce(in_place, source, op).Wait(),
        "broadcast": lambda: world.Bcast(source, ROOT),
        "reduce": lambda: world.Reduce(sent, reduced, op, ROOT),
        "all_gather": lambda: world.Allgather(source, output),
        "reduce_scatter": lambda: world.Reduce_scatter_block(source, output, op),
        "all_to_all": lambda: world.Alltoall(source, output),
        "all_to_all_uneven": lambda: world.Alltoallv(*uneven),
        "gather": lambda: world.Gather(source, output, ROOT),
        "scatter": lambda: world.Scatter(source, output, ROOT),
        "barrier": lambda: world.Barrier(),
    }
    call = calls.get(case.collective.name) or calls[case.collective.kind]
    return Binding(call, case.input, case.output)


def _abort_on_error(error_type: type[BaseException] | None, *_: object) -> None:
    # A rank that leaves alone would wait in MPI_Finalize for ever. On these two, all leave.
    if error_type and not issubclass(error_type, RefusalError | WrongResultError):
        importlib.import_module("mpi4py.run").set_abort_status(1)


def start(ranks: int, tcp_only: bool, cleanup: contextlib.ExitStack) -> Side:
    try:
        import mpi4py
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RefusalError(f"mpi4py cannot load MPI: {error}. Install Open MPI or MPICH.") from None
    cleanup.push(_abort_on_error)
    vendor, version = MPI.get_vendor()
    if MPI.COMM_WORLD.size != ranks:
        raise RefusalError(
            f"mpi4py loaded {vendor}, which does not know the launcher that started these ranks: "
            f"use the mpirun of {vendor}, directly or with --mpirun"
        )
    levels = {getattr(MPI, f"THREAD_{name.upper()}"): name for name in _THREAD_LEVELS}
    description = (
        f"{vendor} {'.'.join(map(str, version))}, mpi4py {mpi4py.__version__}, "
        f"thread level {levels[MPI.Query_thread()]}, "
        + ("held to TCP" if tcp_only else "its own choice of transport")
    )
    return Side("MPI through mpi4py", "mpi", description, MPI.COMM_WORLD.Barrier, _bind)
