"""The backend's part in `torch.distributed.shrink_group`.

Torch would put the shrunk backend in a group of its own making. On 2.13 that takes no backend in
Python, and C++ takes it for Gloo's class. It also dials the store, whose host may be the lost rank.
So for the length of that one call, this stands in for the function that makes the group.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from pyc10d.group import shrink
from pyc10d.group.process_group import ProcessGroup, communicator_of

_c10d: Any = dist.distributed_c10d


def _make_group(
    original: Callable[..., Any], shrunk: Any, ranks: list[int], old: Any, is_default: bool
) -> Any:
    from pyc10d.torch_backend.group import TorchGroup

    _c10d._create_shrunk_process_group = original
    if not isinstance(shrunk, ProcessGroup):
        return original(shrunk, ranks, old, is_default)
    # Torch registers this list, but the survivors may have lost more ranks than it was told of.
    ranks[:] = communicator_of(shrunk).names
    name = old["new_group_name"]
    group = TorchGroup(shrunk, _c10d.PrefixStore(f"{name}/", old["store"]))
    group._set_group_name(name)
    group._set_group_desc(
        "default:shrunk" if is_default else f"{old['original_group_name']}:shrunk"
    )
    return group


def _default_backend() -> object:
    try:
        return _c10d._get_default_group()._get_backend(torch.device("cpu"))
    except RuntimeError:  # it serves other devices only
        return None


class Shrinkable:
    inner: ProcessGroup
    supports_shrinking = True

    def shrink(
        self, excluded: Sequence[int], flags: int = 0, options: object = None
    ) -> ProcessGroup:
        # The names are torch's global ranks, which only a shrink of its default group changes.
        new = shrink.replace(self.inner, excluded, keeps_names=self is not _default_backend())
        _c10d._create_shrunk_process_group = functools.partial(
            _make_group, _c10d._create_shrunk_process_group
        )
        return new
