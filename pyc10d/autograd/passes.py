"""The protocol of a backward pass. docs/autograd-design.md says why it ends, and is right.

The leader first has every worker mark what the loss reaches. Then gradients go straight from
worker to worker. The first to come starts a worker's part, and its call is answered when that part
and all that it started have finished.

A small result says what it reaches. The leader then need not ask its worker, and sends that
worker's marks along with the first gradients.

Waking a thread costs more than a small graph. So a leader that can only wait for one worker trades
with it: a blocking call, whose answer brings the first gradients back.
"""

import math
from collections.abc import Sequence
from typing import Any

from pyc10d import futures
from pyc10d.autograd import contexts
from pyc10d.autograd.contexts import Context, lock
from pyc10d.autograd.kinds import LocalGraph, Origin, kind_named
from pyc10d.errors import DistError, DistTimeoutError
from pyc10d.rpc.agent import Agent
from pyc10d.rpc.invocation import Early, Later, Outcome
from pyc10d.rpc.messages import F, by_own_name

# The context's id, and the leader's rank and logical time.
PassId = tuple[int, int, int]
# The kind of tensor, whether to retain the graph, and the times of the sends to mark.
Marks = tuple[str, bool, list[int]]

_TIMEOUT_TEXT = (
    "the backward pass has waited {seconds:g} s for {worker}, or for a worker behind it. For a "
    "slow pass, give init_rpc a longer rpc_timeout."
)


def _step_of_pass(function: F) -> F:
    """Has RPC word the function's timeout as that of the pass."""
    vars(function)["_timeout_text"] = _TIMEOUT_TEXT
    return by_own_name(function)


class Part:
    """One worker's part of one pass. It is the Exchange of its graph."""

    def __init__(
        self, context: Context, pass_id: PassId, kind: type[LocalGraph], retain: bool
    ) -> None:
        self._context, self._id, self._retains = context, pass_id, retain
        self._agent = context.registry.agent
        self.graph = kind()
        self.is_started = False
        self._receivers: dict[int, int] = {}  # by the time of the send
        self.arrived: dict[int, Any] = {}
        self._outbox: dict[int, dict[int, Any]] = {}
        self._unanswered = 0
        self._error: BaseException | None = None
        self._news: futures.Future[None] | None = None  # while the part's thread waits
        # The leader's, until it is answered: with gradients, and whether the part has finished.
        self._trade: Outcome | None = None
        self._ending: futures.Future[None] | None = None  # what the leader awaits after that
        self._partner: int | None = None  # on the leader: it has answered a trade, but not finished
        self.unsent_marks: dict[int, Marks] = {}  # on the leader, by worker

    def checked(self, origins: list[Origin]) -> list[Origin]:
        for context_id, sender, _, _ in origins:
            if context_id != self._context.id:
                raise RuntimeError(
                    f"the loss depends on a tensor that {self._agent.name(self._agent.rank)} got "
                    f"from {self._agent.name(sender)} in autograd context {context_id}, not in "
                    f"{self._context.id}. detach() what is kept from one context to the next."
                )
        return origins

    def mark(self, times: list[int]) -> list[Origin]:
        known, nodes = self._context.sends, {}
        for time in times:
            if time not in known:
                raise self._context.ended_error()
            nodes[time], self._receivers[time] = known[time]
        origins = self.graph.add_sends(nodes)
        return origins and self.checked(origins)

    # ---- From any thread ----

    def _wake(self) -> None:
        with lock:
            news, self._news = self._news, None
        if news is not None:
            news.set_result(None)

    def accept(self, gradients: dict[int, Any]) -> None:
        self.arrived.update(gradients)
        self._wake()

    def fail(self, error: BaseException) -> None:
        with lock:
            self._error = self._error or error
        if not self.is_started:
            self._context.passes.pop(self._id[1:], None)
        self._wake()

    def _note_answer(self, call: futures.Future[Any]) -> None:
        with lock:
            self._error = self._error or call._error
            self._unanswered -= 1
        self._wake()

    # ---- From the part's own thread ----

    def _await(self, time: int | None) -> None:
        """For that send's gradient, or for all answers, which have timeouts of their own."""
        timeout_s = self._agent.timeout_s
        # The error is read last, since it is set before its answer is counted.
        while (self._unanswered if time is None else time not in self.arrived) or (
            self._error is not None
        ):
            news: futures.Future[None] = futures.Future()
            with lock:
                if self._error is not None:
                    raise self._error
                if self._unanswered == 0 if time is None else time in self.arrived:
                    return
                self._news = news
            try:
                news.wait(None if time is None or timeout_s == math.inf else timeout_s)
            except DistTimeoutError:
                assert time is not None
                late = self._receivers[time]
                text = _TIMEOUT_TEXT.format(seconds=timeout_s, worker=self._agent.name(late))
                raise DistTimeoutError(text, self._agent.workers.ids([late])) from None

    def _call(self, peer: int, function: Any, *args: Any) -> Any:
        return self._agent.call(peer, (function, (self._id, *args), {}), self._agent.timeout_s)

    def _start_call(self, peer: int, function: Any, *args: Any) -> None:
        with lock:
            self._unanswered += 1
        request: Any = (function, (self._id, *args), {})
        call = self._agent.start_call(peer, request, self._agent.timeout_s)
        call.add_done_callback(self._note_answer)

    def _trade_if_alone(self) -> None:
        """Only while no other part runs, so that nothing that this one could use waits unseen."""
        is_alone = self._id[1] == self._agent.rank and not self._unanswered
        if is_alone and len(self._outbox) == 1 and self._partner is None:
            if self._error is not None:  # the peer's part may be gone, or still be running
                raise self._error
            peer, gradients = self._outbox.popitem()
            marks = self.unsent_marks.pop(peer, None)
            request: Any = _trade_gradients, (self._id, gradients, marks), {}
            returned, has_finished = self._agent.call(peer, request, self._agent.timeout_s)
            self.arrived |= returned
            self._partner = None if has_finished else peer

    def _follow_partner(self) -> None:
        """Or its error, or its death, would not end a wait."""
        if (partner := self._partner) is not None:
            self._partner = None
            self._start_call(partner, _await_end)

    def take(self, time: int) -> Any:
        if time not in self.arrived:
            self._trade_if_alone()
        if self._outbox:
            self._send_all()
        if time not in self.arrived:
            self._answer_trade()
            self._follow_partner()
        if time not in self.arrived or self._error is not None:
            self._await(time)
        return self.arrived.pop(time)

    def give(self, origin: Origin, gradient: Any) -> None:
        _, sender, time, _ = origin
        if sender == self._agent.rank:
            self.arrived[time] = gradient
        else:
            self._outbox.setdefault(sender, {})[time] = gradient

    def _send_all(self) -> None:
        if self._id[1] in self._outbox:
            self._answer_trade()
        while self._outbox:
            peer, gradients = self._outbox.popitem()
            marks = self.unsent_marks.pop(peer, None)
            if marks is not None and len(gradients) < len(marks[2]):
                self._call(peer, _mark, marks)  # or the other gradients could overtake them
                marks = None
            self._start_call(peer, _deliver_gradients, gradients, marks)

    def _answer_trade(self) -> None:
        """Before anything that may take long."""
        if (trade := self._trade) is not None:
            self._trade = None
            self._ending = self._context.endings[self._id[1:]] = futures.Future()
            trade((self._outbox.pop(self._id[1], {}), False), None)

    def flush(self) -> None:
        if self._outbox or self._trade is not None:
            self._trade_if_alone()
            self._answer_trade()
            self._send_all()

    def run(self) -> None:
        try:
            self.graph.run(self, self._retains, self._context.gradients)
            is_for_others = len(self._outbox) > (self._id[1] in self._outbox)
            if is_for_others or (self._outbox if self._trade is None else self._unanswered):
                self.flush()
            if self._partner is not None:
                if self._unanswered:
                    self._follow_partner()
                else:
                    self._call(self._partner, _await_end)
            if self._unanswered or self._error is not None:  # in that order, as in `_await`
                self._await(None)
        finally:
            self._context.passes.pop(self._id[1:], None)
            self._error = None  # its traceback refers to this part

    def run_for(self, trade: Outcome) -> None:
        self._trade = trade
        try:
            self.run()
        except BaseException as error:
            if self._ending is not None:
                self._ending.set_exception(error)
            else:
                trade(None, error)
        else:
            if self._ending is not None:
                self._ending.set_result(None)
            else:
                trade((self._outbox.pop(self._id[1], {}), True), None)
        finally:
            self._trade = self._ending = None


def _enter(context: Context, pass_id: PassId, kind: type[LocalGraph], retain: bool) -> Part:
    with lock:
        if not context.is_open:
            raise context.ended_error()
        part: Part | None = context.passes.get(pass_id[1:])
        if part is None:
            part = context.passes[pass_id[1:]] = Part(context, pass_id, kind, retain)
    return part


def _find(pass_id: PassId) -> Part | None:
    context = contexts.registry().contexts.get(pass_id[0])
    part: Part | None = None if context is None else context.passes.get(pass_id[1:])
    return part


def _marked(pass_id: PassId, marks: Marks) -> tuple[Part, list[Origin]]:
    kind, retain, times = marks
    part = _enter(contexts.registry().require(pass_id[0]), pass_id, kind_named(kind), retain)
    return part, part.mark(times)


@_step_of_pass
def _mark(pass_id: PassId, marks: Marks) -> list[Origin]:
    return _marked(pass_id, marks)[1]


@_step_of_pass
def _deliver_gradients(pass_id: PassId, gradients: dict[int, Any], marks: Marks | None) -> None:
    if marks is not None:
        _mark(pass_id, marks)
    if (part := _find(pass_id)) is None:
        return  # it has failed, and an error from here could reach the leader before the cause
    part.accept(gradients)
    with lock:
        was_started, part.is_started = part.is_started, True
    if not was_started:
        part.run()


@_step_of_pass
def _trade_gradients(pass_id: PassId, gradients: dict[int, Any], marks: Marks | None) -> Early:
    if (part := _find(pass_id) if marks is None else _marked(pass_id, marks)[0]) is None:
        raise contexts.registry().require(pass_id[0]).ended_error()
    part.arrived.update(gradients)  # its thread is this one, so there is nobody to wake
    part.is_started = True
    return Early(part.run_for)


@_step_of_pass
def _await_end(pass_id: PassId) -> Later:
    return Later(contexts.registry().require(pass_id[0]).endings.pop(pass_id[1:]))


def _abandon(pass_id: PassId, reason: str) -> None:
    if (part := _find(pass_id)) is not None:
        part.fail(DistError(f"the backward pass has been given up, after {reason}"))


def _mark_all(
    agent: Agent, own: Part, pass_id: PassId, roots: Sequence[Any], retain: bool, others: set[int]
) -> None:
    """Adds the workers that take part to `others`."""
    here, kind, unsent = agent.rank, own.graph.module, own.unsent_marks
    seen: set[tuple[int, int]] = set()
    asked: set[int] = set()
    origins = own.checked(own.graph.add_roots(roots))
    while origins:
        own_times, due = [], set()
        for context_id, sender, time, reached in origins:  # which grows
            if (sender, time) in seen:
                continue
            seen.add((sender, time))
            if sender == here:
                own_times.append(time)
                continue
            others.add(sender)
            unsent.setdefault(sender, (kind, retain, []))[2].append(time)
            # A worker that has been asked may get its first gradients from anybody.
            if reached is None or sender in asked:
                due.add(sender)
            else:
                for each in reached:
                    origins.append((context_id, here, each, None))
        origins = own.mark(own_times) if own_times else []
        if due:
            asked |= due
            requests: list[Any] = [
                (peer, (_mark, (pass_id, unsent.pop(peer)), {}), agent.timeout_s) for peer in due
            ]
            calls = [agent.start_call(*request) for request in requests[1:]]
            found = agent.call(*requests[0])  # the quicker way, for the usual lone one
            for call in calls:
                found += call.wait()
            # What these reach was said to another worker, and is about that one's sends.
            origins += [(context_id, sender, time, None) for context_id, sender, time, _ in found]


def lead(context: Context, kind: type[LocalGraph], roots: Sequence[Any], retain: bool) -> None:
    agent = context.registry.agent
    pass_id = (context.id, agent.rank, context.registry.tick())
    own, others = _enter(context, pass_id, kind, retain), set[int]()
    own.is_started = True
    try:
        _mark_all(agent, own, pass_id, roots, retain, others)
        own.run()
    except BaseException as error:
        context.passes.pop(pass_id[1:], None)
        reason = f"{type(error).__name__} on {agent.name(agent.rank)}"
        for peer in others:
            agent.start_call(peer, (_abandon, (pass_id, reason), {}), agent.timeout_s)
        raise
