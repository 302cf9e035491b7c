"""Message sizes as people write them."""

import argparse
import re
from fractions import Fraction

_UNITS = {"G": 1 << 30, "M": 1 << 20, "K": 1 << 10, "": 1}
# No leading zeros, so that 1,024 is refused rather than read as the list of 1 and 24.
_SIZE = re.compile(r"((?:0|[1-9][0-9]{0,17})(?:\.[0-9]{1,9})?)\s*(?:([KMG])(?:I?B)?|B)?")


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip().upper())
    size = Fraction(match[1]) * _UNITS[match[2] or ""] if match else 0
    if size < 1 or (match and not match[2] and "." in text):
        raise argparse.ArgumentTypeError(f"expected a size such as 8, 64K or 1MiB, not {text!r}")
    return int(size)


def _parse_range(text: str) -> list[int]:
    first_text, last_text, *rest = text.split(":", 2)
    size, last = parse_size(first_text), parse_size(last_text)
    factor = rest[0].strip() if rest else "2"
    if size > last or not factor.isdecimal() or int(factor) < 2:
        raise argparse.ArgumentTypeError(
            f"expected SMALLEST:LARGEST, or with a factor of 2 or more as in 8:64M:4, not {text!r}"
        )
    sizes = []
    while size < last:
        sizes.append(size)
        size *= int(factor)
    return [*sizes, last]


def parse_sizes(text: str) -> list[int]:
    """Sizes and ranges, with commas between. A range includes both its ends."""
    return [
        size
        for part in text.strip(", ").split(",")
        for size in (_parse_range(part) if ":" in part else [parse_size(part)])
    ]


def format_size(size: int) -> str:
    """Exact: a size that no unit divides stays in bytes."""
    unit = next(unit for unit, factor in _UNITS.items() if size % factor == 0)
    return f"{size // _UNITS[unit]} {unit}iB" if unit and size else f"{size} B"
