"""The public functions, and the checks of their arguments."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from pyc10d import rpc
from pyc10d.autograd import contexts, passes
from pyc10d.autograd.kinds import LocalGraph, kind_of
from pyc10d.rpc import call_context
from pyc10d.rpc.failures import as_runtime_error


def is_available() -> bool:
    """Always true; torch's programs ask."""
    return True


@contextlib.contextmanager
def context() -> Iterator[int]:
    """Records the tensors that cross RPC in its block, and gives an id that all workers know.

    Leaving the block frees the record and the gradients on every worker.

    Raises:
        RuntimeError: RPC is not running, or this code is in a context already.

    Example:
        On the workers "worker0" and "worker1":

        >>> from pyc10d.tensor import Tensor
        >>> x = Tensor(np.ones(2), requires_grad=True)
        >>> with pyc10d.autograd.context() as context_id:
        ...     loss = pyc10d.rpc.rpc_sync("worker1", Tensor.sum, args=(x,))
        ...     pyc10d.autograd.backward(context_id, [loss])
    """
    if isinstance(outer := call_context.current.get(), contexts.Context) and outer.is_open:
        raise RuntimeError(
            f"this code already runs in autograd context {outer.id}, and contexts do not nest. "
            "Use that one, or open the new one in another thread."
        )
    registry = contexts.registry()
    opened = registry.open()
    try:
        call_context.switch(opened)
        yield opened.id
    finally:
        opened.is_open = False  # first, so that Ctrl-C here cannot keep the next one from opening
        if call_context.current.get() is opened:  # not if the collector is closing this generator
            call_context.switch(outer)
        registry.leave(opened)


def _kind_of_root(index: int, root: Any) -> type[LocalGraph]:
    if (kind := kind_of(root)) is None:
        raise TypeError(f"roots[{index}] must be a tensor, not {type(root).__name__}")
    if not root.requires_grad:
        raise RuntimeError(
            f"roots[{index}] has no gradient: it was not computed from a tensor with "
            "requires_grad=True, or was computed under no_grad()"
        )
    if root.numel() != 1:
        raise RuntimeError(
            f"roots[{index}] has the shape {tuple(root.shape)}, but a root must be a scalar; "
            "sum() it first"
        )
    if root.grad_fn is None:
        raise RuntimeError(f"roots[{index}] is a leaf; pass a loss that was computed from it")
    return kind


def backward(context_id: int, roots: Sequence[Any], retain_graph: bool = False) -> None:
    """Adds the gradients of the scalars `roots` to the context, on every worker that they reach.

    Args:
        context_id: What `context` gave, in whose block the forward pass ran.
        roots: Tensors of one element each, such as `[loss]`.
        retain_graph: Keep what the forward pass saved, for another backward pass.

    Raises:
        RuntimeError: A root is no scalar or has no gradient, the context has ended, or the pass
            failed on some worker.

    Example:
        On the workers "worker0" and "worker1":

        >>> from pyc10d.tensor import Tensor
        >>> x = Tensor(np.array([1.0, 2.0]), requires_grad=True)
        >>> with pyc10d.autograd.context() as context_id:
        ...     squares = pyc10d.rpc.rpc_sync("worker1", Tensor.mul, args=(x, x))
        ...     pyc10d.autograd.backward(context_id, [squares.sum()])
        ...     pyc10d.autograd.get_gradients(context_id)[x]
        Tensor([2., 4.])
    """
    if not isinstance(roots, (list, tuple)):
        raise TypeError(f"roots must be a list of tensors, not {type(roots).__name__}")
    found = contexts.registry().require(context_id)
    if not roots:
        raise RuntimeError("roots is empty; pass the loss, as in backward(context_id, [loss])")
    by_kind: dict[type[LocalGraph], list[Any]] = {}
    for index, root in enumerate(roots):
        by_kind.setdefault(_kind_of_root(index, root), []).append(root)
    outer = call_context.current.get()
    try:
        call_context.switch(None)  # the pass's own messages are no part of any graph
        for kind, own_roots in by_kind.items():
            passes.lead(found, kind, own_roots, bool(retain_graph))
    except RuntimeError:
        raise
    except Exception as error:
        raise as_runtime_error(error).with_traceback(error.__traceback__) from error.__cause__
    finally:
        call_context.switch(outer)


def get_gradients(context_id: int) -> dict[Any, Any]:
    """A dict from each of this worker's leaves that a backward pass reached to its gradient.

    Args:
        context_id: What `context` gave. For another worker's leaves, call this on that worker.

    Raises:
        RuntimeError: The context has ended, or has not reached this worker.

    Example:
        On the workers "worker0" and "worker1":

        >>> from pyc10d.tensor import Tensor
        >>> x = Tensor(np.ones(2), requires_grad=True)
        >>> with pyc10d.autograd.context() as context_id:
        ...     loss = pyc10d.rpc.rpc_sync("worker1", Tensor.sum, args=(3 * x,))
        ...     pyc10d.autograd.backward(context_id, [loss])
        ...     pyc10d.autograd.get_gradients(context_id)[x]
        Tensor([3., 3.])
    """
    return contexts.registry().require(context_id).gradients.copy()


def _backward_on_owner(reference: rpc.RRef[Any], context_id: int, retain_graph: bool) -> None:
    value = reference.local_value()
    if kind_of(value) is None:
        raise RuntimeError(f"backward() needs an RRef to a tensor, not to {type(value).__name__}")
    if context_id == -1:
        value.backward(retain_graph=retain_graph)
    else:
        backward(context_id, [value], retain_graph)


def backward_from(reference: rpc.RRef[Any], context_id: int, retain_graph: bool) -> None:
    """RRef.backward."""
    if reference.is_owner():
        _backward_on_owner(reference, context_id, retain_graph)
        return
    if context_id == -1:
        raise RuntimeError(
            f"the value is on {reference.owner_name()!r}, so backward() needs the id of an "
            "autograd context: rref.backward(context_id)"
        )
    outer = call_context.current.get()
    try:
        call_context.switch(contexts.registry().require(context_id))
        rpc.rpc_sync(reference.owner(), _backward_on_owner, (reference, context_id, retain_graph))
    finally:
        call_context.switch(outer)
