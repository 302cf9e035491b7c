"""Starting MPI through mpi4py, and leaving it without hanging the job."""

import atexit
import functools
import importlib
import os
import sys
from typing import Any

from pyc10d._native import finalize_mpi_on_success
from pyc10d.errors import DistBackendError, MismatchError

_WITHOUT_MPI = "set MASTER_ADDR to rank 0's host and MASTER_PORT to a free port there"


def is_installed() -> bool:
    from importlib.util import find_spec  # slow to import, and seldom needed

    return find_spec("mpi4py") is not None


def _abort_if_failed(pid: int) -> None:
    error = getattr(sys, "last_value", None)
    is_interactive = hasattr(sys, "ps1") or sys.flags.inspect
    if error is not None and os.getpid() == pid and not is_interactive:
        importlib.import_module("mpi4py.run").set_abort_status(error)


@functools.cache
def end_job_if_this_rank_fails() -> None:
    """Otherwise it would wait in MPI_Finalize for ranks that may be waiting for it."""
    atexit.register(_abort_if_failed, os.getpid())


def check_communicator(comm: object) -> None:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise TypeError(
            f"comm must be an mpi4py intracommunicator with this rank in it, such as "
            f"MPI.COMM_WORLD, not {comm!r}"
        )
    if not mpi.Is_initialized() or mpi.Is_finalized():
        raise ValueError("a group can be made from MPI only between MPI.Init() and MPI.Finalize()")


def check_matches(launcher: str, started: int) -> None:
    """An MPI that does not know the launcher makes every process a world of one, in silence."""
    mpi = sys.modules["mpi4py.MPI"]
    if (size := mpi.COMM_WORLD.Get_size()) != started:
        raise MismatchError(
            f"{launcher} started {started} ranks, but mpi4py, which has loaded "
            f"{mpi.get_vendor()[0]}, sees {size}. Use the mpirun of that MPI, or an mpi4py for "
            "this one (MPI4PY_LIBMPI chooses the library). To do without mpi4py, call "
            f"init_process_group() and {_WITHOUT_MPI}."
        )


def _start() -> Any:
    """mpi4py would finalise after sys.exit(1) too, since Python cannot see the exit status."""
    import ctypes

    options = importlib.import_module("mpi4py").rc
    if not options.initialize or options.finalize is not None:
        return importlib.import_module("mpi4py.MPI")
    options.finalize = False
    mpi = importlib.import_module("mpi4py.MPI")
    library = ctypes.CDLL(mpi.__file__)
    functions = (library.MPI_Finalized, library.MPI_Finalize)
    if not finalize_mpi_on_success(*(ctypes.cast(f, ctypes.c_void_p).value for f in functions)):
        atexit.register(_finalize_unless_raised, mpi, os.getpid())
    return mpi


def _finalize_unless_raised(mpi: Any, pid: int) -> None:
    if os.getpid() == pid and not hasattr(sys, "last_value") and not mpi.Is_finalized():
        mpi.Finalize()


def world(launcher: str, started: int | None) -> Any:
    """COMM_WORLD, which must have as many ranks as the launcher has started, if that is known."""
    try:
        mpi = sys.modules.get("mpi4py.MPI") or _start()
    except (ImportError, RuntimeError) as problem:
        raise DistBackendError(
            f"under {launcher}, ranks on several hosts meet through mpi4py, which cannot "
            f"be imported ({problem}). Run `pip install mpi4py` for every host, or {_WITHOUT_MPI}."
        ) from None
    if not mpi.Is_initialized():  # the program turned mpi4py.rc.initialize off
        raise ValueError(f"call MPI.Init() before init_process_group(), or {_WITHOUT_MPI}")
    check_communicator(mpi.COMM_WORLD)
    end_job_if_this_rank_fails()
    if started is not None:
        check_matches(launcher, started)
    return mpi.COMM_WORLD
