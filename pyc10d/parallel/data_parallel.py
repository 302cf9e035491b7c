"""Keeps the copies of a model on all ranks the same."""

import contextlib
import numbers
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from pyc10d._native import FOR_OBJECTS, counted
from pyc10d.errors import MismatchError
from pyc10d.group import descriptions, objects, world
from pyc10d.group.communicator import Communicator
from pyc10d.group.process_group import ProcessGroup, communicator_of
from pyc10d.parallel import layout, pytree, trees
from pyc10d.parallel.reducer import Reducer
from pyc10d.tensor import Tensor

# Tells apart the calls for two models of the same shapes.
_models_made: weakref.WeakKeyDictionary[ProcessGroup, int] = weakref.WeakKeyDictionary()


def _check_parameter(path: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{path} is a {type(value).__module__}.{type(value).__name__}, not a "
            "pyc10d.tensor.Tensor. Pass a list or dict of those; for plain arrays use average(), "
            "and for torch's its DistributedDataParallel."
        )
    if not value.is_leaf:
        raise ValueError(f"{path} is computed from other tensors; pass those instead")
    if not value.numpy().flags.writeable:
        raise ValueError(f"{path} is read-only; make it from a copy of its array")
    if value._observer is not None:
        raise ValueError(f"{path} belongs to another DataParallel; close() that first")


def _by_path(parameters: Any, bucket_cap_mb: Any, compression: object) -> dict[str, Tensor]:
    """Checks all the arguments."""
    layout.wire_dtype(compression)
    if not isinstance(bucket_cap_mb, numbers.Real):
        raise TypeError(f"bucket_cap_mb must be a number, not {bucket_cap_mb!r}")
    if not float(bucket_cap_mb) >= 0:
        raise ValueError(f"bucket_cap_mb must be at least 0, not {bucket_cap_mb}")
    if isinstance(parameters, Iterator | type({}.values())):
        parameters = list(parameters)
    values: list[Any] = []
    paths = pytree.leaf_paths(pytree.flatten(parameters, values), "parameters")
    for path, value in zip(paths, values, strict=True):
        _check_parameter(path, value)
    if not any(value.requires_grad for value in values):
        raise ValueError("no parameter needs a gradient; make them with requires_grad=True")
    return dict(zip(paths, values, strict=True))


def _describe(parameters: dict[str, Tensor]) -> dict[str, str]:
    first_paths = {id(parameters[path]): path for path in sorted(parameters, reverse=True)}
    return {
        path: f"{p.dtype.name}{list(p.shape)}{'' if p.requires_grad else ' without gradient'}"
        if first_paths[id(p)] == path
        else f"the same tensor as {first_paths[id(p)]}"
        for path, p in parameters.items()
    }


def _agree(group: Communicator, own: dict[str, str]) -> list[str]:
    """Raises on every rank if any differs, and else gives the keys in the first rank's order."""

    def explain(everyone: Sequence[dict[str, str]], odd: list[int]) -> MismatchError:
        first, other, names = everyone[0], everyone[odd[0]], group.names
        key = next(key for key in first | other if first.get(key) != other.get(key))
        return MismatchError(
            f"the ranks' models differ: {key} is {first.get(key, 'missing')} on rank {names[0]}, "
            f"but {other.get(key, 'missing')} on rank {names[odd[0]]}. Build the same model, with "
            "the same options, on every rank.",
            [names[rank] for rank in odd],
        )

    in_any_order, order = dict(sorted(own.items())), [list(own)]
    group.run(
        "all_gather",
        lambda call: descriptions.agree(group, call, in_any_order, explain),
        FOR_OBJECTS,
    )
    objects.broadcast(group, order, 0)
    return order[0]


class DataParallel:
    """Gives all ranks the first rank's parameters, and makes `backward()` average their gradients.

    Every rank of the group makes one. It stays in force until `close()`.

    Args:
        parameters: A pytree of tensors, best in the order of their use.
        group: The ranks that train together; by default all.
        bucket_cap_mb: Gradients are sent whenever they add up to this many MiB.
        compression: "float16" or "bfloat16" sends wider gradients in that dtype.

    Raises:
        TypeError: A parameter is not a `pyc10d.tensor.Tensor`.
        ValueError: A parameter is not a leaf, or none needs a gradient.
        MismatchError: The ranks' models or options differ. The message names the first difference.

    Example:
        On two ranks:

        >>> from pyc10d.parallel import DataParallel
        >>> from pyc10d.tensor import Tensor
        >>> weight = Tensor(np.ones(2), requires_grad=True)
        >>> parallel = DataParallel([weight])
        >>> (weight * pyc10d.get_rank()).sum().backward()
        >>> weight.grad
        Tensor([0.5, 0.5])
    """

    @counted("all_gather")
    def __init__(
        self,
        parameters: Any,
        group: ProcessGroup | None = None,
        *,
        bucket_cap_mb: float = 1,
        compression: str | None = None,
    ) -> None:
        group = world.resolve(group)
        by_path = _by_path(parameters, bucket_cap_mb, compression)
        options = {"bucket_cap_mb": str(float(bucket_cap_mb)), "compression": str(compression)}
        order = _agree(communicator_of(group), _describe(by_path) | options)
        self._parameters = list(
            {id(by_path[k]): by_path[k] for k in order if k in by_path}.values()
        )
        trees.broadcast(self._parameters, group=group)
        _models_made[group] = number = _models_made.get(group, 0) + 1
        self._reducer: Reducer | None = Reducer(
            communicator_of(group),
            [parameter for parameter in self._parameters if parameter.requires_grad],
            f"model {number}",
            bucket_cap_mb * 2**20,
            layout.wire_dtype(compression),
        )
        for parameter in self._parameters:
            parameter._observer = self._reducer

    def _open_reducer(self) -> Reducer:
        if self._reducer is None:
            raise RuntimeError("this DataParallel has been closed; make a new one")
        return self._reducer

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in here only add to `.grad`. The next one outside averages the total."""
        reducer = self._open_reducer()
        was_syncing, reducer.is_syncing = reducer.is_syncing, False
        try:
            yield
        finally:
            reducer.is_syncing = was_syncing

    def synchronize(self) -> None:
        """Averages `.grad` as it is now. To the other ranks this is a backward pass."""
        reducer = self._open_reducer()
        reducer.open(())
        reducer.end()

    def close(self) -> None:
        """Makes backward passes local again. It involves no other rank."""
        if self._reducer is not None:
            self._reducer = None
            for parameter in self._parameters:
                parameter._observer = None
