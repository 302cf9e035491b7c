"""A group of the core, through cffi."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pyc10d._native._core import GroupHandle, ffi, lib
from pyc10d._native.calls import COLLECTIVES, NO_COLLECTIVE, Arguments
from pyc10d._native.context import Context
from pyc10d._native.request import Request, address_of, nanoseconds
from pyc10d._native.status import check, error_from, status_of
from pyc10d.errors import DistError

_INTERRUPTED = b"it was interrupted by a signal."
_OUT_OF_MEMORY = b"it ran out of memory in a call."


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


class SharedParts(NamedTuple):
    id: int  # equal on all ranks
    host: int
    memory: Any  # a buffer of that host's parts, which owns its mapping
    offset: int  # in it, of the address that was asked for


class GroupOptions(NamedTuple):
    id: int
    members: Sequence[int]  # indices of the context's peers
    names: Sequence[int]  # their ranks in the default group
    timeout_s: float
    creation_timeout_s: float | None
    is_oversubscribed: bool
    is_traced: bool
    keeps_going: bool = False


class Group(GroupHandle):
    """Making one is collective among its members.

    Attributes:
        names: By rank, its rank in the default group.
    """

    def __init__(self, context: Context, given: GroupOptions) -> None:
        self.pointer: Any = None
        try:
            self._create(context, given)
        except BaseException as error:
            if self.pointer is not None:
                if not isinstance(error, DistError):
                    lib.pyc_group_abort(self.pointer, *self._cause(error))
                lib.pyc_group_close(self.pointer)
            elif not isinstance(error, DistError):
                name = given.names[given.members.index(context.own_index)]
                lib.pyc_context_abandon_group(context.pointer, given.id, name, *self._cause(error))
            raise

    def _create(self, context: Context, given: GroupOptions) -> None:
        self.options, self._pid = given, os.getpid()
        self.rank, self.size = given.members.index(context.own_index), len(given.members)
        self.names = tuple(given.names)
        self.ranks_by_name = {name: rank for rank, name in enumerate(given.names)}
        members, names = (ffi.new("int32_t[]", list(each)) for each in (given.members, given.names))
        options = ffi.new("pyc_group_options *")
        options.id, options.size = given.id, len(members)
        options.members, options.names = members, names
        options.timeout_ns = nanoseconds(given.timeout_s)
        options.creation_timeout_ns = nanoseconds(given.creation_timeout_s)
        options.oversubscribed, options.is_traced = given.is_oversubscribed, given.is_traced
        options.keeps_going = given.keeps_going
        created, creation = ffi.new("pyc_group **"), Request(self)
        try:
            creation._start(lib.pyc_group_start_create, context.pointer, options, created)
        finally:
            if created[0]:
                self.pointer = created[0]
                self.address = address_of(self.pointer)  # the base class frees it
        creation._block(0)
        creation._raise_error()
        self.uses_shared_memory = bool(lib.pyc_group_uses_shared_memory(self.pointer))
        self.has_segment = bool(lib.pyc_group_has_segment(self.pointer))

    @property
    def is_owned(self) -> bool:
        """False in a forked child."""
        return self._pid == os.getpid()

    @property
    def is_interrupted_here(self) -> bool:
        return bool(lib.pyc_group_is_interrupted_here(self.pointer))

    def check_owner(self) -> None:
        check(lib.pyc_group_check_owner(self.pointer))

    def set_timeout(self, timeout_s: float) -> None:
        check(lib.pyc_group_set_timeout(self.pointer, nanoseconds(timeout_s)))
        self.options = self.options._replace(timeout_s=timeout_s)

    def stop_receiving(self) -> None:
        lib.pyc_group_stop_receiving(self.pointer)

    def close(self) -> None:
        check(lib.pyc_group_close(self.pointer))

    # ---- Calls that fail ----

    def abort(self, kind: type[DistError], reason: str) -> None:
        """Breaks the group on all ranks, and ends its calls."""
        lib.pyc_group_abort(self.pointer, status_of(kind), reason.encode(errors="replace"))

    def abandon(self, context: Context, subgroup_id: int, error: BaseException) -> None:
        """Breaks this group, and tells the ranks that wait for this one in a new subgroup."""
        cause = self._cause(error)
        lib.pyc_context_abandon_group(context.pointer, subgroup_id, self.names[self.rank], *cause)
        lib.pyc_group_abort(self.pointer, *cause)

    def refuse(self, collective: str) -> None:
        """Counts a call that this rank will not make, so that ranks which do are told."""
        lib.pyc_group_refuse(self.pointer, COLLECTIVES[collective])

    @staticmethod
    def _cause(error: BaseException) -> tuple[int, bytes]:
        if isinstance(error, MemoryError):
            return lib.PYC_ERROR_SYSTEM, _OUT_OF_MEMORY
        if isinstance(error, Exception):
            reason = f"it raised {type(error).__name__}: {error}"
            return lib.PYC_ERROR_PEER_LOST, reason.encode(errors="replace")
        return lib.PYC_ERROR_PEER_LOST, _INTERRUPTED

    @contextlib.contextmanager
    def counting(self, collective: str = "") -> Iterator[None]:
        """If the block fails before it has made a call, that counts as a refused `collective`.

        A lack of memory or an interruption breaks the group instead, wherever it comes.
        """
        mark = lib.pyc_group_mark(self.pointer)
        try:
            yield
        except BaseException as error:
            is_fatal = isinstance(error, MemoryError) or not isinstance(error, Exception)
            cause = self._cause(error) if is_fatal else (lib.PYC_ERROR_PEER_LOST, ffi.NULL)
            counts_as = COLLECTIVES.get(collective, NO_COLLECTIVE)
            lib.pyc_group_unwind(self.pointer, mark, counts_as, *cause)
            raise

    @property
    def has_single_copy(self) -> bool:
        return bool(lib.pyc_group_has_single_copy(self.pointer))

    # ---- Starting requests ----

    def check_arguments(self, arguments: Arguments) -> None:
        check(lib.pyc_group_check(self.pointer, arguments.struct))

    def submit(self, request: Request, arguments: Arguments, reservation: Request | None) -> None:
        request._held = arguments
        if any(operand.counts_changes for operand in arguments.operands):
            request._on_end = arguments.note_changes
        if reservation is not None:
            arguments.struct.reservation = reservation._place[0]
        request._start(lib.pyc_group_submit, self.pointer, arguments.struct)

    @staticmethod
    def pass_reservation(reservation: Request, thread: int) -> None:
        lib.pyc_reservation_pass(reservation._place[0], thread)

    def share_array(self, size_bytes: int, is_inherited: bool) -> Any:
        """A buffer that owns its memory, or None if the ranks cannot share any."""
        request, free = Request(self), lib.pyc_shared_array_free
        request._held = created = ffi.new("pyc_shared_array **")
        request._start(lib.pyc_group_start_share_array, self.pointer, size_bytes, ffi.NULL, created)
        request._block(0)
        request._raise_error()
        if not (array := created[0]):
            return None
        if not is_inherited:
            lib.pyc_shared_array_leave_out_of_forks(array)
        data = ffi.gc(lib.pyc_shared_array_data(array), lambda _: free(array), size_bytes)
        return ffi.buffer(data, size_bytes)

    def map_parts(self, address: int) -> SharedParts | None:
        """Of the shared array that holds the address, if there is one."""
        array = lib.pyc_group_find_shared_array(self.pointer, ffi.cast("void *", address))
        parts, unmap = ffi.new("pyc_shared_parts *"), lib.pyc_shared_parts_unmap
        if not (array and lib.pyc_shared_array_map_parts(array, parts)):
            return None
        memory = ffi.buffer(ffi.gc(parts.data, lambda _: unmap(parts)), parts.bytes)
        offset = address - address_of(lib.pyc_shared_array_data(array))
        return SharedParts(parts.id, parts.host, memory, parts.local_rank * parts.stride + offset)

    # ---- Traces, and agreeing on who is left ----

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

    def note_senders(self) -> list[int]:
        ranks = ffi.new("int32_t[]", lib.pyc_group_size(self.pointer))
        return list(ranks[0 : lib.pyc_group_note_senders(self.pointer, ranks)])

    def ping(self, rank: int) -> None:
        lib.pyc_group_ping(self.pointer, rank)

    def member_state(self, rank: int) -> MemberState:
        state = ffi.new("pyc_member_state *")
        lib.pyc_group_member_state(self.pointer, rank, state)
        note = ffi.buffer(state.note.bytes)[:]
        return MemberState(state.has_ended, state.is_unreachable, state.answered_ns / 1e9, note)
