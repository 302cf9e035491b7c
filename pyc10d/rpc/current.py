"""This process's agent, and the checks of what calls on it are given."""

import math
import operator
from datetime import timedelta
from typing import Any

from pyc10d._timeouts import to_seconds
from pyc10d.rpc.agent import Agent
from pyc10d.rpc.options import WorkerInfo

agent: Agent | None = None


def require() -> Agent:
    if agent is None:
        raise RuntimeError("RPC is not running in this process; call pyc10d.rpc.init_rpc() first")
    return agent


class UnknownWorkerError(ValueError, RuntimeError):
    """A bad argument, which torch reports as a RuntimeError."""


class WorkerTypeError(TypeError, ValueError):
    """A bad argument, which torch reports as a ValueError."""


def rank_of(agent: Agent, worker: Any) -> int:
    if isinstance(worker, str):
        rank = agent.ranks.get(worker)
    elif isinstance(worker, WorkerInfo):
        rank = agent.ranks.get(worker.name)
    elif hasattr(worker, "__index__") and not isinstance(worker, bool):
        rank = agent.ranks.get(operator.index(worker))
    else:
        raise WorkerTypeError(
            f"a worker is given by its name, rank or WorkerInfo, not by {worker!r}"
        )
    if rank is None:
        raise unknown(agent, worker)
    return rank


def unknown(agent: Agent, worker: object) -> UnknownWorkerError:
    names = [each.name for each in agent.workers.current()]
    listed = ", ".join(names[:16]) + ", ..." * (len(names) > 16)
    return UnknownWorkerError(f"there is no worker {worker!r}; there are {listed}")


def seconds(timeout: Any, default_s: float) -> float:
    """As in torch, -1 means the default and 0 no limit."""
    if timeout is None or timeout == -1:
        return default_s
    return math.inf if timeout in (0, timedelta(0)) else to_seconds(timeout)


def request(func: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    if not callable(func):
        raise TypeError(f"func must be callable, not {func!r}")
    if not (args is None or isinstance(args, (tuple, list))):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}; for one, write (value,)")
    if not (kwargs is None or isinstance(kwargs, dict)):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    return func, args or (), kwargs or {}
