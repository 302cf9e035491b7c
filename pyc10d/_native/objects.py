"""The core's collectives on pickled objects, each of which is a list of buffers."""

from typing import Any

from pyc10d._native import _core
from pyc10d._native._core import ffi, lib
from pyc10d._native.request import USES_CFFI_ALONE, Request


def _take(part: Any) -> Any:
    if part.count <= lib.PYC_OBJECT_HEAD_BYTES:
        return bytearray(ffi.buffer(part.data, part.count))
    data, part.data = part.data, ffi.NULL
    return ffi.buffer(ffi.gc(data, lib.pyc_python_free, part.count), part.count)


def _move_through_cffi(
    address: int, collective: int, root: int, outgoing: list[list[Any]], /
) -> list[list[Any]]:
    views = [[ffi.from_buffer(part) for part in parts] for parts in outgoing]
    tables = [ffi.new("pyc_part[]", [(view, len(view)) for view in each]) for each in views]
    objects = ffi.new("pyc_object[]", [(table, len(table)) for table in tables])
    request, group = Request(None), ffi.cast("pyc_group *", address)
    request._held, place = views, request._place
    try:
        request._start(lib.pyc_group_start_objects, group, collective, root, objects, len(objects))
        request._block(0)
        request._raise_error()
        incoming: list[list[Any]] = []
        while (each := lib.pyc_work_object(place[0], len(incoming))).parts:
            incoming.append([_take(part) for part in each.parts[0 : each.count]])
        return incoming
    finally:
        if place[0]:
            if not request.is_completed():  # a signal handler raised before the wait
                request._interrupt()
            lib.pyc_work_release_objects(place[0])


# Takes a group's address, the core's code for the collective, its root and the outgoing objects.
# Gives the incoming ones. The caller keeps the group alive.
move_objects = _move_through_cffi if USES_CFFI_ALONE else _core.move_objects
