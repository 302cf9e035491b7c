"""The three ways to call a function on a worker."""

from collections.abc import Callable
from typing import Any

from pyc10d._timeouts import Timeout
from pyc10d.futures import Future
from pyc10d.rpc import current
from pyc10d.rpc.agent import Agent
from pyc10d.rpc.messages import Request
from pyc10d.rpc.rref import RRef, create


def _checked(
    to: Any, func: Any, args: Any, kwargs: Any, timeout: Any
) -> tuple[Agent, int, Request, float]:
    agent = current.agent or current.require()
    peer, request = current.rank_of(agent, to), current.request(func, args, kwargs)
    return agent, peer, request, current.seconds(timeout, agent.timeout_s)


def rpc_sync(
    to: Any, func: Callable[..., Any], args: Any = None, kwargs: Any = None, timeout: Timeout = -1.0
) -> Any:
    """Runs `func(*args, **kwargs)` on a worker, and returns its result or raises its exception.

    Args:
        to: The worker's name, rank or `WorkerInfo`.
        timeout: Seconds; -1 for the default of `init_rpc`, and 0 for none.
    """
    agent, peer, request, timeout_s = _checked(to, func, args, kwargs, timeout)
    return agent.call(peer, request, timeout_s)


def rpc_async(
    to: Any, func: Callable[..., Any], args: Any = None, kwargs: Any = None, timeout: Timeout = -1.0
) -> Future[Any]:
    """Like `rpc_sync`, but returns a future. The arguments may be changed once it has returned."""
    agent, peer, request, timeout_s = _checked(to, func, args, kwargs, timeout)
    return agent.start_call(peer, request, timeout_s)


def remote(
    to: Any, func: Callable[..., Any], args: Any = None, kwargs: Any = None, timeout: Timeout = -1.0
) -> RRef[Any]:
    """Like `rpc_async`, but the result stays on that worker. Returns a reference to it."""
    return create(*_checked(to, func, args, kwargs, timeout))
