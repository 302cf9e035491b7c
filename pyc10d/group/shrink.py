"""Going on without the ranks that are lost."""

import contextlib
import time
from collections.abc import Iterable

from pyc10d._timeouts import backoff
from pyc10d.errors import DistError, DistTimeoutError, PeerLostError
from pyc10d.group import arguments, world
from pyc10d.group.agreement import MAX_RANKS, Agreement, Note, Verdict, ranks_in
from pyc10d.group.process_group import ProcessGroup, communicator_of

# The service thread of a live rank answers whatever its Python is doing.
_SHORTEST_SILENCE_S, _LONGEST_SILENCE_S = 1.0, 5.0
_PING_S = 0.2
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.0005, 0.02


class _Survivor:
    """Carries an Agreement's notes over the old group's control links, and finds who is lost."""

    def __init__(self, group: ProcessGroup, excluded: int) -> None:
        self._communicator = communicator = communicator_of(group)
        self._agreement = Agreement(group.rank(), group.size())
        self._agreement.give_up(excluded)
        self.silence_s = min(
            max(communicator.options.timeout_s, _SHORTEST_SILENCE_S), _LONGEST_SILENCE_S
        )
        cause = self._communicator.retire()
        # These have had their timeout already.
        self._overdue = set(cause.ranks) if isinstance(cause, DistTimeoutError) else set()
        self._others = [rank for rank in range(group.size()) if rank != group.rank()]
        self._told: dict[int, Note] = {}

    def agree(self, has_failed: bool) -> Verdict:
        agreement = self._agreement
        agreement.give_up(has_failed=has_failed)
        start = polled = time.monotonic()
        pinged, pauses = (
            start - _PING_S,
            backoff(first_s=_FIRST_PAUSE_S, longest_s=_LONGEST_PAUSE_S),
        )
        while True:
            next(pauses)
            now = time.monotonic()
            if now - polled > self.silence_s / 2:
                start = now  # this process was frozen, so the silence is its own
            polled = now
            if now - pinged >= _PING_S:
                self._ping(since=pinged)
                pinged = now
            self._listen(start, now)
            verdict = agreement.decide()
            if verdict is None:
                self._check_hope(now - start)
            self._tell()
            if verdict is not None:
                return verdict

    def _ping(self, since: float) -> None:
        """A note is repeated, in case of a reset, only to those who read: the others need room."""
        for rank in self._others:
            if self._communicator.member_state(rank).answered_at > since:
                self._told.pop(rank, None)
            self._communicator.ping(rank)

    def _tell(self) -> None:
        note = self._agreement.note
        # All that a lost rank needs to learn is the verdict.
        is_news = {rank: self._told.get(rank) != note for rank in self._others}
        for rank in ranks_in(note.view.lost) if note.has_voted else ():
            is_news[rank] = rank not in self._told
        untold = [rank for rank in self._others if is_news[rank]]
        self._communicator.post_note(untold, note.encode())
        self._told |= dict.fromkeys(untold, note)

    def _listen(self, start: float, now: float) -> None:
        agreement = self._agreement
        states = {rank: self._communicator.member_state(rank) for rank in self._others}
        notes = {rank: Note.decode(state.note) for rank, state in states.items()}
        for rank, note in notes.items():
            agreement.hear(rank, note)
        for rank, state in states.items():
            if notes[rank].round > agreement.note.round:
                continue  # it has decided, and may rightly have left the old group
            is_silent = now - max(start, state.answered_at) > self.silence_s
            is_late = not agreement.has_joined(rank) and now - start > self._patience_s(rank)
            if state.has_ended or state.is_unreachable or is_silent or is_late:
                agreement.give_up(1 << rank, have_ended=state.has_ended)

    def _patience_s(self, rank: int) -> float:
        if self._agreement.note.round > 1:
            return 3 * self.silence_s  # it may be waiting for the new group's creation to time out
        if self._communicator.names[rank] in self._overdue:
            return self.silence_s
        return max(self._communicator.options.timeout_s, self.silence_s) + self.silence_s

    def _give_in(self, message: str, ranks: list[int]) -> None:
        """For good: the others may go on, finish and be gone by a second try."""
        self._communicator.exclusion = PeerLostError(message, ranks, group_survived=False)
        raise self._communicator.exclusion

    def _check_hope(self, waited_s: float) -> None:
        agreement, names = self._agreement, self._communicator.names
        own = names[self._communicator.rank]
        if agreement.excluded_by is not None:
            self._give_in(
                f"rank {own} has been excluded: rank {names[agreement.excluded_by]} and others "
                "went on without it while it was frozen, late or cut off. Let this process exit.",
                [own],
            )
        # News that a lost rank has certainly ended may yet make a quorum.
        if not agreement.has_quorum() and waited_s > self.silence_s + 2 * _PING_S:
            lost = [
                names[rank] for rank in ranks_in(agreement.note.view.lost & ~agreement.note.ended)
            ]
            self._give_in(
                f"rank {own} cannot shrink the group: it has lost touch with "
                f"{', '.join(f'rank {rank}' for rank in lost)}, and cannot be sure that they have "
                "ended. They are enough to go on by themselves, so this side must not. Let this "
                "process exit, or restart the job.",
                lost,
            )


def _excluded(group: ProcessGroup, ranks: Iterable[int] | None) -> int:
    if group.size() > MAX_RANKS:
        raise ValueError(f"only a group of up to {MAX_RANKS} ranks can be shrunk; restart the job")
    if not isinstance(ranks, Iterable | None):
        raise TypeError(f"ranks_to_exclude must be a list of ranks, not {ranks!r}")
    listed = () if ranks is None else ranks
    excluded = {arguments.rank("each of ranks_to_exclude", rank, group.size()) for rank in listed}
    if group.rank() in excluded:
        raise ValueError(
            f"rank {group.rank()} is among ranks_to_exclude; only the ranks that go on call this"
        )
    return sum(1 << rank for rank in excluded)


def shrink_group(
    ranks_to_exclude: Iterable[int] | None = None,
    group: ProcessGroup | None = None,
    shrink_flags: int = 0,
    pg_options: object = None,
) -> ProcessGroup:
    """Replaces a group with one of its survivors, renumbered in order. They all call this.

    The ranks find out by themselves who is dead, frozen or cut off. If the default group is shrunk,
    the new one becomes the default, and the subgroups are destroyed.

    Args:
        ranks_to_exclude: Further ranks of the group to leave out.
        group: By default, the default group.
        shrink_flags: Ignored, as is `pg_options`.

    Raises:
        PeerLostError: This rank has been excluded, or is on the smaller side of a partition.
    """
    old = world.resolve(group)
    home = world.world_of(old)
    if (exclusion := communicator_of(old).exclusion) is not None:
        raise exclusion
    survivor = _Survivor(old, _excluded(old, ranks_to_exclude))
    for subgroup in home.groups[1:] if old is home.groups[0] else ():
        communicator_of(subgroup).retire()  # or a rank that waits in one would never come
    new, verdict, attempt = None, survivor.agree(has_failed=False), 0
    try:
        while True:
            attempt += 1
            kept = [rank for rank in range(old.size()) if not verdict.lost >> rank & 1]
            with contextlib.suppress(PeerLostError, DistTimeoutError):
                new = home.create_successor(old, kept, attempt, survivor.silence_s)
            # Creation can succeed on some ranks only, so they agree on that too.
            expected, verdict = Verdict(verdict.lost), survivor.agree(has_failed=new is None)
            if new is not None and verdict == expected:
                break
            _discard(new)
            new = None
            if attempt > 2 * old.size():
                raise DistError(
                    "the survivors answer, but cannot connect; check the network",
                    group_survived=False,
                )
    except BaseException:
        _discard(new)
        raise
    world.replace(old, new)
    return new


def _discard(group: ProcessGroup | None) -> None:
    if group is not None:
        with contextlib.suppress(DistError):
            communicator_of(group).retire()  # so that nobody takes the farewell for this rank's end
            communicator_of(group).close()
