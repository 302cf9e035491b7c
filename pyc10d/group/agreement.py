"""How the survivors of a group agree on who is lost, with no leader. There is no I/O here.

Each rank keeps telling the others whom it has given up on, and gives up on whomever they have.
It decides once all that remain say the same as it does, and then tells them the decision. A rank
no longer listens to those that it has given up on, so all that remain reach one decision, whoever
dies in between. A decision needs half the ranks that have not certainly ended, so at most one side
of a partition reaches any.

Sets of ranks are integers, a bit a rank.
"""

import struct
from dataclasses import dataclass, replace

MAX_RANKS = 4096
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

    def encode(self) -> bytes:
        sets = (
            each.to_bytes(_SET_BYTES) for each in (self.view.lost, self.decided.lost, self.ended)
        )
        return _NOTE.pack(
            self.round, self.has_voted, self.view.has_failed, self.decided.has_failed, *sets
        )

    @staticmethod
    def decode(data: bytes) -> "Note":
        number, has_voted, has_failed, had_failed, *sets = _NOTE.unpack_from(data)
        lost, decided, ended = map(int.from_bytes, sets)
        return Note(
            number, Verdict(lost, has_failed), Verdict(decided, had_failed), ended, has_voted
        )


def ranks_in(ranks: int) -> list[int]:
    return [rank for rank in range(ranks.bit_length()) if ranks >> rank & 1]


class Agreement:
    """One rank's part in a series of rounds. `note` is what it should be telling the others."""

    def __init__(self, rank: int, size: int) -> None:
        self._own, self._all = 1 << rank, (1 << size) - 1
        self._heard: dict[int, Note] = {}
        self.note = Note(round=1, has_voted=True)
        self.excluded_by: int | None = None

    def remaining(self) -> list[int]:
        """The other ranks that have not been given up on."""
        return ranks_in(self._all & ~self.note.view.lost & ~self._own)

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
            ended=self.note.ended | (ranks if have_ended else 0),
        )

    def hear(self, rank: int, note: Note) -> None:
        if note.decided.lost & self._own:
            self.excluded_by = rank
        elif self.note.view.lost >> rank & 1:
            return
        elif note.round <= self.note.round and note.view.lost & self._own:
            self.give_up(1 << rank)
        else:
            self._heard[rank] = note
            if note.round == self.note.round:
                self.give_up(note.ended & ~self._own, have_ended=True)
                self.give_up(note.view.lost, has_failed=note.view.has_failed)

    def has_quorum(self) -> bool:
        """Exactly half will do if it holds the lowest rank."""
        electors, remaining = self._all & ~self.note.ended, self._all & ~self.note.view.lost
        margin = 2 * remaining.bit_count() - electors.bit_count()
        return margin > 0 or (margin == 0 and bool(remaining & electors & -electors))

    def decide(self) -> Verdict | None:
        """The round's verdict, once there is one. The next round then begins."""
        own, notes = self.note, [self._heard.get(rank, Note()) for rank in self.remaining()]
        if self.excluded_by is not None:
            return None
        verdict = next((note.decided for note in notes if note.round > own.round), None)
        if verdict is None:
            if not self.has_quorum() or any(
                (n.round, n.view, n.has_voted) != (own.round, own.view, True) for n in notes
            ):
                return None
            verdict = own.view
        self.note = Note(own.round + 1, Verdict(verdict.lost), verdict, own.ended & verdict.lost)
        return verdict
