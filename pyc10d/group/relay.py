"""A thread that runs futures' callbacks, and is replaced when one of them blocks."""

import threading
from collections.abc import Callable

from pyc10d import futures

Step = Callable[[], object]


def start(name: str, next_step: Callable[[], Step | None]) -> None:
    """Runs steps until there is none. Only one thread at a time is ever inside `next_step`."""

    def run() -> None:
        is_replaced = False

        def replace() -> None:
            nonlocal is_replaced
            is_replaced, futures._thread.before_blocking = True, None
            start(name, next_step)

        while not is_replaced and (step := next_step()):
            futures._thread.before_blocking = replace
            step()
            futures._thread.before_blocking = step = None

    threading.Thread(target=run, name=name, daemon=True).start()


def before_blocking() -> None:
    if replace := getattr(futures._thread, "before_blocking", None):
        replace()
