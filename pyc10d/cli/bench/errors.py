"""How a benchmark goes wrong."""


class RefusalError(Exception):
    """What was asked for cannot be done. The message says why, and what to do instead."""


class UnsupportedError(Exception):
    """One library lacks one call. The others are timed without it."""


class WrongResultError(Exception):
    """Raised on every rank, whichever of them saw the result."""
