"""Taking newcomers into a running job, beside its ranks or in the place of lost ones."""

import contextlib
import itertools
import time
from dataclasses import dataclass

import numpy as np

from pyc10d._net.stall_log import StallLog
from pyc10d._timeouts import Timeout, backoff, to_seconds
from pyc10d.errors import (
    DistBackendError,
    DistError,
    DistNetworkError,
    DistTimeoutError,
    MismatchError,
    PeerLostError,
)
from pyc10d.group import admission, arguments, shrink, world
from pyc10d.group.agreement import MAX_RANKS
from pyc10d.group.process_group import ProcessGroup, communicator_of
from pyc10d.reduce_op import ReduceOp
from pyc10d.rendezvous import join_address as addressing
from pyc10d.rendezvous import protocol
from pyc10d.rendezvous.join_server import JoinServer
from pyc10d.rendezvous.protocol import Message

# In one call that needs nobody. Whoever else waits is admitted by the next.
_MOST_OPTIONAL_ATTEMPTS = 2


def _server_of(home: world.World) -> JoinServer:
    communicator = communicator_of(home.first)
    communicator.check_owner()
    if communicator.exclusion is not None:
        raise communicator.exclusion
    assert home.join_server is not None
    home.join_server.open()
    return home.join_server


def join_address() -> str:
    """A string with which a newcomer reaches this job: `init_process_group(init_method=address)`.

    Any rank may ask for it alone, also once the group is broken. It holds no key. It lists this
    rank and up to seven others, and works while any of them is in the job.
    """
    home = world.world_of(world.resolve(None))
    server = _server_of(home)
    home.join_members[home.job.rank] = server.own
    members = [home.join_members[member] for member in home.members]
    return str(addressing.listing(server.job, members, server.own))


@dataclass
class _Growth:
    """One call of grow_group."""

    home: world.World
    server: JoinServer
    min_size: int  # at least the default group's size
    replaces: bool
    timeout_s: float
    start: float

    def _poll(self, group: ProcessGroup, is_first: bool) -> tuple[bool, bool]:
        """Whether a newcomer waits at any member, and whether any member's time is up."""
        communicator, wish = communicator_of(group), 2 * self.min_size + self.replaces
        is_late = time.monotonic() - self.start >= self.timeout_s
        most = np.array([self.server.count_waiting(), is_late, wish, -wish], np.int64)
        timeout_s = None if is_first else admission.patience_s(communicator)
        communicator.call(
            "all_reduce", most, op=ReduceOp.MAX, timeout_s=timeout_s, label=admission.LABEL
        )
        waiting, is_late, highest, lowest = most.tolist()
        if highest != -lowest:
            one, other = (
                f"min_size={each // 2}, replace={each % 2 == 1}" for each in (-lowest, highest)
            )
            raise MismatchError(
                f"the ranks called grow_group() with different arguments: {one} and {other}. Give "
                "all the same."
            )
        return waiting > 0, is_late

    def _plan(self, group: ProcessGroup) -> admission.Plan:
        """Whom to admit, of those that answer. The lowest member that hears one sponsors it."""
        communicator = communicator_of(group)
        here = self.server.take_those_who_answer(shrink.silence_s(communicator))
        lists = admission.all_gather(communicator, {"hellos": [each.hello for each in here]})
        hellos: dict[str, Message] = {}
        for rank, listed in enumerate(lists):
            for hello in listed["hellos"]:
                hellos.setdefault(hello["id"], hello | {"sponsor": rank})
        size = min(self.min_size if self.replaces else MAX_RANKS, group.size() + len(hellos))
        free = sorted(set(range(max(size, self.min_size))) - set(communicator.names))
        chosen: dict[int, Message] = {}
        for hello in list(hellos.values()):
            if hello["rank"] in free and hello["rank"] not in chosen:
                chosen[hello["rank"]] = hellos.pop(hello["id"])
        free = [rank for rank in free if rank not in chosen]
        chosen.update(zip(free, hellos.values(), strict=False))
        by_id = {each.hello["id"]: each for each in here}
        sponsored = {
            rank: by_id[hello["id"]]
            for rank, hello in chosen.items()
            if hello["sponsor"] == group.rank()
        }
        reached = (hello["reached"] for listed in lists for hello in listed["hellos"])
        return admission.Plan(size, sorted(chosen), sponsored, next(filter(None, reached), None))

    def _describe_wait(self, group: ProcessGroup, waiting: int) -> str:
        vacant = sorted(set(range(self.min_size)) - set(communicator_of(group).names))
        return (
            f"for newcomers to be {protocol.name_all(vacant)}; {waiting} of {len(vacant)} came. "
            "Start them with init_method=join_address(), or use `pyc10d run --respawn`."
        )

    def _adopt(self, new: world.World) -> ProcessGroup:
        group = new.first
        group.group_desc = self.home.first.group_desc
        with world.succeeding(self.home, new), contextlib.suppress(DistError):
            # If it fails, so does the program's next call.
            communicator_of(group).call(
                "barrier", timeout_s=admission.patience_s(communicator_of(group))
            )
        return group

    def run(self, group: ProcessGroup) -> ProcessGroup:
        """The group is the default one, or its survivors. Returns it if nobody is admitted."""
        needs_more, attempts = group.size() < self.min_size, 0
        stall_log = StallLog("grow_group()") if needs_more else None
        for number, _ in zip(itertools.count(), backoff(longest_s=0.02)):
            has_waiting, is_late = self._poll(group, is_first=number == 0)
            is_wanted = needs_more or (not self.replaces and attempts < _MOST_OPTIONAL_ATTEMPTS)
            came, is_enough = 0, False
            if has_waiting and is_wanted and not (is_late and attempts):
                try:
                    plan = self._plan(group)
                    came = len(plan.joined)
                    if is_enough := came > 0 and plan.size >= self.min_size:
                        attempts += 1
                        if new := admission.admit(self.home, group, plan):
                            return self._adopt(new)
                finally:
                    self.server.put_back()
            if is_enough:
                continue  # the next poll tells whether a member has made the attempt fail
            if stall_log is None:
                break
            if is_late:
                raise DistTimeoutError(
                    f"grow_group() timed out after {self.timeout_s:g} s waiting "
                    f"{self._describe_wait(group, came)}"
                )
            stall_log.check(self._describe_wait(group, came))
        return group

    def run_or_break(self, group: ProcessGroup) -> ProcessGroup:
        """What ends this on one rank alone must reach the others, who wait for its next call."""
        try:
            return self.run(group)
        except (MismatchError, PeerLostError, DistTimeoutError, DistNetworkError):
            raise  # the group is broken, or all ranks have agreed on it
        except BaseException as error:
            if group in self.home.groups:
                kind = DistBackendError if isinstance(error, Exception) else PeerLostError
                communicator_of(group).abort(kind, f"{error!r} in grow_group().")
                if isinstance(error, DistError):
                    error.group_survived = False
            raise


def _min_size(given: object, size: int) -> int:
    expectation = f"min_size must be a number of ranks from 1 to {MAX_RANKS}"
    number = size if given is None else arguments.integer(given, expectation)
    if not 0 < number <= MAX_RANKS or size > MAX_RANKS:
        raise ValueError(f"{expectation}, and so must the group's size, not {max(number, size)}")
    return max(number, size)


def grow_group(
    min_size: int | None = None, *, replace: bool = False, timeout: Timeout | None = None
) -> ProcessGroup:
    """Admits the newcomers that wait, and returns the new default group. All members call this.

    Members keep their ranks, newcomers take the next, and the result's `joined` lists those. The
    old group's subgroups are destroyed. If nobody waits, it returns the same group.

    Args:
        min_size: Wait until the group can have this many ranks.
        replace: Recover from a failure: wait for newcomers to take the lost ranks' numbers. Any
            beyond those, and beyond `min_size`, go on waiting as spares.
        timeout: How long to wait for newcomers. By default, the group's timeout.

    Raises:
        DistTimeoutError: Too few came. Call this again, or go on as if it had not been called.
        PeerLostError: Without `replace`, a member was lost. With it, this rank has been excluded.
    """
    start, old = time.monotonic(), world.resolve(None)
    home, communicator = world.world_of(old), communicator_of(old)
    with communicator.counting("all_reduce"):
        size, replaces = _min_size(min_size, old.size()), arguments.flag("replace", replace)
        timeout_s = to_seconds(timeout, communicator.options.timeout_s)
        growth = _Growth(home, _server_of(home), size, replaces, timeout_s, start)
    group = old
    while True:
        try:
            grown = growth.run_or_break(group)
        except DistError as error:
            is_loss = isinstance(error, PeerLostError | DistTimeoutError)
            if error.group_survived or not (replaces and (is_loss or group is old)):
                error.group_survived &= group is old
                raise
        else:
            if grown is home.survivors:  # they are all there, as after a reset connection
                grown.shrunk_from = None
                world.replace(old, grown)
            return grown
        group = shrink.gather_survivors(old)
