"""einsum's equations: spelling one out, and the gradient of an operand."""

import re
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from pyc10d.tensor.graph import Array

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


def spelled_out(equation: str, shapes: Sequence[tuple[int, ...]]) -> tuple[list[str], str]:
    """The operands' terms and the result's, with one letter for each axis and no ellipsis."""
    if not isinstance(equation, str):
        raise TypeError("einsum takes an equation first, such as 'ij,jk->ik', then the operands")
    left, arrow, output = "".join(equation.split()).partition("->")
    terms = left.split(",")
    if not all(map(_TERM.fullmatch, [*terms, output])):
        raise ValueError(f"each term of {equation!r} must be letters, with at most one '...'")
    if len(terms) != len(shapes):
        raise ValueError(f"{equation!r} is for {len(terms)} operands, not {len(shapes)}")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    most = 0
    for index, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        count = max(len(shape) - len(term.replace("...", "")), 0)
        terms[index] = term.replace("...", spare[:count][::-1])  # they line up from the right
        most = max(most, count)
        if len(terms[index]) != len(shape):
            raise ValueError(f"{term!r} in {equation!r} does not fit the shape {shape}")
    if not arrow:
        output = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    output = output.replace("...", spare[:most][::-1])
    if len(set(output) & set("".join(terms))) < len(output):
        raise ValueError(f"each letter after '->' in {equation!r} must be an operand's, and once")
    return terms, output


def lengths(terms: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    """Of each letter's axes. One of length 1 is broadcast, but not within an operand."""
    found: dict[str, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for letter, length in zip(term, shape, strict=True):
            known = found.get(letter, 1)
            if length != shape[term.index(letter)] or (known != 1 and length not in (1, known)):
                raise ValueError(
                    f"the axes that are named {letter!r} in {','.join(terms)!r} must have one "
                    f"length, but the shapes are {list(shapes)}"
                )
            found[letter] = length if known == 1 else known
    return found


def contract(*arrays: Array, terms: Sequence[str], output: str) -> Any:
    return np.einsum(f"{','.join(terms)}->{output}", *arrays, optimize=len(arrays) > 1)


def of_operand(g: Array, s: Any) -> Array:
    terms, arrays = [*s.terms, s.output], [*s.inputs, g]
    own, shape = terms.pop(s.index), arrays.pop(s.index).shape
    letters = "".join(dict.fromkeys(own))
    shared = "".join(letter for letter in letters if letter in "".join(terms))
    # Along an axis that only this operand has, the gradient is the same throughout.
    part = np.expand_dims(
        contract(*arrays, terms=terms, output=shared),
        [axis for axis, letter in enumerate(letters) if letter not in shared],
    )
    if letters == own:
        return np.broadcast_to(part, shape)
    gradient = np.zeros(shape, part.dtype)
    np.einsum(f"{own}->{letters}", gradient)[...] = part  # a view of the diagonal
    return gradient
