"""What a context owns on one worker, how it spreads with calls, and how it is freed."""

import math
import operator
from collections.abc import Callable
from typing import Any

from pyc10d import _blocking
from pyc10d.autograd.kinds import LocalGraph, Origin, kind_named, kind_of, kinds_by_type
from pyc10d.rpc import current
from pyc10d.rpc.agent import Agent
from pyc10d.rpc.messages import by_own_name

# An id is its creator's rank, and below that a serial number.
_SERIAL_BITS = 48
# Walking a larger graph behind a result would cost more than the round trip that it may save.
_MOST_NODES_WALKED = 24

# What a creator had open at one moment: how many contexts it had left, the next id, and the open
# ids. So a request that a release has overtaken cannot bring a context back, and yet nothing is
# kept for each context that has ended.
Census = tuple[float, float, frozenset[int]]
_NOTHING_ENDED: Census = (0, 0, frozenset())
_ALL_ENDED: Census = (math.inf, math.inf, frozenset())

# For the registry, its contexts and their passes.
lock = _blocking.short_lock()


class Context:
    """Is the call context of the calls that are made in it."""

    def __init__(self, registry: "Registry", context_id: int, is_open: bool = True) -> None:
        self.registry, self.id, self.is_open = registry, context_id, is_open
        self.callees: set[int] = set()
        self.sends: dict[int, tuple[Any, int]] = {}  # by time: the node and the receiver
        self.gradients: dict[Any, Any] = {}
        self.passes: dict[tuple[int, int], Any] = {}  # by their leader's rank and time
        self.endings: dict[tuple[int, int], Any] = {}  # of those whose leader will ask again

    def leave_for(self, peer: int) -> tuple[str, int] | None:
        with lock:
            self.callees.add(peer)
            return (__name__, self.id) if self.is_open else None

    def reduce(self, peer: int, is_result: bool, value: Any) -> Any:
        kind = kinds_by_type[type(value)] if type(value) in kinds_by_type else kind_of(value)
        if kind is None or not value.requires_grad or not self.is_open:
            return NotImplemented
        # A result may be packed by any thread, whose mode says nothing about it.
        if not (is_result or kind.is_recording()):
            return NotImplemented
        time = self.registry.tick()
        node, detached = kind.send(value, time)
        with lock:
            if self.is_open:
                self.sends[time] = node, peer
        reached = self._sends_reached(kind, value, peer) if is_result else None
        return _receive, (kind.module, detached, (self.id, self.registry.rank, time, reached))

    def _sends_reached(
        self, kind: type[LocalGraph], tensor: Any, peer: int
    ) -> tuple[int, ...] | None:
        """Their times, if they are quickly found and all the peer's."""
        if (origins := kind.origins_near(tensor, _MOST_NODES_WALKED)) is None:
            return None
        times = []
        for context_id, sender, time, _ in origins:
            if context_id != self.id or sender != peer:
                return None
            times.append(time)
        return tuple(times)

    def ended_error(self) -> RuntimeError:
        return RuntimeError(
            f"autograd context {self.id} has ended; stay inside its block until backward() returns"
        )

    def free(self) -> None:
        """Once it is no longer open. Not under the lock, since this may run finalizers."""
        for running in list(self.passes.values()):
            running.fail(self.ended_error())
        self.sends, self.gradients, self.passes, self.endings = {}, {}, {}, {}


class Registry:
    """One worker's contexts, and its logical clock."""

    def __init__(self, agent: Agent) -> None:
        self.agent, self.rank = agent, agent.rank
        self.contexts: dict[int, Context] = {}
        self._censuses: dict[int, Census] = {}
        self._next_id, self._left, self._own = agent.rank << _SERIAL_BITS, 0, set[int]()
        self._time = 0

    def tick(self, seen: int = 0) -> int:
        """Later than every send that has been made or received here."""
        with lock:
            # No call, after which a signal handler could take the same time.
            time = self._time = (seen if seen > self._time else self._time) + 1
        return time

    def open(self) -> Context:
        with lock:
            context_id, self._next_id = self._next_id, self._next_id + 1
            self._own.add(context_id)
            opened = self.contexts[context_id] = Context(self, context_id)
        return opened

    def join(self, context_id: int) -> Context:
        creator = context_id >> _SERIAL_BITS
        with lock:
            if (known := self.contexts.get(context_id)) is not None:
                return known
            if (census := self._censuses.get(creator)) is None:
                census = self._censuses[creator] = _NOTHING_ENDED
                self.agent.watch(creator)
            joined = Context(self, context_id, context_id >= census[1] or context_id in census[2])
            if joined.is_open:
                joined = self.contexts.setdefault(context_id, joined)
        if joined.is_open and self.agent.has_lost_any:  # its request may have outlived the sender
            self._seek_creator(context_id)
        return joined

    def require(self, context_id: Any) -> Context:
        try:
            found = self.contexts.get(operator.index(context_id))
        except TypeError:
            raise TypeError(
                f"context_id must be the int that autograd.context() gave, not {context_id!r}"
            ) from None
        if found is None:
            raise RuntimeError(
                f"{self.agent.name(self.rank)} has no autograd context {context_id}: its "
                "block has been left, or no call from inside it has come here"
            )
        return found

    def _own_census(self) -> Census:
        return self._left, self._next_id, frozenset(self._own)

    def leave(self, own: Context) -> None:
        with lock:
            self._own.discard(own.id)
            self._left += 1
            census = self._own_census()
        self.release(own.id, census, self.rank)

    def adopt(self, context_id: int, worker: int) -> None:
        """On the creator: sees to it that the worker hears of the context's end."""
        with lock:
            if context_id in self._own:
                self.contexts[context_id].callees.add(worker)
                return
            census = self._own_census()
        self._tell(worker, _release, context_id, census, self.rank)

    def release(self, context_id: int, census: Census, sender: int) -> None:
        """Frees the context here, and tells those whom this worker called in it."""
        creator = context_id >> _SERIAL_BITS
        with lock:
            if census[0] > self._censuses.get(creator, _NOTHING_ENDED)[0]:
                self._censuses[creator] = census
            if (ended := self.contexts.pop(context_id, None)) is None:
                return
            ended.is_open = False
        try:
            for callee in ended.callees - {self.rank, sender}:
                self._tell(callee, _release, context_id, census, self.rank)
        finally:
            ended.free()  # last, so that the workers do it side by side

    def _tell(self, peer: int, function: Callable[..., None], *args: object) -> None:
        if current.agent is self.agent:
            self.agent.notify(peer, function, args, self.agent.timeout_s)

    def _seek_creator(self, context_id: int) -> None:
        """A lost worker may be the only one that knew that the context had come here."""
        self._tell(context_id >> _SERIAL_BITS, _adopt, context_id, self.rank)

    def lose(self, worker: int, error: Exception) -> None:
        """Every worker that has a context watches its creator, so none need be told."""
        with lock:
            self._censuses[worker] = _ALL_ENDED
            known = list(self.contexts.values())
        for each in known:
            is_orphan = each.id >> _SERIAL_BITS == worker
            for (leader, _), running in list(each.passes.items()):
                if is_orphan or leader == worker:
                    running.fail(error)
            if not is_orphan:
                self._seek_creator(each.id)
                continue
            with lock:
                was_known, each.is_open = self.contexts.pop(each.id, None), False
            if was_known:
                each.free()


def registry() -> Registry:
    agent = current.agent or current.require()
    found: Registry = agent.extensions.get(__name__) or agent.extensions.setdefault(
        __name__, Registry(agent)
    )
    return found


def gradients_here(context_id: int) -> dict[Any, Any]:
    """Empty if the context has not come to this worker."""
    found = registry().contexts.get(context_id)
    return {} if found is None else found.gradients.copy()


def join(context_id: int) -> Context:
    return registry().join(context_id)


def _receive(kind: str, detached: Any, origin: Origin) -> Any:
    registry().tick(origin[2])
    return kind_named(kind).under_receive_node(detached, origin)


@by_own_name
def _release(context_id: int, census: Census, sender: int) -> None:
    if current.agent is not None:  # a shutdown does not wait for this
        registry().release(context_id, census, sender)


def _adopt(context_id: int, worker: int) -> None:
    if current.agent is not None:
        registry().adopt(context_id, worker)
