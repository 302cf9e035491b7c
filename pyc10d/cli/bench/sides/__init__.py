"""The libraries that take turns, each called as its own users would call it.

Every call is wrapped in one lambda, whichever the library, so that all pay the same for it.
"""

from collections.abc import Callable
from dataclasses import dataclass

from pyc10d.cli.bench.cases import Array, Case
from pyc10d.cli.bench.errors import UnsupportedError

Call = Callable[[], object]


@dataclass(frozen=True)
class Binding:
    call: Call
    input: Array
    output: Array
    finish: Call = lambda: None
    """Completes the output after a turn's last call, untimed."""


@dataclass(frozen=True)
class Side:
    label: str
    library: str
    description: str
    barrier: Call
    bind: Callable[[Case], Binding]
    """Collective. Raises UnsupportedError on every rank or on none, as does the first call."""
    enter: Call = lambda: None
    """Runs before binding and before each turn."""
    refusal: type[Exception] = UnsupportedError
    """What the library raises for a call that it lacks."""
    transport: str | None = None
    algorithm: str | None = None
