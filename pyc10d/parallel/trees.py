"""Collectives on whole pytrees of arrays."""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pyc10d._native import Array, counted, flatten_pytree
from pyc10d.errors import MismatchError
from pyc10d.group import addressing, world
from pyc10d.group.communicator import Communicator
from pyc10d.group.process_group import ProcessGroup, communicator_of
from pyc10d.parallel import buckets, layout, pytree, with_jax
from pyc10d.parallel.layout import Slot
from pyc10d.parallel.leaves import NUMBER_TYPES, Leaf, element_of, storage_of

Tree = TypeVar("Tree")

_BUCKET_BYTES = 1 << 20
# Two copies of more than this cost more than a call of its own. Calls cost least between ranks
# that share memory and have a CPU each.
_LARGEST_PACKED_BYTES = 128 << 10
_LARGEST_PACKED_BYTES_NEARBY = 16 << 10
_LAYOUTS_KEPT = 8
_PLANS_KEPT = 64
_LEAVES_SHOWN = 12
_AVERAGED = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
_AVERAGED_NUMBERS = frozenset(NUMBER_TYPES[True])


class _Buffers(NamedTuple):
    compare: Callable[[], object]
    buckets: list[buckets.Bucket]


class _NumberTree(NamedTuple):
    """A kind of tree of nothing but numbers, which are averaged straight in its buckets."""

    plan: "_Plan"
    key: tuple[bytes, None]
    buffers: _Buffers
    views: list[Array]  # each leaf's place in a bucket
    readers: list[Callable[[], Any]]
    calls: list[Callable[[], object]]


class _GroupState:
    """All ranks agree on all of this, so they keep the same buckets and make the same ones anew."""

    def __init__(self, group: ProcessGroup) -> None:
        core, peers = communicator_of(group), world.world_of(group).job.peers
        is_one_host = len({peers[member].host for member in core.options.members}) == 1
        is_nearby = is_one_host and core.uses_shared_memory and not core.options.is_oversubscribed
        self.largest_packed = _LARGEST_PACKED_BYTES_NEARBY if is_nearby else _LARGEST_PACKED_BYTES
        self.buffers: dict[tuple[bytes, int | None], _Buffers] = {}
        # Only leads to the buffers, so ranks need not agree on it.
        self.number_trees: dict[tuple[Any, ...], _NumberTree] = {}


_states: weakref.WeakKeyDictionary[ProcessGroup, _GroupState] = weakref.WeakKeyDictionary()


# Whether it is averaged, the compression, and the bytes of the largest array that is packed.
_Options = tuple[bool, str | None, int]
# A broadcast's `src` and `group_src`, or None for a mean.
_Source = tuple[int | None, int | None] | None
# By a leaf's index, what makes a number of its array.
_Numbers = dict[int, Callable[[Array], Any]]


class _Plan(NamedTuple):
    """How one kind of tree travels. Indices count the leaves in this rank's order."""

    slots: Sequence[Slot]
    paths: list[str]
    label: bytes
    wire: np.dtype[Any] | None
    packed: list[list[int]]
    alone: list[int]

    def describe(self) -> str:
        lines = sorted(f"  {p}: {s}" for p, s in zip(self.paths, self.slots, strict=True))
        if (hidden := len(lines) - _LEAVES_SHOWN) > 0:
            lines[_LEAVES_SHOWN:] = [f"  and {hidden} more"]
        return "\n".join(lines or ["  no arrays"])


@functools.lru_cache(maxsize=64)
def _plan(structure: pytree.Structure, slots: tuple[Slot, ...], options: _Options) -> _Plan:
    is_averaged, compression, largest_packed_bytes = options
    wire, paths = layout.wire_dtype(compression), pytree.leaf_paths(structure, "tree")
    for path, slot in zip(paths, slots, strict=True):
        if is_averaged and slot.element.name not in _AVERAGED:
            raise TypeError(
                f"{path} is of {slot.element.name}, which cannot hold a mean; convert it to "
                "floats, or leave it out"
            )
    order = sorted(range(len(slots)), key=paths.__getitem__)
    nodes = sorted(map(str, pytree.nodes(structure, "tree")))
    label = layout.digest(str((nodes, [str(slots[index]) for index in order], options)))

    def is_alone(index: int) -> bool:
        is_converted = wire is not None and slots[index].is_compressible
        return not is_converted and slots[index].nbytes > largest_packed_bytes

    small = [index for index in order if not is_alone(index)]
    packed = layout.runs(slots, small, _BUCKET_BYTES, wire is not None)
    return _Plan(slots, paths, label, wire, packed, list(filter(is_alone, order)))


_plans_by_signature: dict[tuple[Any, ...], _Plan] = {}


def _flatten(tree: object) -> tuple[bytes, list[Any], list[int]]:
    """A signature if the tree is plain, the leaves, and which of them are not their own array."""
    if (flattened := flatten_pytree(tree, np.ndarray)) is not None:
        _, values, odd_indices = flattened
        if not odd_indices or not any(pytree.is_record(values[index]) for index in odd_indices):
            return flattened
    values = []
    pytree.flatten(tree, values)
    return b"", values, [index for index, value in enumerate(values) if not _is_own_array(value)]


def _at_leaf(error: Exception, tree: object, index: int) -> Exception:
    kind = TypeError if isinstance(error, TypeError) else ValueError
    return kind(f"{pytree.leaf_paths(pytree.flatten(tree, []), 'tree')[index]}: {error}")


def _prepare(
    tree: object, signature: bytes, arrays: list[Any], odd_indices: list[int], options: _Options
) -> tuple[_Plan, _Numbers, dict[int, Leaf]]:
    """Puts an array in each leaf's place. Gives the plan, and by index the leaves so replaced."""
    is_averaged = options[0]
    number_types, numbers, leaves = NUMBER_TYPES[is_averaged], {}, {}
    details: list[object] = [signature, options]
    for index in odd_indices:
        value = arrays[index]
        kind = type(value)
        if (number := number_types.get(kind)) and (kind is not int or value.bit_length() < 64):
            arrays[index], numbers[index] = np.array(value, number[0]), number[1]
            details.append(kind)
            continue
        try:
            leaves[index] = leaf = Leaf(value, is_averaged)
        except (TypeError, ValueError) as error:
            raise _at_leaf(error, tree, index) from None
        arrays[index] = leaf.array
        details.append((leaf.element, leaf.array.dtype, leaf.array.shape))
    if (plan := _plans_by_signature.get(key := tuple(details))) is None:
        plan = _plan(pytree.flatten(tree, []), _slots(arrays, leaves), options)
        if len(_plans_by_signature) >= _PLANS_KEPT:
            _plans_by_signature.clear()
        if signature:
            _plans_by_signature[key] = plan
    return plan, numbers, leaves


def _slots(arrays: list[Array], leaves: dict[int, Leaf]) -> tuple[Slot, ...]:
    return tuple(
        Slot(leaves[index].element, array.dtype, array.shape)
        if index in leaves
        else _plain_slot(array.dtype, array.shape)
        for index, array in enumerate(arrays)
    )


def _is_own_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.flags.writeable and _is_plain(value.dtype)


@functools.lru_cache(maxsize=256)
def _is_plain(dtype: np.dtype[Any]) -> bool:
    return not dtype.hasobject and storage_of(dtype) == dtype


@functools.lru_cache(maxsize=4096)
def _plain_slot(dtype: np.dtype[Any], shape: tuple[int, ...]) -> Slot:
    return Slot(element_of(dtype), dtype, shape)


def _make_buffers(group: Communicator, plan: _Plan, root: int | None) -> _Buffers:
    return _Buffers(
        buckets.comparison(group, plan.label),
        [
            buckets.Bucket(group, [plan.slots[index] for index in run], plan.label, plan.wire, root)
            for run in plan.packed
        ],
    )


def _exchange(
    group: Communicator, state: _GroupState, plan: _Plan, arrays: list[Array], root: int | None
) -> None:
    kept, key = state.buffers, (plan.label, root)
    if (buffers := kept.pop(key, None)) is None:
        state.number_trees.clear()  # or they would keep the buffers that these displace
        buffers = _make_buffers(group, plan, root)
    # Only buckets carry the label, and a broadcast's root hears from nobody.
    if root is not None or not plan.packed:
        buffers.compare()
    is_root = root is not None and root == group.rank
    for number, run in enumerate(plan.packed):
        bucket = buffers.buckets[number]
        if is_root or root is None:
            bucket.load(arrays, run)
        bucket.start(False)
        bucket.finish()
        if not is_root:
            bucket.store(arrays, run)
    for index in plan.alone:
        element = plan.slots[index].element
        buckets.planned(group, arrays[index], element, element.label, root)()
    kept[key] = buffers
    if len(kept) > _LAYOUTS_KEPT:
        del kept[next(iter(kept))]


def _explained(error: MismatchError, plan: _Plan) -> MismatchError:
    return MismatchError(
        f"{error}\nAll ranks must pass trees of the same structure, keys, shapes and dtypes, "
        f"with the same options. This rank's is {plan.label.decode()}:\n{plan.describe()}",
        error.ranks,
        group_survived=error.group_survived,
    )


def _number_kind(tree: object, compression: object) -> tuple[tuple[Any, ...], Sequence[Any]]:
    """What tells apart trees of numbers, and the leaves. Both are empty for a tree with arrays."""
    if type(tree) in _AVERAGED_NUMBERS:
        return (type(tree), compression), (tree,)
    flattened = flatten_pytree(tree, np.ndarray)
    if flattened is None or len(flattened[2]) < len(flattened[1]):
        return (), ()
    return (flattened[0], compression, *map(type, flattened[1])), flattened[1]


def _note_number_tree(
    state: _GroupState, kind: tuple[Any, ...], plan: _Plan, numbers: _Numbers
) -> None:
    key = (plan.label, None)
    is_plain = kind and _AVERAGED_NUMBERS.issuperset(kind[2:])  # not so a dataclass of numbers
    if not is_plain or (buffers := state.buffers.get(key)) is None:
        return
    placed = {
        index: view
        for bucket, run in zip(buffers.buckets, plan.packed, strict=True)
        for index, view in zip(run, bucket.views, strict=True)
    }
    views = [placed[index] for index in numbers]
    readers: list[Any] = [functools.partial(numbers[index], placed[index]) for index in numbers]
    calls: list[Any] = [bucket.call for bucket in buffers.buckets]
    if len(state.number_trees) >= _PLANS_KEPT:
        state.number_trees.clear()
    state.number_trees[kind] = _NumberTree(plan, key, buffers, views, readers, calls)


def _average_numbers(group: ProcessGroup, state: _GroupState, tree: Any, compression: Any) -> Any:
    """Makes the same calls as `_exchange`. Gives None unless it knows this kind of tree."""
    kind, values = _number_kind(tree, compression)
    if (known := state.number_trees.get(kind)) is None:
        return None
    plan, key, buffers, views, readers, calls = known
    if state.buffers.get(key) is not buffers:
        return None
    del state.buffers[key]
    for index, value in enumerate(values):
        views[index][()] = value
    try:
        for call in calls:
            call()
    except MismatchError as error:
        raise _explained(error, plan) from None
    except BaseException:
        buckets.give_up(communicator_of(group))
        raise
    is_lone = values[0] is tree
    result = readers[0]() if is_lone else pytree.rebuild(tree, map(operator.call, readers))
    state.buffers[key] = buffers
    return result


def _state_of(group: ProcessGroup) -> _GroupState:
    if (state := _states.get(group)) is None:
        state = _states[group] = _GroupState(group)
    return state


def _exchange_or_give_up(
    group: ProcessGroup, state: _GroupState, plan: _Plan, arrays: list[Array], root: int | None
) -> None:
    try:
        _exchange(communicator_of(group), state, plan, arrays, root)
    except MismatchError as error:
        raise _explained(error, plan) from None
    except BaseException:
        buckets.give_up(communicator_of(group))
        raise


def _root(group: ProcessGroup, source: _Source) -> int | None:
    if source is None:
        return None
    return 0 if source[0] is source[1] is None else addressing.peer(group, "src", *source)


@counted("all_reduce")
def _run_staged(
    group: ProcessGroup | None,
    source: _Source,
    plan_for: Callable[[ProcessGroup], _Plan],
    arrays: list[Array],
) -> list[Array]:
    """The default group may have been replaced since the function was compiled."""
    group = addressing.member_of(group)
    stored = [array.view(storage_of(array.dtype)) for array in arrays]
    _exchange_or_give_up(group, _state_of(group), plan_for(group), stored, _root(group, source))
    return arrays


def _stage(group: ProcessGroup | None, tree: Any, source: _Source, compression: str | None) -> Any:
    """For a tree that JAX is tracing. Its exchange is the same, so other ranks need not be."""
    values: list[Any] = []
    structure, is_averaged, ways_back = pytree.flatten(tree, values), source is None, []
    for index, value in enumerate(values):
        try:
            values[index], way_back = with_jax.traceable(value, is_averaged)
        except (TypeError, ValueError) as error:
            raise _at_leaf(error, tree, index) from None
        ways_back.append(way_back)
    slots = tuple(Slot(element_of(x.dtype), storage_of(x.dtype), x.shape) for x in values)

    @functools.cache
    def plan_with(largest_packed: int) -> _Plan:
        return _plan(structure, slots, (is_averaged, compression, largest_packed))

    def plan_for(members: ProcessGroup) -> _Plan:
        return plan_with(_state_of(members).largest_packed)

    plan_for(addressing.member_of(group))  # here an error still has its own class
    results = with_jax.stage(functools.partial(_run_staged, group, source, plan_for), values)
    return pytree.rebuild(tree, map(operator.call, ways_back, results))


def _run(given: ProcessGroup | None, tree: Any, source: _Source, compression: str | None) -> Any:
    if (group := addressing.joined(given, stacklevel=4)) is None:
        return tree
    with_jax.await_staged_calls()
    state, root = _state_of(group), _root(group, source)
    if compression is not None:
        layout.wire_dtype(compression)
    may_be_known = root is None and state.number_trees
    if may_be_known and (means := _average_numbers(group, state, tree, compression)) is not None:
        return means
    options = (root is None, compression, state.largest_packed)
    signature, arrays, odd_indices = _flatten(tree)
    if odd_indices and with_jax.is_traced(arrays):
        return _stage(given, tree, source, compression)
    plan, numbers, leaves = _prepare(tree, signature, arrays, odd_indices, options)
    _exchange_or_give_up(group, state, plan, arrays, root)
    if root is None and numbers and len(numbers) == len(arrays):
        _note_number_tree(state, _number_kind(tree, compression)[0], plan, numbers)
    is_in_place = not numbers
    for index in numbers:
        arrays[index] = numbers[index](arrays[index])
    for index in leaves:
        arrays[index] = leaves[index].finish()
        is_in_place &= leaves[index].is_in_place
    return tree if is_in_place else pytree.rebuild(tree, iter(arrays))


@counted("all_reduce")
def average(
    tree: Tree, group: ProcessGroup | None = None, *, compression: str | None = None
) -> Tree:
    """The mean over all ranks of each array and number in a pytree.

    Its nodes are lists, tuples, dicts, dataclasses and whatever is registered with JAX.
    Writable arrays are updated in place. Immutable ones and numbers come back as new values, in
    new containers. It works inside `jax.jit`, but has no gradient.

    Args:
        tree: This rank's values, such as its gradients.
        group: The ranks that take part; by default all.
        compression: "float16" or "bfloat16" sends wider arrays in that dtype.

    Raises:
        TypeError: A leaf cannot be averaged. The message gives its path.
        MismatchError: The ranks differ in the tree's structure, shapes or dtypes.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        On two ranks:

        >>> from pyc10d.parallel import average
        >>> average({"loss": float(pyc10d.get_rank()), "gradient": np.ones(2)})
        {'loss': 0.5, 'gradient': array([1., 1.])}
    """
    result: Tree = _run(group, tree, None, compression)
    return result


@counted("all_reduce")
def broadcast(
    tree: Tree,
    src: int | None = None,
    group: ProcessGroup | None = None,
    *,
    group_src: int | None = None,
) -> Tree:
    """Gives every rank one rank's arrays and numbers, in a pytree.

    As in `average`, writable arrays are updated in place, and the rest come back as new values.

    Args:
        tree: Has the same structure, shapes and dtypes on every rank.
        src: The rank that sends; by default the group's first. Or pass `group_src`, its rank in
            `group`.
        group: The ranks that take part; by default all.

    Raises:
        TypeError: A leaf cannot be sent. The message gives its path.
        MismatchError: The ranks differ in `src`, or in the tree's structure, shapes or dtypes.
        DistError: A rank has died or is late. `help(pyc10d.DistError)` lists the kinds.

    Example:
        >>> from pyc10d.parallel import broadcast
        >>> rank = pyc10d.get_rank()
        >>> broadcast({"step": 100 + rank, "weights": np.full(2, rank)})
        {'step': 100, 'weights': array([0, 0])}
    """
    result: Tree = _run(group, tree, (src, group_src), None)
    return result
