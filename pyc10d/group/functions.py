"""torch.distributed's functions. Each acts on `group`, or else on the default group.

Two Python calls would be a fifth of a small collective's time, so the commonest try the core first.
"""

from pyc10d._native import hot
from pyc10d.group import world
from pyc10d.group.process_group import ProcessGroup
from pyc10d.reduce_op import ReduceOp


def is_available() -> bool:
    """Always true; torch's programs ask."""
    return True


def is_initialized() -> bool:
    """Whether the default group exists."""
    return world.default is not None


def get_rank(group: ProcessGroup | None = None) -> int:
    """This process's rank in the group."""
    return world.resolve(group).rank()


def get_world_size(group: ProcessGroup | None = None) -> int:
    """The number of ranks in the group."""
    return world.resolve(group).size()


def all_reduce(
    tensor: object,
    op: ReduceOp = ReduceOp.SUM,
    group: ProcessGroup | None = None,
    *,
    algorithm: str = "auto",
) -> None:
    """Replaces the tensor, on every rank, with the reduction of all ranks' tensors."""
    group = world.default if group is None and world.default else world.resolve(group)
    if not hot.all_reduce(group._address, tensor, op, algorithm):
        group.all_reduce(tensor, op, algorithm=algorithm)


def broadcast(
    tensor: object,
    src: int | None = None,
    group: ProcessGroup | None = None,
    *,
    algorithm: str = "auto",
) -> None:
    """Copies rank `src`'s tensor into the tensor of every other rank."""
    group = world.default if group is None and world.default else world.resolve(group)
    if not hot.broadcast(group._address, tensor, src, algorithm):
        group.broadcast(tensor, src, algorithm=algorithm)


def barrier(group: ProcessGroup | None = None) -> None:
    """Returns once every rank has called it."""
    world.resolve(group).barrier()
