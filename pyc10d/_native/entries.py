"""Makes entries, which stand in for the functions that call a group; see entry.c."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pyc10d._native import _core
from pyc10d._native._core import lib
from pyc10d._native.calls import CALLS, COLLECTIVES, NO_COLLECTIVE, CallSpec
from pyc10d._native.request import USES_CFFI_ALONE

Function = TypeVar("Function", bound=Callable[..., Any])

_ROLES = {
    "self": lib.PYC_ROLE_GROUP,
    "group": lib.PYC_ROLE_GROUP,
    "op": lib.PYC_ROLE_OP,
    "algorithm": lib.PYC_ROLE_ALGORITHM,
    "tag": lib.PYC_ROLE_TAG,
    "send_tag": lib.PYC_ROLE_TAG,
    "recv_tag": lib.PYC_ROLE_RECEIVE_TAG,
    "async_op": lib.PYC_ROLE_ASYNC,
    "output_split_sizes": lib.PYC_ROLE_OUTPUT_SPLITS,
    "input_split_sizes": lib.PYC_ROLE_INPUT_SPLITS,
}
_ROLES_FOR_ANY_CALL = _ROLES | {
    "name": lib.PYC_ROLE_NAME,
    "output": lib.PYC_ROLE_OUTPUT,
    "input": lib.PYC_ROLE_INPUT,
    "peer": lib.PYC_ROLE_PEER,
    "source": lib.PYC_ROLE_SOURCE,
    "flags": lib.PYC_ROLE_FLAGS,
    "intent": lib.PYC_ROLE_INTENT,
    "label": lib.PYC_ROLE_LABEL,
    "dtype": lib.PYC_ROLE_DTYPE,
    "reservation": lib.PYC_ROLE_RESERVATION,
}
# Gives the communicator of a function's argument, if there is one.
_find_group: list[Callable[[object], Any]] = []


def configure_entries(
    process_group_type: type, world: dict[str, Any], find_group: Callable[[object], Any]
) -> None:
    """`world` holds the default group under "default"."""
    numbers = {name: spec.number for name, spec in CALLS.items()}
    _core.configure_entries(process_group_type, types.MethodType, numbers, world)
    _find_group[:] = [find_group]


def _group_parameter(function: Any) -> str:
    names = inspect.signature(function).parameters
    return next((name for name in ("group", "parent_pg") if name in names), "self")


def _through_cffi(function: Any, collective: str) -> Any:
    names = list(inspect.signature(function).parameters)
    name = _group_parameter(function)

    @functools.wraps(function)
    def call(*given: Any, **named: Any) -> Any:
        group = _find_group[0]((dict(zip(names, given, strict=False)) | named).get(name))
        if group is None:
            return function(*given, **named)
        with group.counting(collective):
            return function(*given, **named)

    return call


def make_entry(
    function: Any, number: int, collective: str, roles: Mapping[str, int], *for_objects: object
) -> Any:
    if USES_CFFI_ALONE:
        return _through_cffi(function, collective)
    signature = inspect.signature(function)
    parameters = tuple(
        (
            name,
            roles.get(name, lib.PYC_ROLE_OTHER),
            *[each.default] * (each.default is not each.empty),
        )
        for name, each in signature.parameters.items()
    )
    positional = inspect.unwrap(function).__code__.co_argcount
    counts_as = COLLECTIVES.get(collective, NO_COLLECTIVE)
    made = _core.entry(function, number, counts_as, positional, parameters, *for_objects)
    made.__signature__ = signature
    made.__call__ = function  # where mock's autospec looks for the parameters
    return functools.update_wrapper(made, function)


def _roles_for(spec: CallSpec, function: Any) -> dict[str, int]:
    roles = _ROLES | {spec.output: lib.PYC_ROLE_OUTPUT, spec.input: lib.PYC_ROLE_INPUT}
    if "group" not in function.__code__.co_varnames:  # a method
        return roles | {spec.peer: lib.PYC_ROLE_PEER, spec.source: lib.PYC_ROLE_SOURCE}
    return roles | {
        spec.peer: lib.PYC_ROLE_GLOBAL_PEER,
        f"group_{spec.peer}": lib.PYC_ROLE_PEER,
        spec.source: lib.PYC_ROLE_GLOBAL_SOURCE,
        f"group_{spec.source}": lib.PYC_ROLE_SOURCE,
    }


def entry(function: Function) -> Function:
    """For a function or a method that is named after a row of the call table."""
    spec = CALLS[function.__name__]
    roles = _roles_for(spec, function)
    if function.__name__.endswith("_coalesced"):  # in the background, they return a future
        del roles["async_op"]
    made: Function = make_entry(function, spec.number, spec.collective, roles)
    return made


def entry_for_objects(
    row: str, convert: Callable[[Any], Any], label: bytes, flags: int = 0
) -> Callable[[Function], Function]:
    """For a transfer by that row. `convert` makes bytes of a send's `obj`, or else makes the
    function's result of the row's.
    """

    def decorate(function: Any) -> Any:
        roles = _roles_for(CALLS[row], function) | {"obj": lib.PYC_ROLE_INPUT}
        return make_entry(function, CALLS[row].number, "", roles, convert, flags, label)

    return decorate


def entry_for_any_call(method: Function) -> Function:
    """For a communicator's method that takes the row's name. Its callers count its failures."""
    made: Function = make_entry(method, -1, "", _ROLES_FOR_ANY_CALL)
    return made


def counted(collective: str = "") -> Callable[[Function], Function]:
    """For a function that has no fast path. If it fails, that counts as a refused `collective`."""

    def decorate(function: Any) -> Any:
        return make_entry(
            function, -1, collective, {_group_parameter(function): lib.PYC_ROLE_GROUP}
        )

    return decorate
