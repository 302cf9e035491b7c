"""Message sizes as people write them."""

import argparse
import re

_UNITS = {"G": 1 << 30, "M": 1 << 20, "K": 1 << 10, "": 1}


def parse_size(text: str) -> int:
    match = re.fullmatch(r"([1-9][0-9]*) ?([KMG]?)(I?B)?", text.strip().upper())
    if not match:
        raise argparse.ArgumentTypeError(f"expected a size such as 8, 64K or 16M, not {text!r}")
    return int(match[1]) * _UNITS[match[2]]


def format_size(size: int) -> str:
    unit = next(unit for unit, factor in _UNITS.items() if size % factor == 0)
    return f"{size // _UNITS[unit]} {unit}iB" if unit else f"{size} B"
