"""The libraries that a benchmark compares, each called as its own users would call it."""

import contextlib
import functools
import os
import socket
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pyc10d

ROOT = 0

Call = Callable[[], object]


class UnavailableError(Exception):
    """The library cannot take part in this run."""


@dataclass(frozen=True)
class Side:
    name: str
    description: str
    barrier: Call
    bind: Callable[[str, NDArray[Any]], Call]
    """Gives the call that runs the named collective on the array, in place."""


def pyc10d_side(algorithm: str) -> Side:
    def bind(collective: str, array: NDArray[Any]) -> Call:
        if collective == "all_reduce":
            return lambda: pyc10d.all_reduce(array, algorithm=algorithm)
        return lambda: pyc10d.broadcast(array, ROOT, algorithm=algorithm)

    name = "pyc10d" if algorithm == "auto" else algorithm
    return Side(name, f"pyc10d with algorithm={algorithm!r}", pyc10d.barrier, bind)


def force_mpi_onto_tcp() -> None:
    """Has no effect once MPI has started."""
    _set_defaults(OMPI_MCA_pml="ob1", OMPI_MCA_btl="self,tcp", OMPI_MCA_coll="^sm,han")
    # MPICH goes through libfabric, since its UCX does not start when held to TCP on loopback.
    _set_defaults(MPIR_CVAR_NOLOCAL="1", MPIR_CVAR_CH4_NETMOD="ofi")
    _set_defaults(I_MPI_FABRICS="ofi", FI_PROVIDER="tcp")


def mpi_side(dtype: str, cleanup: contextlib.ExitStack) -> Side:
    if not {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"} & os.environ.keys():
        raise UnavailableError("it needs a job started by mpirun")
    if dtype == "float16":
        raise UnavailableError("MPI has no standard float16; choose another --dtype")
    if _on_one_host():
        _set_defaults(OMPI_MCA_btl_tcp_if_include="lo", FI_TCP_IFACE="lo")
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UnavailableError(f"{error}; pip install mpi4py") from error
    world, in_place = MPI.COMM_WORLD, MPI.IN_PLACE
    if world.size != pyc10d.get_world_size():
        raise UnavailableError("mpi4py loaded another MPI than mpirun's; use the matching mpirun")

    def abort_on_error(error_type: type[BaseException] | None, *_: object) -> None:
        # A rank that leaves alone would wait in MPI_Finalize for ever.
        if error_type:
            from mpi4py.run import set_abort_status

            set_abort_status(1)

    def bind(collective: str, array: NDArray[Any]) -> Call:
        if collective == "all_reduce":
            return lambda: world.Allreduce(in_place, array)
        return lambda: world.Bcast(array, ROOT)

    cleanup.push(abort_on_error)
    vendor, version = MPI.get_vendor()
    return Side(
        "mpi", f"{vendor} {'.'.join(map(str, version))} through mpi4py", world.Barrier, bind
    )


def gloo_side(dtype: str, cleanup: contextlib.ExitStack) -> Side:
    try:
        import torch
        import torch.distributed as dist
    except ImportError as error:
        raise UnavailableError(f"{error}; pip install torch") from error
    if _on_one_host():
        _set_defaults(GLOO_SOCKET_IFNAME="lo")
        directory = cleanup.enter_context(tempfile.TemporaryDirectory())
        init_method = f"file://{_text_from_root(directory)}/store"
    elif {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        init_method = "env://"
    else:
        raise UnavailableError("across hosts it needs MASTER_ADDR and MASTER_PORT")
    dist.init_process_group(
        "gloo", init_method, rank=pyc10d.get_rank(), world_size=pyc10d.get_world_size()
    )

    def leave(error_type: type[BaseException] | None, *_: object) -> None:
        if not error_type:
            dist.destroy_process_group()
            # Every rank must be done with the store's file before its directory goes.
            pyc10d.barrier()

    def bind(collective: str, array: NDArray[Any]) -> Call:
        tensor = torch.from_numpy(array)
        if collective == "all_reduce":
            return functools.partial(dist.all_reduce, tensor)
        return functools.partial(dist.broadcast, tensor, ROOT)

    cleanup.push(leave)
    return Side("gloo", f"Gloo through torch {torch.__version__}, over TCP", dist.barrier, bind)


RIVALS = {"mpi": mpi_side, "gloo": gloo_side}


def _set_defaults(**variables: str) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)


def _on_one_host() -> bool:
    host = zlib.crc32(socket.gethostname().encode())
    extremes = np.array([host, -host])
    pyc10d.all_reduce(extremes, op=pyc10d.ReduceOp.MAX)
    return bool(extremes[0] == -extremes[1])


def _text_from_root(text: str) -> str:
    buffer = np.frombuffer(bytearray(os.fsencode(text).ljust(4096, b"\0")), np.uint8)
    pyc10d.broadcast(buffer, ROOT)
    return os.fsdecode(buffer.tobytes().rstrip(b"\0"))
