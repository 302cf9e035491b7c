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
    """Runs `func(*args, **kwargs)` on a worker, and returns its result.

    Args:
        to: The worker's name, rank or `WorkerInfo`.
        func: A function that the worker can import or has in its script, or a lambda or closure.
        args: A tuple of its positional arguments.
        kwargs: A dict of its keyword arguments.
        timeout: Seconds; -1 for the `rpc_timeout` of `init_rpc`'s options, and 0 for none.

    Raises:
        ValueError: There is no such worker.
        TypeError: `func` is not callable, `args` is no tuple, or `kwargs` is no dict.
        Exception: What `func` raised, with the remote traceback in its text.
        RemoteError: A message could not be unpickled, or that exception could not be rebuilt.
        PeerLostError: The worker has died or shut down.
        DistTimeoutError: It did not answer in time. The function may still run there.

    Example:
        On the workers "worker0" and "worker1":

        >>> pyc10d.rpc.rpc_sync("worker1", np.add, args=(np.ones(2), 1))
        array([2., 2.])
    """
    agent, peer, request, timeout_s = _checked(to, func, args, kwargs, timeout)
    return agent.call(peer, request, timeout_s)


def rpc_async(
    to: Any, func: Callable[..., Any], args: Any = None, kwargs: Any = None, timeout: Timeout = -1.0
) -> Future[Any]:
    """Starts `func(*args, **kwargs)` on a worker. You may change the arguments once this returns.

    Args:
        to: The worker's name, rank or `WorkerInfo`.
        func: A function that the worker can import or has in its script, or a lambda or closure.
        args: A tuple of its positional arguments.
        kwargs: A dict of its keyword arguments.
        timeout: Seconds; -1 for the `rpc_timeout` of `init_rpc`'s options, and 0 for none.

    Returns:
        A future, whose `wait` returns or raises what `rpc_sync` would.

    Raises:
        ValueError: There is no such worker.
        TypeError: `func` is not callable, `args` is no tuple, or `kwargs` is no dict.

    Example:
        On the workers "worker0" and "worker1":

        >>> futures = [pyc10d.rpc.rpc_async("worker1", pow, args=(2, n)) for n in range(3)]
        >>> [future.wait() for future in futures]
        [1, 2, 4]
    """
    agent, peer, request, timeout_s = _checked(to, func, args, kwargs, timeout)
    return agent.start_call(peer, request, timeout_s)


def remote(
    to: Any, func: Callable[..., Any], args: Any = None, kwargs: Any = None, timeout: Timeout = -1.0
) -> RRef[Any]:
    """Starts `func(*args, **kwargs)` on a worker, and leaves the result there.

    Args:
        to: The worker's name, rank or `WorkerInfo`.
        func: A function that the worker can import or has in its script, or a lambda or closure.
        args: A tuple of its positional arguments.
        kwargs: A dict of its keyword arguments.
        timeout: Seconds; -1 for the `rpc_timeout` of `init_rpc`'s options, and 0 for none.

    Returns:
        An `RRef` to the result, without waiting. If the call fails, using the reference raises
        what `rpc_sync` would.

    Raises:
        ValueError: There is no such worker.
        TypeError: `func` is not callable, `args` is no tuple, or `kwargs` is no dict.

    Example:
        On the workers "worker0" and "worker1":

        >>> numbers = pyc10d.rpc.remote("worker1", list, args=([1, 2],))
        >>> numbers.rpc_sync().append(3)
        >>> numbers.to_here()
        [1, 2, 3]
    """
    return create(*_checked(to, func, args, kwargs, timeout))
