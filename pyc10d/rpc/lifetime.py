"""Starting and ending RPC."""

import atexit
import math
import os
from typing import Any

from pyc10d._blocking import before_blocking
from pyc10d._timeouts import Timeout, to_seconds
from pyc10d.errors import DistTimeoutError, MismatchError
from pyc10d.group import arguments, world
from pyc10d.group.process_group import communicator_of
from pyc10d.rendezvous import connect
from pyc10d.rendezvous.join import Job
from pyc10d.rpc import current, invocation
from pyc10d.rpc.agent import Agent
from pyc10d.rpc.failures import as_runtime_error
from pyc10d.rpc.options import (
    BackendType,
    RpcBackendOptions,
    TensorPipeRpcBackendOptions,
    WorkerInfo,
)
from pyc10d.rpc.rref import RRef


def _introduce(job: Job, name: str, timeout_s: float) -> tuple[list[str], bool]:
    """All workers' names, and whether they can share memory."""
    home = world.World(job, timeout_s, "pyc10d", list(range(len(job.peers))))
    group, names = home.create_group(home.members, home.timeout_s), [""] * len(job.peers)
    try:
        group.all_gather_object(names, name)
    finally:
        communicator_of(group).close()
    first: dict[str, int] = {}
    for rank, each in enumerate(names):
        if first.setdefault(each, rank) != rank:
            raise MismatchError(
                f"rank {first[each]} and rank {rank} are both named {each!r}; rename one",
                [first[each], rank],
            )
    return names, communicator_of(group).uses_shared_memory


def init_rpc(
    name: str,
    backend: BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: RpcBackendOptions | None = None,
    *,
    timeout: Timeout | None = None,
) -> None:
    """Makes this process a worker, which serves calls from now on. Every worker calls it.

    Under a launcher only the name is needed. A process group is neither needed nor disturbed.

    Args:
        timeout: For the wait for the other workers, in seconds. The default is that of
            `init_process_group`.
    """
    try:
        _start(name, backend, rank, world_size, rpc_backend_options, timeout)
    except (TypeError, ValueError) as error:  # torch reports most of these as RuntimeErrors
        raise as_runtime_error(error).with_traceback(error.__traceback__) from error.__cause__


def _start(
    name: str,
    backend: BackendType | None,
    rank: int,
    world_size: int | None,
    rpc_backend_options: RpcBackendOptions | None,
    timeout: Timeout | None,
) -> None:
    if not isinstance(backend, BackendType | None):
        raise TypeError(f"backend must be a BackendType, or be left out, not {backend!r}")
    options = TensorPipeRpcBackendOptions() if rpc_backend_options is None else rpc_backend_options
    if not isinstance(options, RpcBackendOptions):
        raise TypeError(
            f"rpc_backend_options must be a TensorPipeRpcBackendOptions, not {options!r}"
        )
    if not isinstance(name, str) or not name:
        raise (ValueError if name == "" else TypeError)(
            f"name must be a string such as 'trainer0', not {name!r}"
        )
    expectation = "num_worker_threads must be 1 or more"
    if (threads := arguments.integer(getattr(options, "num_worker_threads", 16), expectation)) < 1:
        raise ValueError(f"{expectation}, not {threads}")
    timeout_s = current.seconds(options.rpc_timeout, 60.0)
    start_timeout_s = to_seconds(timeout)
    if current.agent is not None:
        raise RuntimeError("RPC is running already; call shutdown() before starting it again")

    job = connect.connect(
        options.init_method,
        None,
        rank,
        world_size,
        start_timeout_s,
        getattr(options, "transport", None),
    )
    try:
        names, shares_memory = _introduce(job, name, start_timeout_s)
        agent = Agent(job, shares_memory, names, timeout_s, threads, RRef._arrived)
    except BaseException:
        job.context.close()
        raise
    try:
        current.agent = agent
        agent.start()
    except BaseException:
        _close(agent)
        raise


def _close(agent: Agent) -> None:
    if current.agent is agent:  # unless a signal handler has closed it
        current.agent = None
        agent.close()


def shutdown(graceful: bool = True, timeout: Timeout = 0) -> None:
    """Ends RPC in this process.

    Args:
        graceful: First serve until every live worker has called this and no call is in progress.
            After Ctrl-C in that wait, RPC is still running.
        timeout: For that wait, in seconds; 0 for none.
    """
    agent, timeout_s = current.require(), current.seconds(timeout, math.inf)
    before_blocking()
    if graceful:
        if agent.is_terminating:
            raise RuntimeError("shutdown() is waiting already; to end that, pass graceful=False")
        try:
            agent.is_terminating = True
            agent.await_all(timeout_s)
        except DistTimeoutError:
            _close(agent)
            raise
        finally:
            agent.is_terminating = False
    _close(agent)


def get_worker_info(worker_name: Any = None) -> WorkerInfo:
    """That worker's name and rank, or this one's."""
    agent = current.require()
    return agent.workers[agent.rank if worker_name is None else current.rank_of(agent, worker_name)]


def get_rpc_timeout() -> float:
    """The default timeout of calls, in seconds; 0 for none."""
    timeout_s = current.require().timeout_s
    return 0.0 if timeout_s == math.inf else timeout_s


def is_available() -> bool:
    """Always true; torch's programs ask."""
    return True


@atexit.register
def _leave_at_exit() -> None:
    if current.agent is not None:
        shutdown(graceful=False)


def _leave_in_child() -> None:
    if (agent := current.agent) is not None:
        current.agent = None
        agent.disown_calls()
        invocation.loop.forget()


os.register_at_fork(after_in_child=_leave_in_child)
