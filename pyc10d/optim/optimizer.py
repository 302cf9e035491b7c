"""What the optimizers of pyc10d's tensors share: groups, the step's loop and checkpoints."""

import copy
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from pyc10d.tensor import Tensor, enable_grad, no_grad
from pyc10d.tensor.graph import Array

Group = dict[str, Any]
State = dict[str, Any]

_FORMAT_VERSION = 1


def check_range(name: str, value: Any, below: float = math.inf) -> None:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= float(value) < below:
        limit = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"{name} must be at least 0 and {limit}, not {value}")


def refuse_if_set(**options: bool) -> None:
    for name, is_set in options.items():
        if is_set:
            raise ValueError(f"{name}=True needs torch's tensors and optimizers; leave it out")


def _in_order(values: Any) -> list[Any]:
    if isinstance(values, set | frozenset):
        raise TypeError("a set's order changes between runs, which spoils checkpoints; use a list")
    if isinstance(values, Tensor | Mapping) or not isinstance(values, Iterable):
        raise TypeError(
            f"params must be a list of tensors or of groups, not a {type(values).__name__}"
        )
    return list(values)


class Optimizer:
    """The base of `SGD`, `Adam` and `AdamW`. A subclass defines `update`."""

    def __init__(self, params: Iterable[Any], defaults: Mapping[str, Any]) -> None:
        self.defaults = dict(defaults)
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, State] = {}
        given = _in_order(params)
        if not given:
            raise ValueError("params is empty; an iterator may have been used up already")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def update(self, value: Array, gradient: Array, state: State, group: Group) -> Array:
        """What to subtract from one parameter. Of its arguments it may change only `state`."""
        raise NotImplementedError(f"{type(self).__name__} must define update()")

    def _check_options(self, group: Group) -> None:
        """Raises if an option is out of range."""

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Adds `param_group["params"]`. The other keys override the defaults for those."""
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise TypeError("a group must be a dict with its tensors under 'params'")
        given = param_group["params"]
        parameters = [given] if isinstance(given, Tensor) else _in_order(given)
        seen = set(self._parameters())
        for parameter in parameters:
            if not isinstance(parameter, Tensor):
                kind = type(parameter)
                raise TypeError(
                    f"{type(self).__name__} takes pyc10d.tensor.Tensor, not {kind.__module__}."
                    f"{kind.__name__}; wrap an array in one, and use torch.optim for torch's"
                )
            if not parameter.is_leaf:
                raise ValueError("a parameter must be a leaf; use detach().requires_grad_()")
            if parameter in seen:
                raise ValueError("a parameter is listed twice, and would take each step twice")
            seen.add(parameter)
        group = {**self.defaults, **param_group, "params": parameters}
        self._check_options(group)
        self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops every parameter's `.grad`, or fills it with zeros."""
        for parameter in self._parameters():
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.zero_()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters that have a `.grad`. Calls `closure` first, and returns that."""
        with enable_grad():
            loss = None if closure is None else closure()
        with no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if (gradient := parameter.grad) is not None:
                        state = self.state.setdefault(parameter, {})
                        parameter -= self.update(parameter.numpy(), gradient.numpy(), state, group)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """A copy of the options and the state. Parameters appear as their positions."""
        positions = {parameter: index for index, parameter in enumerate(self._parameters())}
        contents = {
            "version": _FORMAT_VERSION,
            "optimizer": type(self).__name__,
            "state": {
                positions[each]: self.state[each] for each in positions if each in self.state
            },
            "param_groups": [
                group | {"params": [positions[each] for each in group["params"]]}
                for group in self.param_groups
            ],
        }
        return copy.deepcopy(contents)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes a copy of what `state_dict()` gave. If it does not fit, nothing changes."""
        self._check_origin(state_dict)
        saved = copy.deepcopy(state_dict)
        ours, theirs = (
            [len(group["params"]) for group in groups]
            for groups in (self.param_groups, saved["param_groups"])
        )
        if ours != theirs:
            raise ValueError(
                f"the saved groups hold {theirs} parameters, but this optimizer's hold {ours}; "
                "build it with the same groups"
            )
        groups = [
            self.defaults | loaded | {"params": group["params"]}
            for group, loaded in zip(self.param_groups, saved["param_groups"], strict=True)
        ]
        for group in groups:
            self._check_options(group)
        self.state = {
            parameter: _fitted(saved["state"][index], index, parameter)
            for index, parameter in enumerate(self._parameters())
            if index in saved["state"]
        }
        self.param_groups = groups

    def _check_origin(self, saved: Any) -> None:
        keys = ("version", "optimizer", "state", "param_groups")
        if missing := [key for key in keys if not isinstance(saved, Mapping) or key not in saved]:
            raise ValueError(
                f"this has no {missing[0]!r}, so it is not from a pyc10d optimizer's state_dict()"
            )
        if saved["version"] != _FORMAT_VERSION:
            raise ValueError(
                f"the state is in format {saved['version']!r}, but this pyc10d reads format "
                f"{_FORMAT_VERSION}; load it with the release that saved it"
            )
        if saved["optimizer"] != type(self).__name__:
            raise ValueError(
                f"the state was saved by {saved['optimizer']}, so {type(self).__name__} cannot "
                "load it"
            )


def _fitted(state: State, index: int, parameter: Tensor) -> State:
    for name, value in state.items():
        if not isinstance(value, np.ndarray):
            continue
        if value.shape != parameter.shape:
            raise ValueError(
                f"parameter {index} has the shape {parameter.shape}, but its saved {name} has "
                f"{value.shape}; list the parameters in the order in which they were saved"
            )
        if value.dtype.kind == "f":
            state[name] = value.astype(parameter.dtype, copy=False)
    return state
