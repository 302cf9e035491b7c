"""Logs the calls that stall."""

import logging

from pyc10d._native import _core


def _log(text: str) -> None:
    logging.getLogger("pyc10d").warning("%s", text)


def log_stalls_after(seconds: float) -> None:
    """Zero for never."""
    _core.report_stalls(_log, int(min(seconds, 1e9) * 1e9))
