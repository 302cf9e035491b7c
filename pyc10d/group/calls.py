"""From a collective's arguments to a checked call of the core. Nothing is sent here."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pyc10d._native import NOTHING, Call, Operand, Side
from pyc10d.group import arguments
from pyc10d.reduce_op import ReduceOp


class Seat(NamedTuple):
    """A rank's place in a group."""

    rank: int
    size: int


def _listed(name: str, tensors: object, seat: Seat, is_written: bool) -> Side:
    operands = [Operand(each, is_written) for each in arguments.sequence(name, tensors, seat.size)]
    return Side(operands, [operand.count for operand in operands])


def _check_own_piece(name: str, pieces: Side, own: Operand, seat: Seat) -> None:
    if (size := pieces.operands[seat.rank].view.size) != own.view.size:
        raise ValueError(
            f"{name}[{seat.rank}] is this rank's own piece, so it must have {own.view.size} "
            f"elements, not {size}"
        )


def _stacked(name: str, tensor: object, piece: Operand, seat: Seat, is_written: bool) -> Side:
    whole = Operand(tensor, is_written)
    if whole.view.size != piece.view.size * seat.size:
        raise ValueError(
            f"{name} must have {seat.size} pieces of {piece.view.size} elements, not "
            f"{whole.view.size} elements. For uneven pieces, use the call that takes a list."
        )
    return Side([whole], own_offset=seat.rank * piece.count)


def in_place(collective: str, tensor: object, is_written: bool, **options: Any) -> Call:
    operand = Operand(tensor, is_written)
    return Call(collective, operand.count, Side([operand]), **options)


def broadcast(seat: Seat, tensor: object, src: object, algorithm: object = "auto") -> Call:
    root = arguments.rank("src", src, seat.size)
    return in_place("broadcast", tensor, root != seat.rank, root=root, algorithm=algorithm)


def all_gather(seat: Seat, tensor_list: object, tensor: object, algorithm: object = "auto") -> Call:
    own, pieces = Operand(tensor, False), _listed("tensor_list", tensor_list, seat, True)
    _check_own_piece("tensor_list", pieces, own, seat)
    return Call("all_gather", own.count, pieces, Side([own]), rank=seat.rank, algorithm=algorithm)


def all_gather_single(
    seat: Seat, output: object, tensor: object, algorithm: object = "auto"
) -> Call:
    own = Operand(tensor, False)
    pieces = _stacked("output_tensor", output, own, seat, True)
    return Call("all_gather", own.count, pieces, Side([own]), rank=seat.rank, algorithm=algorithm)


def _root_pieces(
    name: str, tensors: object, own: Operand, seat: Seat, root: int, is_written: bool
) -> Side:
    if seat.rank != root:
        arguments.only_at_root(name, tensors)
        return NOTHING
    pieces = _listed(name, tensors, seat, is_written)
    _check_own_piece(name, pieces, own, seat)
    return pieces


def gather(seat: Seat, tensor: object, gather_list: object, dst: object) -> Call:
    own, root = Operand(tensor, False), arguments.rank("dst", dst, seat.size)
    pieces = _root_pieces("gather_list", gather_list, own, seat, root, True)
    return Call("gather", own.count, pieces, Side([own]), rank=seat.rank, root=root)


def scatter(seat: Seat, tensor: object, scatter_list: object, src: object) -> Call:
    own, root = Operand(tensor, True), arguments.rank("src", src, seat.size)
    pieces = _root_pieces("scatter_list", scatter_list, own, seat, root, False)
    return Call("scatter", own.count, Side([own]), pieces, rank=seat.rank, root=root)


def reduce_scatter_sides(
    seat: Seat, output: object, source: object, is_list: bool
) -> tuple[Operand, Side]:
    own = Operand(output, True)
    if not is_list:
        return own, _stacked("input", source, own, seat, False)
    pieces = _listed("input_list", source, seat, False)
    _check_own_piece("input_list", pieces, own, seat)
    return own, pieces


def reduce_scatter(seat: Seat, own: Operand, pieces: Side, op: ReduceOp, algorithm: object) -> Call:
    return Call(
        "reduce_scatter", own.count, Side([own]), pieces, rank=seat.rank, op=op, algorithm=algorithm
    )


def _exchange(seat: Seat, incoming: Side, outgoing: Side) -> Call:
    assert incoming.counts is not None and outgoing.counts is not None
    call = Call("all_to_all", 0, incoming, outgoing, rank=seat.rank)
    if (sent := outgoing.counts[seat.rank]) != (received := incoming.counts[seat.rank]):
        raise ValueError(
            f"rank {seat.rank} sends itself {sent} elements, but expects {received}; "
            "make its own piece equally long in the input and the output"
        )
    return call


def all_to_all(seat: Seat, outputs: object, inputs: object) -> Call:
    incoming = _listed("output_tensor_list", outputs, seat, True)
    return _exchange(seat, incoming, _listed("input_tensor_list", inputs, seat, False))


def _row_counts(name: str, splits: Any, rows: int, size: int) -> Sequence[int]:
    splits = splits.tolist() if hasattr(splits, "tolist") else splits
    if splits is None or len(arguments.sequence(f"{name}_split_sizes", splits)) == 0:
        if rows % size:
            raise ValueError(
                f"the {name}'s first axis, of length {rows}, does not divide among {size} ranks; "
                f"pass {name}_split_sizes"
            )
        return [rows // size] * size
    arguments.sequence(f"{name}_split_sizes", splits, size)
    counts = [arguments.integer(split, "a split size must be an integer") for split in splits]
    if min(counts) < 0 or sum(counts) != rows:
        raise ValueError(
            f"{name}_split_sizes must be 0 or more and add up to {rows}, the length of the "
            f"{name}'s first axis, but are {counts}"
        )
    return counts


def _split(name: str, tensor: object, splits: object, seat: Seat, is_written: bool) -> Side:
    whole = Operand(tensor, is_written)
    rows = len(whole.view) if whole.view.ndim else 1
    row = whole.count // max(rows, 1)
    return Side([whole], [row * count for count in _row_counts(name, splits, rows, seat.size)])


def all_to_all_single(
    seat: Seat,
    output: object,
    source: object,
    output_splits: object = None,
    input_splits: object = None,
) -> Call:
    incoming = _split("output", output, output_splits, seat, True)
    return _exchange(seat, incoming, _split("input", source, input_splits, seat, False))
