"""The core's active messages between the peers of a context."""

import functools

from pyc10d._native import _core
from pyc10d._native._core import ffi, lib
from pyc10d._native.context import Context, Peer, peer_table
from pyc10d._native.status import check

REQUESTS: int = lib.PYC_AM_REQUESTS
REPLIES: int = lib.PYC_AM_REPLIES
LOST: int = lib.PYC_AM_LOST
TOO_LARGE: int = lib.PYC_AM_TOO_LARGE
MARKED: int = lib.PYC_AM_MARKED
KEEP_LAST: int = lib.PYC_AM_KEEP_LAST
RESET: int = lib.PYC_AM_RESET
FIRST_KIND: int = lib.PYC_AM_FIRST_KIND
PEER_LOST: int = lib.PYC_ERROR_PEER_LOST
SYSTEM: int = lib.PYC_ERROR_SYSTEM
TIMEOUT: int = lib.PYC_ERROR_TIMEOUT
FOREVER_NS = 1 << 61
call_without_gc = _core.call_without_gc


class ActiveMessages:
    """`send`, `call` and `take` are the entries of active_messages.c, with `_owner` bound."""

    def __init__(self, context: Context, shares_memory: bool) -> None:
        created = ffi.new("pyc_am **")
        check(lib.pyc_am_create(context.pointer, shares_memory, created))
        self._pointer = created[0]
        self._owner = owner = _core.am_own(int(ffi.cast("uintptr_t", self._pointer)))
        self.send = functools.partial(_core.am_send, owner)
        self.call = functools.partial(_core.am_call, owner)
        self.take = functools.partial(_core.am_take, owner)
        self.hand_over = functools.partial(_core.am_hand_over, owner)

    def add_peer(self, index: int, peer: Peer) -> None:
        """Into a free place of the context's table. Its loss is noticed from now on."""
        check(lib.pyc_am_add_peer(self._pointer, index, peer_table([peer])))

    def watch(self, peer: int) -> None:
        lib.pyc_am_watch(self._pointer, peer)

    def close(self, timeout_s: float) -> None:
        _core.am_close(self._owner, round(timeout_s * 1e9))
