"""References to values that live on a worker."""

import contextlib
import functools
import importlib
import math
import time
from collections.abc import Callable
from typing import Any, Generic, Literal, TypeVar, cast

from pyc10d._timeouts import Timeout
from pyc10d.errors import DistTimeoutError
from pyc10d.futures import Future
from pyc10d.rpc import current, invocation, messages
from pyc10d.rpc.agent import Agent
from pyc10d.rpc.failures import Failure, Relayed
from pyc10d.rpc.messages import Request
from pyc10d.rpc.options import WorkerInfo
from pyc10d.rpc.reference_counts import ForkData
from pyc10d.rpc.references import Value

T = TypeVar("T")
_How = Literal["wait", "future", "reference"]

# Watching two deadlines costs a thread's wake-up, which is not worth it when they are this close.
_ABOUT_AS_LATE_S = 0.1


class RRef(Generic[T]):
    """A reference to a value on its owner, which keeps it as long as any worker holds one.

    `RRef(value)` makes one that this worker owns, and `remote` one that another does. It can be
    passed anywhere inside an argument or a result.

    Args:
        value: Any object. It is not copied.
        type_hint: Has no effect.

    Raises:
        RuntimeError: RPC is not running.

    Example:
        On the workers "worker0" and "worker1":

        >>> log = pyc10d.rpc.RRef([])
        >>> pyc10d.rpc.rpc_sync("worker1", lambda log: log.rpc_sync().append("hello"), (log,))
        >>> log.local_value()
        ['hello']
    """

    _fork: ForkData | None = None
    _was_confirmed = False  # from the start, as when it came from its owner
    _creation: Future[Any] | None = None
    _creation_deadline = math.inf
    _type: type | None = None

    def __init__(self, value: T, type_hint: object = None) -> None:
        agent = current.require()
        self._create(agent, agent.rank)
        self._value().set_result(value)

    def _create(self, agent: Agent, owner: int) -> None:
        self._agent, self._was_confirmed = agent, owner == agent.rank
        self._fork = agent.references.new_reference(owner)
        agent.references.create(self._fork)

    @staticmethod
    def _arrived(agent: Agent, fork: ForkData, sender: int) -> "RRef[Any]":
        reference: RRef[Any] = RRef.__new__(RRef)
        reference._agent, reference._fork = agent, fork
        reference._was_confirmed = fork.owner in (sender, agent.rank)
        return reference

    def __del__(self) -> None:
        if self._fork is not None:
            self._agent.references.drop(self._fork.fork)

    def __reduce__(self) -> tuple[Any, ...]:
        return messages.reduce_reference(self)

    def __copy__(self) -> "RRef[T]":
        return self

    def __deepcopy__(self, memo: object) -> "RRef[T]":
        return self

    def __repr__(self) -> str:
        owner, reference, _ = self._live_fork(self._agent)
        info = self._agent.workers.infos.get(owner)
        return f"<RRef {reference} on {repr(info.name) if info else 'a worker that has gone'}>"

    def _live_fork(self, agent: Agent) -> ForkData:
        if agent is not self._agent or self._fork is None:
            raise RuntimeError(
                "this RRef is from before the last shutdown(), and refers to nothing"
            )
        return self._fork

    def _value(self) -> Value:
        return self._agent.references.value_of(self._live_fork(self._agent).reference)

    def owner(self) -> WorkerInfo:
        """The worker that has the value."""
        return self._agent.workers.info(self._live_fork(self._agent).owner)

    def owner_name(self) -> str:
        """That worker's name."""
        return self.owner().name

    def is_owner(self) -> bool:
        """Whether that is this worker."""
        return self._live_fork(self._agent).owner == self._agent.rank

    def confirmed_by_owner(self) -> bool:
        """Whether the owner knows of this reference yet."""
        return (
            self._was_confirmed
            or self._agent.references.is_confirmed(self._live_fork(self._agent).fork)
            or (
                self._creation is not None
                and self._creation.done()
                and self._creation._error is None
            )
        )

    def _creation_may_expire(self, timeout_s: float) -> bool:
        """Whether `remote` would time out well before a wait of that length. Raises its error."""
        if self._creation is None:
            return False
        if self._creation.done():
            self._creation.value()
            return False
        return self._creation_deadline + _ABOUT_AS_LATE_S < time.monotonic() + timeout_s

    def _wait_with_creation(self, future: Future[Any]) -> None:
        """Until the future is done or the value exists, unless `remote` times out first."""
        with contextlib.suppress(DistTimeoutError):
            future.wait(max(self._creation_deadline - time.monotonic(), 0))
        if not future.done() and self._creation is not None:
            self._creation.wait()

    def _wait_here(self, timeout: Timeout | None) -> T:
        agent = current.require()
        self._live_fork(agent)
        timeout_s = current.seconds(timeout, agent.timeout_s)
        if self._creation_may_expire(timeout_s):
            self._wait_with_creation(self._value())
        value = self._value().wait(None if timeout_s == math.inf else timeout_s)
        if type(value) is Failure:
            raise value.rebuild()
        return cast(T, value)

    def local_value(self) -> T:
        """The value itself, once it exists. Only the owner can ask."""
        if not self.is_owner():
            raise RuntimeError(
                f"the value is on {self.owner_name()!r}, not here; to_here() fetches a copy"
            )
        return self._wait_here(None)

    def to_here(self, timeout: Timeout = -1.0) -> T:
        """A copy of the value, once it exists; on the owner, the value itself.

        Args:
            timeout: Seconds; -1 for the `rpc_timeout` of `init_rpc`'s options, and 0 for none.

        Raises:
            Exception: What the function that was to make the value raised.
            PeerLostError: The owner has died or shut down.
            DistTimeoutError: This call timed out, or the `remote` call that makes the value did.

        Example:
            On the workers "worker0" and "worker1":

            >>> pyc10d.rpc.remote("worker1", np.arange, args=(3,)).to_here()
            array([0, 1, 2])
        """
        if self.is_owner():
            return self._wait_here(timeout)
        agent = current.require()
        owner, reference, _ = self._live_fork(agent)
        timeout_s = current.seconds(timeout, agent.timeout_s)
        # A value that exists needs no fork to keep it, since this handle does.
        if not self._creation_may_expire(timeout_s) and (
            found := agent.call(owner, (_fetch_if_made, (reference,), {}), timeout_s)
        ):
            return cast(T, found[0])
        return cast(T, self._ask("wait", timeout, _fetch))

    def _ask(self, how: _How, timeout: Timeout, function: Any, *args: Any) -> Any:
        agent = current.require()
        owner, timeout_s = self._live_fork(agent).owner, current.seconds(timeout, agent.timeout_s)
        request: Request = function, (self, *args), {}
        if how == "future":
            return agent.start_call(owner, request, timeout_s)
        if how == "reference":
            return create(agent, owner, request, timeout_s)
        if not self._creation_may_expire(timeout_s):
            return agent.call(owner, request, timeout_s)
        self._wait_with_creation(answer := agent.start_call(owner, request, timeout_s))
        return answer.wait()

    def _get_type(self, timeout: Timeout = -1.0, blocking: bool = True) -> Any:
        """The value's type, or unless `blocking` a future for it."""
        if not blocking:
            return self._ask("future", timeout, _type_of)
        if self._type is None:
            self._type = (
                type(self._wait_here(timeout))
                if self.is_owner()
                else self._ask("wait", timeout, _type_of)
            )
        return self._type

    def _get_future(self) -> Future[Any]:
        """Done once the value exists."""
        return self._creation or self._ask("future", -1.0, _await_value)

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """`pyc10d.autograd.backward` from the value. Without a context, the owner's local one."""
        autograd = importlib.import_module("pyc10d.autograd.functions")  # a layer above this one
        autograd.backward_from(self, dist_autograd_ctx_id, retain_graph)

    def rpc_sync(self, timeout: Timeout = -1.0) -> Any:
        """A proxy: `rref.rpc_sync().method(...)` calls the value's method on its owner."""
        return _Proxy(self, "wait", timeout)

    def rpc_async(self, timeout: Timeout = -1.0) -> Any:
        """A proxy whose calls return futures. They never block."""
        return _Proxy(self, "future", timeout)

    def remote(self, timeout: Timeout = -1.0) -> Any:
        """A proxy whose calls return references. They never block."""
        return _Proxy(self, "reference", timeout)


class _Proxy:
    def __init__(self, reference: RRef[Any], how: _How, timeout: Timeout) -> None:
        self.__ask = functools.partial(reference._ask, how, timeout, _call_method)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_Proxy__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: self.__ask(name, args, kwargs)


def _when_ready(reference: RRef[Any], use: Callable[[Any], Any]) -> Any:
    def checked(value: Any, reference: RRef[Any] = reference) -> Any:
        if type(value) is Failure:
            raise Relayed(value)
        return use(value)

    value = reference._value()
    return checked(value.value()) if value.done() else invocation.Later(value, checked)


@messages.by_own_name
def _fetch_if_made(reference: int) -> tuple[Any, ...]:
    value = current.require().references.made_value(reference)
    return () if value is None or type(value.value()) is Failure else (value.value(),)


def _fetch(reference: RRef[Any]) -> Any:
    return _when_ready(reference, lambda value: value)


def _type_of(reference: RRef[Any]) -> Any:
    return _when_ready(reference, type)


def _await_value(reference: RRef[Any]) -> Any:
    return _when_ready(reference, lambda _: None)


def _call_method(reference: RRef[Any], name: str, args: Any, kwargs: Any) -> Any:
    return _when_ready(reference, lambda value: invocation.call(getattr(value, name), args, kwargs))


def create(agent: Agent, owner: int, request: Request, timeout_s: float) -> RRef[Any]:
    """`remote`, with its arguments checked."""
    reference: RRef[Any] = RRef.__new__(RRef)
    reference._create(agent, owner)
    reference._creation_deadline = time.monotonic() + timeout_s
    reference._creation = agent.start_call(owner, request, timeout_s, creates=reference)
    return reference


def __getattr__(name: str) -> Any:
    """Programs and pickles may still look here for the functions of api.py."""
    if name in ("remote", "rpc_async", "rpc_sync"):
        return getattr(importlib.import_module("pyc10d.rpc.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
