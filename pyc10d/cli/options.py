"""The kinds of value that several subcommands take."""

import argparse
import math

from pyc10d._net.settings import MAX_WORLD_SIZE


def rank_count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    if int(text) > MAX_WORLD_SIZE:
        raise argparse.ArgumentTypeError(f"{text} is past the limit of {MAX_WORLD_SIZE} ranks")
    return int(text)


def seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of seconds, 0 or more, not {text!r}")
    return seconds
