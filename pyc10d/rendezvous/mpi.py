"""Rendezvous over MPI: starting it through mpi4py, and leaving it without hanging the job.

Only collectives are used, so no receive of the program's can take a message. MPI is private to the
job, which makes the random id in the server's address its key.
"""

import atexit
import contextlib
import functools
import importlib
import json
import os
import sys
import time
from typing import Any

from pyc10d._native import finalize_mpi_on_success
from pyc10d._net import keys
from pyc10d._net.stall_log import StallLog
from pyc10d._timeouts import backoff
from pyc10d.errors import DistBackendError, DistError, DistTimeoutError, MismatchError
from pyc10d.rendezvous import client, protocol, server
from pyc10d.rendezvous.protocol import Message, Rendezvous

_WITHOUT_MPI = "set MASTER_ADDR to rank 0's host and MASTER_PORT to a free port there"

_ADDRESS_BYTES = 4096
# Rank 0 is known to be listening, so longer would only delay the news of a firewall.
_REACH_S = 30.0
_WHERE = "the address that it sent over MPI"

# A collective cannot be cancelled, so MPI may yet write to the buffers of one that was given up.
_unfinished: list[object] = []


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


def _wait(request: Any, buffers: object, deadline: float) -> None:
    _unfinished.append(held := (request, buffers))
    stall_log = StallLog()
    awaited = (
        "for the other ranks of the MPI communicator; MPI does not say which. Check that all of "
        "them make this call, or raise the timeout."
    )
    for _ in backoff(deadline, first_s=0.0001, longest_s=0.01):
        if request.Test():
            _unfinished[:] = [other for other in _unfinished if other is not held]
            return
        stall_log.check(awaited)
    raise DistTimeoutError(f"timed out waiting {awaited}")


def _all_gather(comm: Any, flag: bool, deadline: float) -> list[bool]:
    own, flags = bytes([flag]), bytearray(comm.Get_size())
    _wait(comm.Iallgather(own, flags), (own, flags), deadline)
    return list(map(bool, flags))


def _broadcast(comm: Any, message: Message, root: int, deadline: float) -> Message:
    buffer = bytearray(json.dumps(message).encode().ljust(_ADDRESS_BYTES))
    _wait(comm.Ibcast(buffer, root), buffer, deadline)
    received: Message = json.loads(buffer)
    protocol.raise_if_error(received)
    return received


def rendezvous(comm: Any, own: Message, timeout_s: float) -> Rendezvous:
    deadline, job_key = time.monotonic() + timeout_s, keys.from_variable() or b""
    is_rank_0 = _all_gather(comm, own["rank"] == 0, deadline)
    if not any(is_rank_0):
        raise MismatchError("no process claims rank 0. Number the ranks from 0.", [0])
    if comm.Get_rank() != (root := is_rank_0.index(True)):
        sent = _broadcast(comm, {}, root, deadline)
        if not all(_all_gather(comm, client.is_near(sent), deadline)):
            sent = _broadcast(comm, {}, root, deadline)
        patience = min(deadline, time.monotonic() + _REACH_S)
        connection = client.keep_trying(
            lambda: client.dial(sent, job_key, patience), _WHERE, patience
        )
        return client.Client(connection, protocol.key_of(sent, job_key), own, timeout_s, deadline)

    listeners = server.Listeners(job_key, own["label"])
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(listeners.authenticator.close, keeping=set())
        _broadcast(comm, listeners.address, root, deadline)
        if not all(_all_gather(comm, True, deadline)):
            try:
                listeners.open_to_other_hosts()
                message = listeners.address
            except DistError as error:
                message = protocol.pack_error(error)
            _broadcast(comm, message, root, deadline)
        on_failure.pop_all()
    return server.Server(_WHERE, listeners.authenticator, listeners.key, own, timeout_s, deadline)
