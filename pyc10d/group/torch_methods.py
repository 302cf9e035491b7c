"""`ProcessGroup`'s calls as torch's class spells them: on lists, with options, giving a `Work`.

Some have names of their own. The others share a name with one of our methods, whose entry leaves
them to Python, as it does all arguments that it cannot read.
"""

import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

from pyc10d._native import CALLS, counted
from pyc10d.group import arguments, dispatch
from pyc10d.group.communicator import Communicator
from pyc10d.group.options import UNSET_TIMEOUT
from pyc10d.group.work import Work
from pyc10d.reduce_op import ReduceOp

Method = TypeVar("Method", bound=Callable[..., Any])
Tensors = Sequence[object]

_KEYWORDS = frozenset({"opts", "root", "timeout", "tensors", "output_tensors", "input_tensors"})


def _is_options(value: object) -> bool:
    """Ours or torch's."""
    return hasattr(type(value), "asyncOp")


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


def _lone(tensors: Any) -> Any:
    if not _is_list(tensors):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"expected a list of one, not of {len(tensors)}; make a call for each")
    return tensors[0]


def _blocks(tensors: Any) -> Any:
    """A block per rank, perhaps inside a list of one."""
    return _lone(tensors) if _is_list(tensors) and tensors and _is_list(tensors[0]) else tensors


def _read(rest: Sequence[Any], named: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """What follows the tensors: an options object, or `names` and a timeout as plain arguments."""
    options = rest[0] if rest else named.get("opts")
    if len(rest) + len(named) == 1 and _is_options(options):
        fields = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout", "async": "asyncOp"}
        wanted = {name: fields[name] for name in (*names, "timeout", "async")}
        if missing := [field for field in wanted.values() if not hasattr(options, field)]:
            raise TypeError(f"this call needs options with {missing[0]}, not {type(options)}")
        if getattr(options, "rootTensor", 0) != 0:
            raise ValueError("rootTensor must be 0, since a call takes one tensor per rank")
        return {name: getattr(options, field) for name, field in wanted.items()}
    names = (*names, "timeout")
    if len(rest) > len(names) or not named.keys() <= set(names[len(rest) :]):
        raise TypeError(f"after the tensors, pass either an options object or: {', '.join(names)}")
    return dict(zip(names, rest, strict=False)) | dict(named)


def _start_each(
    communicator: Communicator, name: str, pairs: Any, options: Mapping[str, Any], **more: Any
) -> Work:
    """A call for each output and input. One that fails takes the later ones along."""
    spec, op = CALLS[name], ReduceOp(options.get("op", ReduceOp.SUM))
    timeout = None if options.get("timeout") == UNSET_TIMEOUT else options.get("timeout")
    if timeout is not None and op.function is not None:
        raise ValueError("a call with a custom op has the group's timeout; use set_timeout()")
    given = {"op": op, "timeout": timeout, "async_op": True, spec.peer: options.get("root", 0)}
    for output, source in pairs[1:]:
        communicator.check(name, output, source, op=op)
    for output, source in pairs:
        given |= {spec.output: output, spec.input: source}
        given.pop("", None)  # the name of whatever the call lacks
        work: Work = dispatch.call(communicator, name, given | more)
    if not options.get("async", True):
        work.wait()
    return work


def _start(
    group: "TorchMethods", name: str, output: Any, input: Any, options: Any, **more: Any
) -> Work:
    return _start_each(group._communicator, name, [(output, input)], options, **more)


def _start_coalesced(
    group: "TorchMethods", name: str, outputs: Any, inputs: Any, options: Any
) -> Work:
    outputs, inputs = arguments.sequence("outputs", outputs), arguments.sequence("inputs", inputs)
    if not 0 < len(inputs) == len(outputs):
        raise ValueError(
            f"expected one or more inputs and an output for each, not {len(inputs)} and "
            f"{len(outputs)}"
        )
    work = _start_each(group._communicator, name, list(zip(outputs, inputs, strict=True)), options)
    work._output = [
        each for output in outputs for each in (output if _is_list(output) else [output])
    ]
    return work


class TorchMethods:
    """Each returns a `Work`. After the tensors comes an options object, or a timeout."""

    _communicator: Communicator

    @counted("all_reduce")
    def allreduce(self, *given: Any, **named: Any) -> Work:
        """torch's spelling of `all_reduce`: `([tensor], opts)` or `(tensor, op, timeout)`."""
        tensor, *rest = _positional(given, named, "tensor")
        return _start(self, "all_reduce", _lone(tensor), None, _read(rest, named, "op"))

    @counted("all_reduce")
    def allreduce_coalesced(self, tensors: Tensors, *rest: Any, **named: Any) -> Work:
        """torch's spelling of `all_reduce_coalesced`: `(tensors, opts)`."""
        return _start(self, "all_reduce_coalesced", tensors, None, _read(rest, named, "op"))

    @counted("all_gather")
    def allgather(self, *given: Any, **named: Any) -> Work:
        """torch's spelling of `all_gather`: `([blocks], [tensor], opts)` or `(blocks, tensor)`."""
        output, source, *rest = _positional(given, named, "output", "input")
        return _start(self, "all_gather", _blocks(output), _lone(source), _read(rest, named))

    @counted("all_gather")
    def allgather_coalesced(
        self, output_lists: Sequence[Tensors], input_list: Tensors, *rest: Any, **named: Any
    ) -> Work:
        """torch's spelling of `all_gather_coalesced`: `(output_lists, input_list, opts)`."""
        rows = arguments.sequence("output_lists", output_lists, self._communicator.size)
        if len({len(arguments.sequence("each output list", row)) for row in rows}) > 1:
            raise ValueError("each output list must have as many tensors as the input has")
        columns = [list(column) for column in zip(*rows, strict=True)]
        return _start_coalesced(self, "all_gather", columns, input_list, _read(rest, named))

    @counted("all_gather")
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, *rest: Any, **named: Any
    ) -> Work:
        """`all_gather_into_tensor` of each output and input: `(outputs, inputs, opts)`."""
        return _start_coalesced(self, "all_gather_into_tensor", outputs, inputs, _read(rest, named))

    @counted("reduce_scatter")
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, *rest: Any, **named: Any
    ) -> Work:
        """`reduce_scatter_tensor` of each output and input: `(outputs, inputs, opts)`."""
        options = _read(rest, named, "op")
        return _start_coalesced(self, "reduce_scatter_tensor", outputs, inputs, options)

    @counted("all_gather")
    def _allgather_base(self, *given: Any, **named: Any) -> Work:
        """Private in torch too, but long its only spelling of `all_gather_single`."""
        return _all_gather_single(self, *given, **named)

    @counted("reduce_scatter")
    def _reduce_scatter_base(self, *given: Any, **named: Any) -> Work:
        return _reduce_scatter_single(self, *given, **named)

    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    @counted("all_to_all")
    def alltoall(
        self, output_tensors: Tensors, input_tensors: Tensors, *rest: Any, **named: Any
    ) -> Work:
        """torch's spelling of `all_to_all`: `(output_tensors, input_tensors, opts)`."""
        return _start(self, "all_to_all", output_tensors, input_tensors, _read(rest, named))

    @counted("all_to_all")
    def alltoall_base(
        self,
        output: object,
        input: object,
        output_split_sizes: Sequence[int] | None,
        input_split_sizes: Sequence[int] | None,
        *rest: Any,
        **named: Any,
    ) -> Work:
        """torch's spelling of `all_to_all_single`, with options or a timeout after the sizes."""
        splits = {"output_split_sizes": output_split_sizes, "input_split_sizes": input_split_sizes}
        return _start(self, "all_to_all_single", output, input, _read(rest, named), **splits)

    @counted()
    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        """torch's spelling of `irecv` from anybody: `([tensor], tag)`."""
        return _recv(self, tensors, None, tag)


# ---- Those whose names our own methods have too ----


def _positional(given: Sequence[Any], named: dict[str, Any], *stems: str) -> list[Any]:
    """Takes the tensors out of `named`, where torch calls each STEM, STEM_tensor and the like."""
    found = list(given)
    for stem in stems[len(given) :]:
        if (name := next((each for each in named if each.startswith(stem)), None)) is None:
            raise TypeError(f"the call lacks its {stem} argument")
        found.append(named.pop(name))
    return found


def _broadcast(group: TorchMethods, *given: Any, **named: Any) -> Work:
    tensor, *rest = _positional(given, named, "tensor")
    return _start(group, "broadcast", _lone(tensor), None, _read(rest, named, "root"))


def _reduce(group: TorchMethods, *given: Any, **named: Any) -> Work:
    tensor, *rest = _positional(given, named, "tensor")
    return _start(group, "reduce", _lone(tensor), None, _read(rest, named, "root", "op"))


def _gather(group: TorchMethods, *given: Any, **named: Any) -> Work:
    output, source, *rest = _positional(given, named, "output", "input")
    options = _read(rest, named, "root")
    return _start(group, "gather", _blocks(output) or None, _lone(source), options)


def _scatter(group: TorchMethods, *given: Any, **named: Any) -> Work:
    output, source, *rest = _positional(given, named, "output", "input")
    options = _read(rest, named, "root")
    return _start(group, "scatter", _lone(output), _blocks(source) or None, options)


def _reduce_scatter(group: TorchMethods, *given: Any, **named: Any) -> Work:
    output, source, *rest = _positional(given, named, "output", "input")
    return _start(group, "reduce_scatter", _lone(output), _blocks(source), _read(rest, named, "op"))


def _reduce_scatter_single(group: TorchMethods, *given: Any, **named: Any) -> Work:
    output, source, *rest = _positional(given, named, "output", "input")
    return _start(group, "reduce_scatter_tensor", output, source, _read(rest, named, "op"))


def _all_gather_single(group: TorchMethods, *given: Any, **named: Any) -> Work:
    output, source, *rest = _positional(given, named, "output", "input")
    return _start(group, "all_gather_into_tensor", output, source, _read(rest, named))


def _barrier(group: TorchMethods, *rest: Any, **named: Any) -> Work:
    return _start(group, "barrier", None, None, _read(rest, named))


def _send(group: TorchMethods, tensors: Tensors, dstRank: int, tag: int = 0) -> Work:
    return _start(group, "isend", None, _lone(tensors), {"root": dstRank}, tag=tag)


def _recv(group: TorchMethods, tensors: Tensors, srcRank: int | None, tag: int = 0) -> Work:
    return _start(group, "irecv", _lone(tensors), None, {"root": srcRank}, tag=tag)


_BY_OUR_NAME: dict[str, Callable[..., Work]] = {
    "broadcast": _broadcast,
    "reduce": _reduce,
    "gather": _gather,
    "scatter": _scatter,
    "reduce_scatter": _reduce_scatter,
    "reduce_scatter_tensor": _reduce_scatter_single,
    "all_gather_into_tensor": _all_gather_single,
    "all_to_all_single": TorchMethods.alltoall_base,
    "barrier": _barrier,
    "send": _send,
    "recv": _recv,
}


def or_as_in_torch(method: Method) -> Method:
    """The method takes torch's arguments too, where they cannot be its own."""
    as_in_torch = _BY_OUR_NAME[method.__name__]
    own = method.__code__.co_varnames
    keywords = _KEYWORDS.difference(own)
    own_timeout_at = own.index("timeout") if "timeout" in own else None

    @functools.wraps(method)
    def either(self: TorchMethods, *given: Any, **named: Any) -> Any:
        is_torchs = not keywords.isdisjoint(named)
        if given and not is_torchs:
            first, last = given[0], given[-1]
            # A list of numbers was meant as an array, and our own error says so.
            is_wrapped = _is_list(first) and not (first and isinstance(first[0], numbers.Number))
            is_timeout = isinstance(last, timedelta) and len(given) != own_timeout_at
            is_torchs = is_wrapped or is_timeout or _is_options(last)
        return (as_in_torch if is_torchs else method)(self, *given, **named)

    return cast(Method, either)
