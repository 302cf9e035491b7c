"""What the installed torch offers."""

import functools
import re
import warnings

import torch

TESTED = ((2, 13), (2, 14))
_INSTALLED = tuple(int(part) for part in re.findall(r"\d+", torch.__version__)[:2])
IS_TESTED = _INSTALLED in TESTED
# Whether torch's Backend class can be subclassed in Python.
HAS_PYTHON_BACKEND = _INSTALLED >= (2, 14)


@functools.cache
def warn_if_untested() -> None:
    if not IS_TESTED:
        tested = " and ".join(f"{major}.{minor}" for major, minor in TESTED)
        warnings.warn(
            f"pyc10d is tested with torch {tested}, and this is {torch.__version__}. If a call "
            "fails, install a tested version with: pip install 'pyc10d[torch]'",
            stacklevel=1,
        )
