"""Numbers as the reports show them."""

import itertools
from collections.abc import Collection, Iterable


def spans(numbers: Iterable[int]) -> str:
    """As in 0-3,8."""
    parts = []
    for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        parts.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(parts)


def ranks(numbers: Collection[int]) -> str:
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {spans(numbers)}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def duration(nanoseconds: float) -> str:
    for unit, size in (("s", 1e9), ("ms", 1e6)):
        if nanoseconds >= size:
            return f"{nanoseconds / size:.1f} {unit}"
    return f"{nanoseconds / 1e3:.1f} us"
