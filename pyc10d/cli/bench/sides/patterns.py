"""What takes more than one call of a library, written once for all of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pyc10d.cli.bench.cases import Array, Case
from pyc10d.cli.bench.catalog import ROOT
from pyc10d.cli.bench.sides import Binding, Call


def _wait_for_each(works: list[Any]) -> None:
    for work in works:
        work.wait()


class Transfers(NamedTuple):
    """A library's calls, which take a buffer and a peer. `buffer` makes one of an array."""

    send: Callable[[Any, int], object]
    recv: Callable[[Any, int], object]
    isend: Callable[[Any, int], Any]
    irecv: Callable[[Any, int], Any]
    buffer: Callable[[Array], Any] = lambda array: array
    wait_all: Callable[[list[Any]], object] = _wait_for_each


def _ping_pong(case: Case, peer: int, library: Transfers) -> Call:
    send, recv = library.send, library.recv
    source, output = library.buffer(case.input), library.buffer(case.output)
    if case.rank == ROOT:
        return lambda: (send(source, peer), recv(output, peer))
    return lambda: (recv(output, peer), send(source, peer))


def _stream(case: Case, peer: int, library: Transfers) -> Call:
    """The receiver acknowledges, since a send may end before its message has arrived."""
    is_sender, wait_all = case.rank == ROOT, library.wait_all
    start, end = (library.isend, library.recv) if is_sender else (library.irecv, library.send)
    whole = case.input if is_sender else case.output
    messages = list(map(library.buffer, np.split(whole, case.messages)))
    token = library.buffer(np.zeros(1, whole.dtype))
    return lambda: (wait_all([start(each, peer) for each in messages]), end(token, peer))


def transfer(case: Case, library: Transfers) -> Binding:
    if case.peer is None:
        return Binding(lambda: None, case.input, case.output)
    pattern = _ping_pong if case.collective.kind == "ping_pong" else _stream
    return Binding(pattern(case, case.peer, library), case.input, case.output)


def objects(case: Case, library: Any) -> Binding:
    """For a library with the calls of torch.distributed."""
    own = case.as_object()
    if case.collective.is_split:
        everyone: list[Any] = [None] * case.ranks
        return Binding(
            lambda: library.all_gather_object(everyone, own),
            case.input,
            case.output,
            lambda: case.take_objects(everyone),
        )
    box: list[Any] = [own if case.rank == ROOT else None]
    return Binding(
        lambda: library.broadcast_object_list(box, ROOT),
        case.input,
        case.output,
        lambda: None if case.rank == ROOT else case.take_objects(box),
    )
