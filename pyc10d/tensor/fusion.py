"""Runs a chain of data-parallel nodes block by block, so that its temporaries stay in cache."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pyc10d.tensor.graph import Array, Node, Vertex

BLOCK_ELEMENTS = 1 << 15


def _can_be_cut(vertex: Vertex) -> bool:
    if not (isinstance(vertex, Node) and vertex.is_data_parallel):
        return False
    if any(each.shape != vertex.shape for _, each in vertex.edges):
        return False
    saved = dict(vertex.checked_saved())
    arrays = [*saved.pop("inputs", ()), *saved.values()]
    return all(
        np.ndim(x) == 0 or (x.shape == vertex.shape and x.flags.c_contiguous) for x in arrays
    )


def chain_from(node: Node, uses: Mapping[Vertex, int]) -> list[Node]:
    """It goes on while a node's gradient goes nowhere else, and nobody wants to see it whole."""
    chain = [node]
    if np.prod(node.shape) < 2 * BLOCK_ELEMENTS or not _can_be_cut(node):
        return chain
    while True:
        edges = chain[-1].edges
        after = edges[0][1]
        is_private = uses[after] == len(edges) and all(each is after for _, each in edges)
        if not (is_private and isinstance(after, Node) and not after.hooks and _can_be_cut(after)):
            return chain
        chain.append(after)


def _cut(value: Any, block: slice) -> Any:
    if isinstance(value, list):
        return [_cut(each, block) for each in value]
    return value.reshape(-1)[block] if np.ndim(value) else value


def run(chain: list[Node], gradient: Array) -> list[Array]:
    """The gradients for the edges of the last node."""
    last, flat = chain[-1], gradient.reshape(-1)
    results = [np.empty(last.shape, vertex.dtype) for _, vertex in last.edges]
    saved = [node.checked_saved() for node in chain]
    for start in range(0, flat.size, BLOCK_ELEMENTS):
        block = slice(start, start + BLOCK_ELEMENTS)
        parts = [flat[block]]
        for node, whole in zip(chain, saved, strict=True):
            cut = {name: _cut(value, block) for name, value in whole.items()}
            parts = node.gradients(sum(parts[1:], parts[0]), cut)
        for result, part in zip(results, parts, strict=True):
            result.reshape(-1)[block] = part
    return results
