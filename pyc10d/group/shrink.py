"""Going on without the ranks that are lost."""

import contextlib
import time
from collections.abc import Iterable
from dataclasses import dataclass

from pyc10d._timeouts import backoff
from pyc10d.errors import DistError, DistTimeoutError, PeerLostError
from pyc10d.group import arguments, world
from pyc10d.group.agreement import MAX_RANKS, Agreement, Note, Verdict, ranks_in
from pyc10d.group.communicator import Communicator
from pyc10d.group.process_group import ProcessGroup, communicator_of

# The service thread of a live rank answers whatever its Python is doing.
_SHORTEST_SILENCE_S, _LONGEST_SILENCE_S = 1.0, 5.0
_PINGS_PER_SILENCE = 5
_LAST_NEWS_S = 0.4
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.0005, 0.02
_NO_NOTE = Note()


def silence_s(communicator: Communicator) -> float:
    """How long a live process may take to answer."""
    return min(max(communicator.options.timeout_s, _SHORTEST_SILENCE_S), _LONGEST_SILENCE_S)


@dataclass
class _Contact:
    since: float
    told: Note | None = None
    heard: bytes = b""
    note: Note = _NO_NOTE  # that, decoded
    answered_at: float = 0.0


class _Survivor:
    """Carries an Agreement's notes over the old group's control links, and finds who is lost."""

    def __init__(self, home: world.World, group: ProcessGroup, excluded: int) -> None:
        self._communicator = communicator = communicator_of(group)
        self._agreement = Agreement(group.rank(), group.size())
        self._agreement.give_up(excluded)
        self.silence_s = silence_s(communicator)
        cause = self._communicator.retire()
        # These have had their timeout already.
        self._overdue = set(cause.ranks) if isinstance(cause, DistTimeoutError) else set()
        peers, members = home.job.peers, communicator.options.members
        self._hosts = [peers[member].host for member in members]
        self._contacts: dict[int, _Contact] = {}
        self._found_lost = 0  # by this rank itself
        self._met_for: tuple[int, int] | None = None

    def agree(self, has_failed: bool, ends_at_failure: bool = False) -> Verdict:
        agreement = self._agreement
        agreement.give_up(has_failed=has_failed)
        for contact in self._contacts.values():
            contact.heard = b""  # what came early for this round has not been taken in
        start = polled = changed = pinged = time.monotonic()
        self._ping(since=start)
        pauses = backoff(first_s=_FIRST_PAUSE_S, longest_s=_LONGEST_PAUSE_S)
        while True:
            next(pauses)
            now, before = time.monotonic(), agreement.note
            if now - polled > self.silence_s / 2:
                start = now  # this process was frozen, so the silence is its own
            polled = now
            if now - pinged >= self.silence_s / _PINGS_PER_SILENCE:
                self._ping(since=pinged)
                pinged = now
            self._meet(now)
            self._listen(start, max(start, changed), now)
            verdict = agreement.decide()
            if agreement.excluded_by is None:
                self._tell()
            if verdict is not None:
                return verdict
            if ends_at_failure and agreement.note.view.has_failed:
                return agreement.note.view
            self._check_hope(now - start)
            if agreement.note != before:
                changed = now

    def _meet(self, now: float) -> None:
        agreement, communicator = self._agreement, self._communicator
        note, ranks = agreement.note, set(communicator.note_senders())
        if self._met_for != (note.view.lost, self._found_lost):
            self._met_for = note.view.lost, self._found_lost
            # A rank that is cut off thus doubles its contacts, and soon knows that it is alone.
            ranks |= agreement.contacts(reach=1 + self._found_lost // 2)
            if not agreement.has_quorum():  # this host can tell whether its own have ended
                own_host = self._hosts[communicator.rank]
                unsure = ranks_in(note.view.lost & ~note.ended)
                ranks |= {rank for rank in unsure if self._hosts[rank] == own_host}
        for rank in ranks - self._contacts.keys():
            self._contacts[rank] = _Contact(since=now)
            communicator.ping(rank)

    def _ping(self, since: float) -> None:
        """A note is repeated, in case of a reset, only to those who read: the others need room."""
        for rank, contact in self._contacts.items():
            if contact.answered_at > since:
                contact.told = None
            self._communicator.ping(rank)

    def _tell(self) -> None:
        note, untold = self._agreement.note, []
        for rank, contact in self._contacts.items():
            # All that a lost rank needs to learn is the verdict.
            awaits_verdict = note.has_voted and note.view.lost >> rank & 1
            if contact.told is None or (contact.told != note and not awaits_verdict):
                contact.told = note
                untold.append(rank)
        if untold:
            self._communicator.post_note(untold, note.encode())

    def _listen(self, start: float, changed: float, now: float) -> None:
        agreement = self._agreement
        states = {rank: self._communicator.member_state(rank) for rank in self._contacts}
        for rank, contact in self._contacts.items():
            contact.answered_at = states[rank].answered_at
            if contact.heard != states[rank].note:
                contact.heard, contact.note = states[rank].note, Note.decode(states[rank].note)
                agreement.hear(rank, contact.note)
        for rank, contact in self._contacts.items():
            if contact.note.round > agreement.note.round:
                continue  # it has decided, and may rightly have left the old group
            state = states[rank]
            if state.has_ended or state.is_unreachable:
                agreement.give_up(1 << rank, have_ended=state.has_ended)
            elif not agreement.note.view.lost >> rank & 1 and now > self._due(rank, start, changed):
                agreement.give_up(1 << rank)
                self._found_lost += 1

    def _due(self, rank: int, start: float, changed: float) -> float:
        """When to give up on a contact. `changed` is when this rank's note last did."""
        agreement, contact = self._agreement, self._contacts[rank]
        due = max(start, contact.answered_at) + self.silence_s
        if agreement.is_accused_by(rank):
            due = min(due, changed + self.silence_s)
        elif not agreement.has_joined(rank):
            due = min(due, start + self._patience_s(rank))
        elif not agreement.is_in_step(rank):  # it may have been interrupted, or have given in
            due = min(due, changed + self._patience_s(rank) + self.silence_s)
        return max(due, contact.since + self.silence_s)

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
        if not agreement.has_quorum() and waited_s > self.silence_s + _LAST_NEWS_S:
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

    Example:
        Under `pyc10d run --keep-going`, in which a rank may die:

        >>> try:
        ...     pyc10d.barrier()
        ... except pyc10d.PeerLostError:
        ...     survivors = pyc10d.shrink_group().shrunk_from
    """
    old = world.resolve(group)
    return replace(old, ranks_to_exclude, keeps_names=old is not world.world_of(old).first)


def replace(old: ProcessGroup, excluded: Iterable[int] | None, keeps_names: bool) -> ProcessGroup:
    """With `keeps_names`, errors go on calling the ranks what they called them in the old group."""
    new = _shrink(world.world_of(old), old, _excluded(old, excluded), keeps_names)
    world.replace(old, new)
    return new


def gather_survivors(old: ProcessGroup) -> ProcessGroup:
    """Of the default group, which stays that. In their group they are named by their old ranks."""
    home = world.world_of(old)
    new = _shrink(home, old, 0, keeps_names=True)
    if home.survivors is not None:
        home.groups.remove(home.survivors)
        discard(home.survivors)
    home.survivors = new
    home.groups.append(new)
    return new


def _shrink(home: world.World, old: ProcessGroup, excluded: int, keeps_names: bool) -> ProcessGroup:
    communicator = communicator_of(old)
    if communicator.exclusion is not None:
        raise communicator.exclusion
    if old is not home.first or home.survivors is None:
        return _create_successor(home, old, excluded, keeps_names)
    # Its control links have carried one agreement, and the survivors' now carry the next.
    survivors = communicator_of(home.survivors)
    excluded = sum((excluded >> name & 1) << rank for rank, name in enumerate(survivors.names))
    try:
        new = _create_successor(home, home.survivors, excluded, keeps_names)
    finally:
        communicator.exclusion = survivors.exclusion
    new.shrunk_from = [survivors.names[rank] for rank in new.shrunk_from or ()]
    return new


def _create_successor(
    home: world.World, old: ProcessGroup, excluded: int, keeps_names: bool
) -> ProcessGroup:
    survivor = _Survivor(home, old, excluded)
    for subgroup in home.groups[1:] if old is home.first else ():
        communicator_of(subgroup).retire()  # or a rank that waits in one would never come
    new, verdict, attempt = None, survivor.agree(has_failed=False), 0
    try:
        while True:
            attempt += 1
            kept = [rank for rank in range(old.size()) if not verdict.lost >> rank & 1]
            with contextlib.suppress(PeerLostError, DistTimeoutError):
                new = home.create_successor(old, kept, attempt, survivor.silence_s, keeps_names)
            # Creation can succeed on some ranks only, so they agree on that too.
            expected, verdict = Verdict(verdict.lost), survivor.agree(has_failed=new is None)
            if new is not None and verdict == expected:
                return new
            discard(new)
            new = None
            if attempt > 2 * old.size():
                raise DistError(
                    "the survivors answer, but cannot connect; check the network",
                    group_survived=False,
                )
    except BaseException:
        discard(new)
        raise


def is_unanimous(home: world.World, group: ProcessGroup, is_in_favour: bool) -> bool:
    """A vote, which retires the group. A rank that is lost counts as against.

    One vote against settles it, so whoever has cast or heard one passes it on and leaves.
    """
    try:
        return _Survivor(home, group, 0).agree(not is_in_favour, ends_at_failure=True) == Verdict()
    except PeerLostError:
        return False


def discard(group: ProcessGroup | None) -> None:
    if group is not None:
        with contextlib.suppress(DistError):
            communicator_of(group).retire()  # so that nobody takes the farewell for this rank's end
            communicator_of(group).close()
