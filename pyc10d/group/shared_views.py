"""Views of the other ranks' parts of a shared array.

Making them is collective, so that no rank gives back its part's pages while another may use them.
"""

from typing import Any

import numpy as np

from pyc10d.errors import DistError, MismatchError
from pyc10d.group import objects
from pyc10d.group.communicator import Communicator


def make(communicator: Communicator, array: object) -> list[Any]:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"expected an array from shared_empty, not {type(array).__name__}")
    if communicator.size == 1:
        return [array]
    parts = communicator.map_parts(array.ctypes.data)
    layouts: list[Any] = [None] * communicator.size
    own = parts and (parts.id, parts.host, array.shape, array.dtype, parts.offset, array.strides)
    objects.gather(communicator, "layouts", layouts, own, None)
    names = communicator.names
    if parts is None or None in layouts:
        ranks = [name for name, layout in zip(names, layouts, strict=True) if layout is None]
        raise DistError(
            f"the array of rank {ranks[0]} is not in this group's shared memory. It must come from "
            "the group's shared_empty, which shares memory only if every rank has memory and "
            "descriptors to spare.",
            ranks,
        )
    if odd := [names[rank] for rank, each in enumerate(layouts) if each[0] != layouts[0][0]]:
        raise MismatchError(
            f"ranks {names[0]} and {odd[0]} passed arrays from different calls of shared_empty. "
            "Pass what one call gave them.",
            sorted([names[0], odd[0]]),
        )
    views = [
        np.ndarray(shape, dtype, parts.memory, *place) if host == parts.host else None
        for _, host, shape, dtype, *place in layouts
    ]
    views[communicator.rank] = array
    return views
