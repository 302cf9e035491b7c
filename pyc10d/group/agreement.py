"""How the survivors of a group agree on who is lost, with no leader. There is no I/O here.

Each rank keeps telling a few contacts whom it has given up on, and gives up on whomever they have.
With this view goes the set of ranks known to have held the very same one. A rank decides once that
set has all that remain, and the decision spreads in the same way. A rank no longer listens to those
that it has given up on, so all that remain reach one decision, whoever dies in between. A decision
needs half the ranks that have not certainly ended, so at most one side of a partition reaches any.

Sets of ranks are integers, a bit a rank.
"""

import struct
from dataclasses import dataclass, replace

MAX_RANKS = 4096
# As in the core's roll calls: up to this size, the control links already join almost every pair.
_MOST_RANKS_ALL_CONTACTS = 8
_SET_BYTES = MAX_RANKS // 8
_NOTE = struct.Struct(f"<Q???{_SET_BYTES}s{_SET_BYTES}s{_SET_BYTES}s")


@dataclass(frozen=True)
class Verdict:
    lost: int = 0
    has_failed: bool = False  # somebody could not act on the verdict before


@dataclass(frozen=True)
class Note:
    round: int = 0  # from 1; a rank that has not begun seems to say 0
    view: Verdict = Verdict()
    decided: Verdict = Verdict()  # in the round before
    ended: int = 0  # those known for certain to be no more
    has_voted: bool = False  # until then the note only announces `decided`
    agreed: int = 0  # those of the remaining that have voted for `view`

    def encode(self) -> bytes:
        """Only lost ranks can have ended, and only the others can agree, so those share a set."""
        sets = (
            each.to_bytes(_SET_BYTES)
            for each in (self.view.lost, self.decided.lost, self.ended | self.agreed)
        )
        return _NOTE.pack(
            self.round, self.has_voted, self.view.has_failed, self.decided.has_failed, *sets
        )

    @staticmethod
    def decode(data: bytes) -> "Note":
        number, has_voted, has_failed, had_failed, *sets = _NOTE.unpack_from(data)
        lost, decided, shared = map(int.from_bytes, sets)
        view, before = Verdict(lost, has_failed), Verdict(decided, had_failed)
        return Note(number, view, before, shared & lost, has_voted, shared & ~lost)


def ranks_in(ranks: int) -> list[int]:
    return [rank for rank, bit in enumerate(reversed(f"{ranks:b}")) if bit == "1"]


class Agreement:
    """One rank's part in a series of rounds. `note` is what it should be telling the others."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._own, self._all = 1 << rank, (1 << size) - 1
        self._heard: dict[int, Note] = {}
        self.note = Note(round=1, has_voted=True, agreed=self._own)
        self.excluded_by: int | None = None

    def contacts(self, reach: int = 1) -> set[int]:
        """Whom to exchange notes with, beside any rank that sends one.

        They are the ranks 1, 2, 4, ... away, to which there are control links, lost or not. The
        nearest `reach` of the remaining on either side keep those connected, whoever is lost.
        """
        rank, size = self._rank, self._size
        if size <= _MOST_RANKS_ALL_CONTACTS:
            return set(range(size)) - {rank}
        steps = [1 << bit for bit in range((size - 1).bit_length())]
        remaining = ranks_in(self._all & ~self.note.view.lost & ~self._own)
        ring = sorted(remaining, key=lambda other: (other - rank) % size)
        linked = [(rank + sign * step) % size for step in steps for sign in (1, -1)]
        return {*linked, *ring[:reach], *ring[-reach:]}

    def is_accused_by(self, rank: int) -> bool:
        """The caller should give up on such a rank in the end, but not at once.

        Those who have not heard the accusation yet would give up on the accuser, which would do the
        same in turn, and so one wrong suspicion would take many ranks with it.
        """
        heard = self._heard.get(rank, Note())
        return heard.round <= self.note.round and bool(heard.view.lost & self._own)

    def is_in_step(self, rank: int) -> bool:
        """Whether it has taken in all that this rank's note says."""
        heard, own = self._heard.get(rank, Note()), self.note
        return (heard.round, heard.view) == (own.round, own.view) and not own.agreed & ~heard.agreed

    def has_joined(self, rank: int) -> bool:
        heard = self._heard.get(rank, Note())
        return (heard.round, heard.has_voted) >= (self.note.round, True)

    def give_up(
        self, ranks: int = 0, *, have_ended: bool = False, has_failed: bool = False
    ) -> None:
        """The first use after a decision is this rank's vote in the next round."""
        view = Verdict(self.note.view.lost | ranks, self.note.view.has_failed or has_failed)
        self.note = replace(
            self.note,
            has_voted=True,
            view=view,
            agreed=self._own | (self.note.agreed if view == self.note.view else 0),
            ended=self.note.ended | (ranks if have_ended else 0),
        )

    def hear(self, rank: int, note: Note) -> None:
        if note.decided.lost & self._own:
            self.excluded_by = rank
        elif not self.note.view.lost >> rank & 1:
            self._heard[rank] = note
            if note.round != self.note.round or self.is_accused_by(rank):
                return
            self.give_up(note.ended, have_ended=True)
            self.give_up(note.view.lost, has_failed=note.view.has_failed)
            if note.view == self.note.view:
                self.note = replace(self.note, agreed=self.note.agreed | note.agreed)

    def has_quorum(self) -> bool:
        """Exactly half will do if it holds the lowest rank."""
        electors, remaining = self._all & ~self.note.ended, self._all & ~self.note.view.lost
        margin = 2 * remaining.bit_count() - electors.bit_count()
        return margin > 0 or (margin == 0 and bool(remaining & electors & -electors))

    def decide(self) -> Verdict | None:
        """The round's verdict, once there is one. The next round then begins."""
        own = self.note
        notes = (note for rank, note in self._heard.items() if not own.view.lost >> rank & 1)
        if self.excluded_by is not None:
            return None
        verdict = next((note.decided for note in notes if note.round > own.round), None)
        if verdict is None:
            if not self.has_quorum() or own.agreed | own.view.lost != self._all:
                return None
            verdict = own.view
        self.note = Note(own.round + 1, Verdict(verdict.lost), verdict, own.ended & verdict.lost)
        return verdict
