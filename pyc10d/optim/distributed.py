"""One optimizer on each worker that owns parameters, stepped together."""

import contextlib
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from pyc10d import _torch, autograd, rpc
from pyc10d.autograd.claims import run_claimed
from pyc10d.autograd.contexts import gradients_here
from pyc10d.futures import Future
from pyc10d.tensor import Tensor
from pyc10d.tensor.graph import Leaf


def _set_grad(parameter: Any, gradient: Any) -> None:
    if isinstance(parameter, Tensor) and isinstance(parameter._vertex, Leaf):
        parameter._vertex.grad = gradient  # the setter would wrap it in a new tensor
    else:
        parameter.grad = gradient


class _Shard:
    """The optimizer of one worker's parameters."""

    def __init__(
        self, make: Callable[..., Any], references: list[rpc.RRef[Any]], args: Any, kwargs: Any
    ) -> None:
        values = [reference.local_value() for reference in references]
        for value in values:
            if not (isinstance(value, Tensor) or _torch.is_tensor(value)):
                raise TypeError(
                    f"params_rref must refer to tensors, not to a {type(value).__name__}; "
                    "make one RRef for each parameter"
                )
        # Tied weights arrive once for each module that has them, but must take one step.
        self._parameters = list({id(value): value for value in values}.values())
        self._optimizer = make(list(self._parameters), *args, **kwargs)

    def step(self, context_id: int) -> bool:
        """Returns whether any parameter had a gradient."""
        # Other steps borrow `.grad` too, and so do backward passes on torch's tensors.
        return run_claimed(self._parameters, lambda: self._step(context_id))

    def _step(self, context_id: int) -> bool:
        with contextlib.ExitStack() as restoring:
            found = gradients_here(context_id)
            for parameter in self._parameters:
                restoring.callback(_set_grad, parameter, parameter.grad)
                gradient = found.get(parameter)
                # A copy, since some optimizers write to gradients.
                _set_grad(parameter, None if gradient is None else gradient.detach().clone())
            self._optimizer.step()
        return any(parameter in found for parameter in self._parameters)


def _make_shard(*arguments: Any) -> rpc.RRef[_Shard]:
    return rpc.RRef(_Shard(*arguments))


def _finish_all(futures: list[Future[Any]]) -> list[Any]:
    """Unlike wait_all it outlasts a failure, so that no step is still running afterwards."""
    for future in futures:
        with contextlib.suppress(Exception):
            future.wait()
    return [future.value() for future in futures]


class DistributedOptimizer:
    """Runs `optimizer_class(parameters, *args, **kwargs)` on each worker that owns parameters.

    Args:
        optimizer_class: One of `pyc10d.optim` for pyc10d's tensors, or one of torch's for torch's.
        params_rref: An `RRef` for each parameter, whether it lives here or elsewhere.
    """

    def __init__(
        self,
        optimizer_class: Callable[..., Any],
        params_rref: Iterable[rpc.RRef[Any]],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if not callable(optimizer_class):
            raise TypeError(f"optimizer_class must be a class such as SGD, not {optimizer_class!r}")
        if not isinstance(params_rref, Iterable):
            raise TypeError(
                f"params_rref must be a list of RRefs, not one {type(params_rref).__name__}"
            )
        by_owner: dict[int, list[rpc.RRef[Any]]] = {}
        for reference in params_rref:
            if not isinstance(reference, rpc.RRef):
                raise TypeError(
                    f"params_rref must hold RRefs, not a {type(reference).__name__}; "
                    "wrap a local parameter in rpc.RRef(parameter)"
                )
            by_owner.setdefault(reference.owner().id, []).append(reference)
        if not by_owner:
            raise ValueError("params_rref is empty; an iterator may have been used up already")
        self.remote_optimizers: list[rpc.RRef[_Shard]] = _finish_all(
            [
                rpc.rpc_async(owner, _make_shard, (optimizer_class, references, args, kwargs))
                for owner, references in by_owner.items()
            ]
        )

    def step(self, context_id: int) -> None:
        """Updates each parameter with its gradient in that context, and waits for every worker."""
        autograd.get_gradients(context_id)  # a stale id must raise, not step with no gradients
        steps = [shard.rpc_async().step(context_id) for shard in self.remote_optimizers]
        if not any(_finish_all(steps)):
            warnings.warn(
                f"no parameter has a gradient in autograd context {context_id}, so this step "
                "changed nothing. Run the forward pass and backward() inside the context's block.",
                stacklevel=2,
            )
