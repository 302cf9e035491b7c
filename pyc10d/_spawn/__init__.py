"""Runs a function on the ranks of a new job.

    caller      listens, sends each rank the task, and collects what became of it
    local       starts the ranks as processes, under the supervisor of `pyc10d run`
    executors   starts them as tasks of an executor
    rank        connects to the caller, runs the task, and leaves its process as it found it

A rank stops as soon as its connection to the caller ends, so a caller that is killed ends the job.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pyc10d._net.settings import MAX_WORLD_SIZE
from pyc10d._timeouts import Timeout, to_seconds
from pyc10d.rendezvous import launcher

T = TypeVar("T")


def spawn(
    fn: Callable[..., T],
    nprocs: int,
    args: Sequence[Any] = (),
    *,
    executor: Any = None,
    timeout: Timeout | None = None,
) -> list[T]:
    """Runs `fn(rank, *args)` on `nprocs` ranks, and returns their results in rank order.

    Each rank is a process in which the default group exists already. The first exception, a
    rank's death or Ctrl-C ends the whole job.

    Args:
        fn: Any function that cloudpickle can send, so also a lambda or one from a notebook.
        nprocs: How many ranks to run.
        args: Further arguments. Each rank gets a copy.
        executor: Where to run: a Dask `Client`, "ray", or anything with the `submit` method of
            `concurrent.futures`. Each rank takes one worker process. By default the ranks are new
            processes on this host.
        timeout: How long the whole job may take. By default there is no limit.

    Raises:
        Exception: What a rank raised first. Its text has the rank and the traceback.
        PeerLostError: A rank died.
        DistTimeoutError: The job took too long. The text shows where each rank was.
        DistBackendError: The ranks could not be started, as when an executor has too few workers.

    Example:
        >>> pyc10d.spawn(lambda rank, base: base + rank, 3, args=(10,))
        [10, 11, 12]
    """
    from pyc10d._spawn import caller, executors, local  # most programs never need these

    if not callable(fn):
        raise TypeError(f"fn must be a function that takes the rank, not {fn!r}")
    if inspect.iscoroutinefunction(fn):
        raise TypeError("fn cannot be an async function; pass one that calls it with asyncio.run")
    size = launcher.argument("nprocs", nprocs) or 0
    if not 0 < size <= MAX_WORLD_SIZE:
        raise ValueError(f"nprocs must be from 1 to {MAX_WORLD_SIZE}, not {nprocs!r}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}; for one, write (value,)")
    timeout_s = None if timeout is None else to_seconds(timeout)
    starter = local.Processes(size) if executor is None else executors.Tasks(executor, size)
    return caller.run(fn, tuple(args), size, starter, timeout_s)
