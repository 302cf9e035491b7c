"""Meeting through a board, which strangers may read and earlier jobs may have written on.

Rank 0 posts its invitation. A rank that cannot follow it posts a knock, and rank 0 answers every
knock by posting again, with a TCP port if the knock was sealed with the job's key. A stale
invitation leads nowhere and nobody answers for it, so ranks just wait for the next. Nothing has to
count restarts, on which the agents of one torchrun job can disagree.
"""

import contextlib
import hmac
import json
import os
import socket
import time
from typing import NamedTuple

from pyc10d._net import keys
from pyc10d._net.wire import Message
from pyc10d.errors import AuthenticationError, DistError
from pyc10d.rendezvous import entrance, invitation, meeting
from pyc10d.rendezvous.boards import Board
from pyc10d.rendezvous.meeting import Meeting
from pyc10d.rendezvous.star_guest import StarGuest
from pyc10d.rendezvous.star_host import StarHost

_INVITATION, _KNOCK = "invitation", "knock"
_RIVAL_S = 3.0


class _Note(NamedTuple):
    content: Message
    is_authentic: bool


class _SealedBoard:
    def __init__(self, board: Board, job_key: bytes) -> None:
        self.board, self.job_key = board, job_key

    def _seal(self, name: str, body: bytes) -> bytes:
        return hmac.digest(self.job_key, f"{name} ".encode() + body, "sha256").hex().encode()

    def post(self, name: str, content: Message) -> None:
        """No two posts are equal, so a reader can tell that the writer is alive."""
        body = json.dumps(content | {"post": os.urandom(8).hex()}).encode()
        self.board.write(name, self._seal(name, body) + b" " + body)

    def read(self, name: str) -> _Note | None:
        seal, _, body = self.board.read(name).partition(b" ")
        try:
            content = json.loads(body)
        except (ValueError, RecursionError):
            return None
        if not (isinstance(content, dict) and isinstance(content.get("id"), str)):
            return None
        return _Note(content, hmac.compare_digest(seal, self._seal(name, body)))


class _Poster:
    def __init__(self, notes: _SealedBoard, own: Message) -> None:
        self._notes, self._own = notes, own
        self._reception = invitation.Reception(notes.job_key, own["label"])
        self._id = self._reception.invitation["id"]
        self._answered: _Note | None = None

    def host(self, timeout_s: float) -> Meeting:
        reception, board = self._reception, self._notes.board
        try:
            self._notes.post(_INVITATION, reception.invitation)
        except BaseException:
            reception.doorway.close(keeping=set())
            raise
        try:
            return StarHost(
                board,
                reception.doorway,
                reception.key,
                self._own,
                timeout_s,
                time.monotonic() + timeout_s,
                self._attend,
            )
        finally:
            board.erase(_INVITATION)
            board.erase(_KNOCK)

    def _attend(self) -> None:
        posted = self._notes.read(_INVITATION)
        if posted and posted.is_authentic and posted.content["id"] != self._id:
            self._confront(posted.content)
        knock = self._notes.read(_KNOCK)
        is_new = knock and knock.content["id"] == self._id and knock != self._answered
        if knock and is_new:
            self._answered = knock
            if knock.is_authentic:
                self._reception.open_to_other_hosts()
            else:
                self._reception.doorway.denied += 1
        # An earlier job's rank 0 may have erased the invitation on its way out.
        if is_new or posted is None:
            self._notes.post(_INVITATION, self._reception.invitation)

    def _confront(self, rival: Message) -> None:
        """Visits the other rank 0, so that the ranks that went there are told too."""
        with contextlib.suppress(DistError):
            _Reader(self._notes).visit(self._own, _RIVAL_S).close()
        raise meeting.claimed_twice(0, rival["label"], self._own["label"])


class _Reader:
    def __init__(self, notes: _SealedBoard) -> None:
        self._notes = notes
        self._knocked_at: _Note | None = None

    def visit(self, own: Message, timeout_s: float) -> Meeting:
        deadline = time.monotonic() + timeout_s
        connection, key = entrance.keep_trying(
            lambda: self._enter(deadline), self._notes.board, deadline
        )
        return StarGuest(connection, key, own, timeout_s, deadline)

    def _enter(self, deadline: float) -> tuple[socket.socket, bytes]:
        note, job_key = self._notes.read(_INVITATION), self._notes.job_key
        if note is None:
            raise ConnectionError("it has left no address there")
        content = note.content
        if note.is_authentic and ("port" in content or invitation.is_near(content)):
            return invitation.enter(content, job_key, deadline), invitation.key_of(content, job_key)
        if note != self._knocked_at:
            is_answer = self._knocked_at and self._knocked_at.content["id"] == content["id"]
            if is_answer and not note.is_authentic:
                raise AuthenticationError(
                    f"rank 0 at {self._notes.board} has another key than this process, or "
                    f"belongs to another job. {keys.REMEDY}",
                    [0],
                )
            self._notes.post(_KNOCK, {"id": content["id"]})
            self._knocked_at = note
        elif (knock := self._notes.read(_KNOCK)) and knock.content["id"] != content["id"]:
            # A rank that had read an earlier job's invitation has written over this one's knock.
            self._notes.post(_KNOCK, {"id": content["id"]})
        raise ConnectionError("the entry there is an earlier job's")


def meet(board: Board, own: Message, timeout_s: float, key: bytes | None = None) -> Meeting:
    notes = _SealedBoard(board, key or keys.from_variable() or keys.from_user_file())
    if own["rank"] == 0:
        return _Poster(notes, own).host(timeout_s)
    return _Reader(notes).visit(own, timeout_s)
