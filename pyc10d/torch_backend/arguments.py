"""The methods of torch's groups, and the other ways to spell their arguments."""

from typing import Any, NamedTuple

import torch

_c10d: Any = torch._C._distributed_c10d
_FIELDS = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout"}
_ONE, _TWO = ("tensor",), ("output", "input")


class Method(NamedTuple):
    """In its full form, a method takes its operands and then one more argument."""

    operands: tuple[str, ...]  # how their keywords begin
    last: type  # the class of its options, or int for a tag
    plain: tuple[str, ...] = ()  # what may stand for the options, before `timeout`
    is_listed: bool = False  # each operand comes in a list of one, which may be left out


METHODS = {
    "allreduce": Method(_ONE, _c10d.AllreduceOptions, ("op",), True),
    "allreduce_coalesced": Method(_ONE, _c10d.AllreduceCoalescedOptions, ("op",)),
    "reduce": Method(_ONE, _c10d.ReduceOptions, ("root", "op"), True),
    "reduce_scatter": Method(_TWO, _c10d.ReduceScatterOptions, ("op",), True),
    "reduce_scatter_single": Method(_TWO, _c10d.ReduceScatterOptions, ("op",)),
    "reduce_scatter_single_coalesced": Method(_TWO, _c10d.ReduceScatterOptions, ("op",)),
    "broadcast": Method(_ONE, _c10d.BroadcastOptions, ("root",), True),
    "allgather": Method(_TWO, _c10d.AllgatherOptions, (), True),
    "allgather_coalesced": Method(_TWO, _c10d.AllgatherOptions),
    "all_gather_single": Method(_TWO, _c10d.AllgatherOptions),
    "all_gather_single_coalesced": Method(_TWO, _c10d.AllgatherOptions),
    "gather": Method(_TWO, _c10d.GatherOptions, ("root",), True),
    "gather_single": Method(_TWO, _c10d.GatherOptions, ("root",)),
    "scatter": Method(_TWO, _c10d.ScatterOptions, ("root",), True),
    "alltoall": Method(_TWO, _c10d.AllToAllOptions),
    "all_to_all_single": Method((*_TWO, "output_split", "input_split"), _c10d.AllToAllOptions),
    "barrier": Method((), _c10d.BarrierOptions),
    "send": Method((*_ONE, "dst"), int),
    "recv": Method((*_ONE, "src"), int),
    "recv_anysource": Method(_ONE, int),
}


def _keyword_for(operand: str, named: dict[str, Any]) -> str:
    for name in named:
        if name.startswith(operand) and ("split" in name) == ("split" in operand):
            return name
    raise TypeError(f"the argument {operand!r} is missing")


def _last(method: Method, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
    is_tag = method.last is int
    whole = given[0] if given else named.get("opts")
    if len(given) + len(named) == 1 and hasattr(whole, "timeout") and not is_tag:
        return whole
    names = ("tag",) if is_tag else (*method.plain, "timeout")
    if len(given) > len(names) or not named.keys() <= set(names[len(given) :]):
        raise TypeError(f"after the tensors, pass either an options object or: {', '.join(names)}")
    plain = dict(zip(names, given, strict=False)) | named
    if is_tag:
        return plain.get("tag", 0)
    options = method.last()
    for name, value in plain.items():
        if value is not None:
            setattr(options, _FIELDS[name], value)
    return options


def in_full(method: Method, given: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
    count = len(method.operands)
    by_keyword = [named.pop(_keyword_for(each, named)) for each in method.operands[len(given) :]]
    operands = [*given[:count], *by_keyword]
    if method.is_listed and any(isinstance(each, torch.Tensor) for each in operands):
        operands = [[each] if isinstance(each, torch.Tensor) or each else [] for each in operands]
    return (*operands, _last(method, given[count:], named))


def tensors_in(given: Any) -> list[torch.Tensor]:
    if not isinstance(given, (list, tuple)):
        return [given] if isinstance(given, torch.Tensor) else []
    if len(given) == 1 and type(given[0]) is torch.Tensor:
        return [given[0]]
    return [tensor for each in given for tensor in tensors_in(each)]
