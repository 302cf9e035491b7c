"""A group of the core, and the work that it has in progress."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pyc10d._native._core import ffi, lib
from pyc10d._native.node import Node
from pyc10d._native.requests import COLLECTIVES, Call, Mail
from pyc10d._native.status import check, error_from, status_of
from pyc10d.errors import DistError


def nanoseconds(seconds: float | None) -> int:
    return 0 if seconds is None else max(1, int(seconds * 1e9))


def _address(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


class Handle:
    """Work of the core. Its owner keeps this, and the arrays, until it is done."""

    def __init__(
        self, group: "Group", start: Callable[[Any], int], request: Call | Mail | None
    ) -> None:
        # Starting is apart, so that not even Ctrl-C comes between it and keeping the arrays.
        self._group, self.request, self._place = group, request, ffi.new("pyc_work **")
        self._start = start

    def start(self) -> None:
        check(self._start(self._place))

    @property
    def has_started(self) -> bool:
        return bool(self._place[0])

    @property
    def address(self) -> int:
        return _address(self._place[0])

    def is_done(self) -> bool:
        return bool(lib.pyc_work_is_done(self._place[0]))

    def wait(self, timeout_s: float | None) -> None:
        check(lib.pyc_work_wait(self._place[0], nanoseconds(timeout_s)))

    def peer(self) -> int:
        return int(lib.pyc_work_peer(self._place[0]))

    def __del__(self, free: Any = lib.pyc_work_free) -> None:
        free(self._place[0])


class Board:
    """Tells one thread which watched works have ended."""

    def __init__(self) -> None:
        created = ffi.new("pyc_completion_queue **")
        check(lib.pyc_completion_queue_create(created))
        self._pointer = ffi.gc(created[0], lib.pyc_completion_queue_free)

    def watch(self, handle: Handle) -> None:
        lib.pyc_completion_queue_watch(self._pointer, handle._place[0])

    def take(self, timeout_s: float) -> int:
        """The address of a handle, or 0."""
        return _address(lib.pyc_completion_queue_take(self._pointer, nanoseconds(timeout_s)))


class Record(NamedTuple):
    """One of a group's latest calls; see pyc_record."""

    is_transfer: bool
    sequence: int
    digest: int
    history: int
    start_ns: int
    end_ns: int
    has_failed: bool
    text: str


class MemberState(NamedTuple):
    has_ended: bool
    is_unreachable: bool
    answered_at: float  # as time.monotonic()
    note: bytes


class GroupOptions(NamedTuple):
    id: int
    members: Sequence[int]  # indices of the node's peers
    names: Sequence[int]  # their ranks in the default group
    timeout_s: float
    creation_timeout_s: float | None
    is_crowded: bool
    is_traced: bool


class Group:
    def __init__(self, node: Node, given: GroupOptions) -> None:
        self.options = given
        members, names = (ffi.new("int32_t[]", list(each)) for each in (given.members, given.names))
        options = ffi.new("pyc_group_options *")
        options.id, options.size = given.id, len(members)
        options.members, options.names = members, names
        options.timeout_ns = nanoseconds(given.timeout_s)
        options.creation_timeout_ns = nanoseconds(given.creation_timeout_s)
        options.crowded, options.is_traced = given.is_crowded, given.is_traced
        created = ffi.new("pyc_group **")
        check(lib.pyc_group_create(node.pointer, options, created))
        self.pointer = ffi.gc(created[0], lib.pyc_group_free)
        self.address, self._pid = _address(self.pointer), os.getpid()
        self.uses_shared_memory = bool(lib.pyc_group_uses_shared_memory(self.pointer))

    @property
    def is_owned(self) -> bool:
        """False in a forked child."""
        return self._pid == os.getpid()

    @property
    def is_interrupted_here(self) -> bool:
        return bool(lib.pyc_group_is_interrupted_here(self.pointer))

    def check_owner(self) -> None:
        if not self.is_owned:
            self.refuse("barrier")  # raises the core's own error

    def hurry(self, waited_s: float | None) -> None:
        lib.pyc_group_hurry(self.pointer, nanoseconds(waited_s))

    def stop_receiving(self) -> None:
        lib.pyc_group_stop_receiving(self.pointer)

    def close(self) -> None:
        check(lib.pyc_group_close(self.pointer))

    def abort(self, kind: type[DistError], reason: str) -> None:
        lib.pyc_group_abort(self.pointer, status_of(kind), reason.encode(errors="replace"))

    def refuse(self, collective: str) -> None:
        """Counts a call that failed its checks, so that ranks which went ahead with it are told."""
        check(lib.pyc_group_refuse(self.pointer, COLLECTIVES[collective]))

    def run(self, call: Call) -> None:
        call.load()
        check(lib.pyc_group_call(self.pointer, call.struct))
        call.store()

    def share_array(self, size_bytes: int, is_inherited: bool) -> Any:
        """A buffer that owns its memory, or None if the ranks cannot share any."""
        created, free = ffi.new("pyc_shared_array **"), lib.pyc_shared_array_free
        check(lib.pyc_group_share_array(self.pointer, size_bytes, created))
        if not (array := created[0]):
            return None
        if not is_inherited:
            lib.pyc_shared_array_leave_out_of_forks(array)
        data = ffi.gc(lib.pyc_shared_array_data(array), lambda _: free(array), size_bytes)
        return ffi.buffer(data, size_bytes)

    def transfer(self, mail: Mail) -> int:
        peer = ffi.new("int32_t *")
        check(lib.pyc_group_transfer(self.pointer, mail.struct, peer))
        mail.store()
        return int(peer[0])

    def records(self) -> list[Record]:
        records = ffi.new("pyc_record[]", lib.PYC_MAX_RECORDS)
        return [
            Record(
                each.is_transfer,
                each.sequence,
                each.digest,
                each.history,
                each.start_ns,
                each.end_ns,
                each.status != lib.PYC_OK,
                ffi.string(each.text).decode(errors="replace"),
            )
            for each in records[0 : lib.pyc_group_records(self.pointer, records)]
        ]

    def retire(self) -> Exception:
        """Returns the group's first failure."""
        failure = ffi.new("pyc_error *")
        check(lib.pyc_group_retire(self.pointer, failure))
        return error_from(failure)

    def post_note(self, ranks: Sequence[int], content: bytes) -> None:
        note = ffi.new("pyc_note *", [content])
        for rank in ranks:
            lib.pyc_group_post_note(self.pointer, rank, note)

    def ping(self, rank: int) -> None:
        lib.pyc_group_ping(self.pointer, rank)

    def member_state(self, rank: int) -> MemberState:
        state = ffi.new("pyc_member_state *")
        lib.pyc_group_member_state(self.pointer, rank, state)
        note = ffi.buffer(state.note.bytes)[:]
        return MemberState(state.has_ended, state.is_unreachable, state.answered_ns / 1e9, note)

    def handle_for(self, request: Call | Mail) -> Handle:
        start = lib.pyc_group_start_transfer
        if isinstance(request, Call):
            start = lib.pyc_group_start_call
            request.load()
        return Handle(self, functools.partial(start, self.pointer, request.struct), request)

    def finished_handle(self) -> Handle:
        """Holds a place on a board for something that ended in Python."""
        handle = Handle(self, lib.pyc_work_create_done, None)
        handle.start()
        return handle
