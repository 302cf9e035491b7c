"""Starting and ending RPC."""

import atexit
import contextlib
import math
import os
from typing import Any

from pyc10d._blocking import before_blocking
from pyc10d._timeouts import Timeout, to_seconds
from pyc10d.errors import DistTimeoutError, MismatchError
from pyc10d.group import arguments, world
from pyc10d.group.process_group import communicator_of
from pyc10d.rendezvous import connect
from pyc10d.rendezvous.join import Job, choose_transport
from pyc10d.rpc import admission, current, invocation, membership
from pyc10d.rpc.agent import Agent
from pyc10d.rpc.failures import as_runtime_error
from pyc10d.rpc.options import (
    BackendType,
    RpcBackendOptions,
    TensorPipeRpcBackendOptions,
    WorkerInfo,
)
from pyc10d.rpc.rref import RRef
from pyc10d.rpc.workers import Workers


def _default_name(rank: int) -> str:
    return f"worker{rank}"


def _introduce(job: Job, name: str, timeout_s: float) -> tuple[Workers, bool]:
    """All workers, and whether they can share memory."""
    home = world.World(job, timeout_s, "pyc10d", list(range(len(job.peers))))
    group, names = home.create_group(home.members, home.timeout_s), [""] * len(job.peers)
    try:
        group.all_gather_object(names, name)
    finally:
        communicator_of(group).close()
    workers = Workers(job.rank, len(names), is_dynamic=False)
    for rank, (each, peer) in enumerate(zip(names, job.peers, strict=True)):
        if (first := workers.ranks.get(each)) is not None:
            raise MismatchError(
                f"rank {first} and rank {rank} are both named {each!r}; rename one", [first, rank]
            )
        workers.add(rank, WorkerInfo(each, rank), peer.label)
    return workers, communicator_of(group).uses_shared_memory


def init_rpc(
    name: str | None = None,
    backend: BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: RpcBackendOptions | None = None,
    *,
    timeout: Timeout | None = None,
) -> None:
    """Makes this process a worker, which serves calls from now on. Every worker calls it.

    Under a launcher no argument is needed. A process group is neither needed nor disturbed.
    With a rank, and no world size from any source, workers may join and leave at any time.

    Args:
        name: By default "worker0" on rank 0, and so on. `get_worker_info().id` gives the rank.
        backend: Has no effect, since there is only one.
        rank: This worker's number. By default the launcher gives it.
        world_size: The number of workers. By default the launcher gives it.
        rpc_backend_options: A `TensorPipeRpcBackendOptions`, which sets where the workers meet,
            the default timeout of calls and the number of threads.
        timeout: For the wait for the other workers, in seconds. The default is that of
            `init_process_group`.

    Raises:
        RuntimeError: RPC is running already.
        MismatchError: Two workers have the same name.
        DistTimeoutError: Some workers did not come in time.

    Example:
        >>> pyc10d.rpc.init_rpc(timeout=60)
        >>> pyc10d.rpc.rpc_sync(0, max, args=(1, 2))
        2
        >>> pyc10d.rpc.shutdown()
    """
    try:
        _start(name, backend, rank, world_size, rpc_backend_options, timeout)
    except (TypeError, ValueError) as error:  # torch reports most of these as RuntimeErrors
        raise as_runtime_error(error).with_traceback(error.__traceback__) from error.__cause__


def _start(
    name: str | None,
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
    if not isinstance(name, str | None) or name == "":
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

    transport, admitted = choose_transport(getattr(options, "transport", None)), None
    with contextlib.ExitStack() as on_failure:
        if found := connect.standing_place(options.init_method, rank, world_size, start_timeout_s):
            place, rank = found
            on_failure.callback(place.close)
            name = name or _default_name(rank)
            admitted = admission.join(place, name, rank, transport, start_timeout_s)
            context = on_failure.enter_context(contextlib.closing(admitted.context))
            if admitted.authenticator:
                on_failure.callback(admitted.authenticator.close, set())
            workers, shares_memory = membership.workers_of(admitted), transport != "tcp"
        else:
            job = connect.connect(
                options.init_method, None, rank, world_size, start_timeout_s, transport
            )
            context = on_failure.enter_context(contextlib.closing(job.context))
            name = name or _default_name(job.rank)
            workers, shares_memory = _introduce(job, name, start_timeout_s)
        agent = Agent(context, shares_memory, workers, admitted, timeout_s, threads, RRef._arrived)
        on_failure.pop_all()
    try:
        current.agent = agent
        agent.start()
    except BaseException:
        _close(agent)
        raise


def _close(agent: Agent) -> None:
    if current.agent is agent:  # unless a signal handler has closed it
        agent.begin_closing()
        current.agent = None
        agent.close()


def shutdown(graceful: bool = True, timeout: Timeout = 0) -> None:
    """Ends RPC in this process.

    Args:
        graceful: First serve until every live worker has called this and no call is in progress.
            Where workers join and leave, only until the calls from and to this one have ended.
            After Ctrl-C in that wait, RPC is still running.
        timeout: For that wait, in seconds; 0 for none.

    Raises:
        RuntimeError: RPC is not running.
        DistTimeoutError: The wait timed out. RPC has ended all the same.

    Example:
        A worker that only serves the others:

        >>> pyc10d.rpc.init_rpc()
        >>> pyc10d.rpc.shutdown()
    """
    agent, timeout_s = current.require(), current.seconds(timeout, math.inf)
    before_blocking()
    if graceful:
        if agent.is_terminating:
            raise RuntimeError("shutdown() is waiting already; to end that, pass graceful=False")
        try:
            agent.is_terminating = True
            agent.finish(timeout_s)
        except DistTimeoutError:
            _close(agent)
            raise
        finally:
            agent.is_terminating = False
    _close(agent)


def get_worker_info(worker_name: Any = None) -> WorkerInfo:
    """A worker's name, and its rank as `id`.

    Args:
        worker_name: Its name or rank. By default this worker.

    Raises:
        ValueError: There is no such worker.

    Example:
        On the workers "worker0" and "worker1":

        >>> pyc10d.rpc.get_worker_info("worker1")
        WorkerInfo(name='worker1', id=1)
    """
    agent = current.require()
    if worker_name is None:
        return agent.workers.info(agent.rank)
    rank = current.rank_of(agent, worker_name)
    if agent.workers.is_dynamic and rank not in agent.workers.present:
        raise current.unknown(agent, worker_name)
    return agent.workers.info(rank)


def get_worker_infos() -> list[WorkerInfo]:
    """The workers, this one included, in the order of their ranks.

    Those that have left are not among them, nor those whose death has been noticed.
    """
    agent = current.require()
    for rank in agent.workers.present.copy():
        agent.watch(rank)
    return agent.workers.current()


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
        agent.disown()
        invocation.loop.forget()


os.register_at_fork(after_in_child=_leave_in_child)
