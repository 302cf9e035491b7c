"""The backend's part in `torch.distributed.shrink_group`.

Torch would put the shrunk backend in a group of its own making. On 2.13 that takes no backend in
Python, and C++ takes it for Gloo's class. It also dials the store, whose host may be the lost rank.
So for the length of that one call, this stands in for the function that makes the group.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from pyc10d.group import shrink
from pyc10d.group.process_group import ProcessGroup, communicator_of

_c10d: Any = dist.distributed_c10d


class _Shrunk(NamedTuple):
    inner: ProcessGroup
    global_ranks: list[int]


def _make_group(
    original: Callable[..., Any], shrunk: Any, ranks: list[int], old: Any, is_default: bool
) -> Any:
    from pyc10d.torch_backend.group import TorchGroup

    _c10d._create_shrunk_process_group = original
    if not isinstance(shrunk, _Shrunk):
        return original(shrunk, ranks, old, is_default)
    # Torch registers this list, but the survivors may have lost more ranks than it was told of.
    ranks[:] = range(shrunk.inner.size()) if is_default else shrunk.global_ranks
    name = old["new_group_name"]
    group = TorchGroup(shrunk.inner, _c10d.PrefixStore(f"{name}/", old["store"]))
    group._set_group_name(name)
    group._set_group_desc(
        "default:shrunk" if is_default else f"{old['original_group_name']}:shrunk"
    )
    return group


class Shrinkable:
    inner: ProcessGroup
    supports_shrinking = True

    def shrink(self, excluded: Sequence[int], flags: int = 0, options: object = None) -> _Shrunk:
        names = communicator_of(self.inner).names
        new = shrink.shrink_group(excluded, self.inner)
        _c10d._create_shrunk_process_group = functools.partial(
            _make_group, _c10d._create_shrunk_process_group
        )
        return _Shrunk(new, [names[rank] for rank in new.shrunk_from or ()])
