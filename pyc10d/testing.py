"""Runs a pytest test on several ranks."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import pytest

from pyc10d._spawn import spawn
from pyc10d._timeouts import Timeout

__all__ = ["on_ranks"]


class _OutcomeError(Exception):
    """Carries a skip or an xfail, which is no Exception, from a rank to pytest."""

    outcome = reason = ""


def _run(rank: int, test: Callable[..., object], arguments: dict[str, Any]) -> None:
    if "rank" in inspect.signature(test).parameters:
        arguments["rank"] = rank
    try:
        test(**arguments)
    except (pytest.skip.Exception, pytest.xfail.Exception) as request:
        error = _OutcomeError()
        error.outcome = "skip" if isinstance(request, pytest.skip.Exception) else "xfail"
        error.reason = request.msg or ""
        raise error from None
    except pytest.fail.Exception as failure:
        raise AssertionError(failure.msg).with_traceback(failure.__traceback__) from None


@contextlib.contextmanager
def _sent_by_value(module_name: str) -> Iterator[None]:
    """A rank may be unable to import a test module, and would not get its rewritten asserts."""
    module = sys.modules.get(module_name)
    with contextlib.ExitStack() as undo:
        if module and module_name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def on_ranks(
    *world_sizes: int, timeout: Timeout | None = 60
) -> Callable[[Callable[..., object]], Callable[..., None]]:
    """Decorates a test, so that it runs on every rank of a new job, once for each world size.

    The test may take `rank` and `world_size`. Its other arguments are fixtures and parameters as
    usual, and each rank gets a copy of them. It fails, or is skipped, as soon as one rank is.

    Args:
        world_sizes: The number of ranks, or several such numbers.
        timeout: After this long the test fails, and shows where each rank was. None for no limit.

    Example:
        >>> @on_ranks(2, 3)
        ... def test_rank(rank, world_size):
        ...     assert pyc10d.get_rank() == rank < world_size
    """
    if not world_sizes or any(map(callable, world_sizes)):
        raise TypeError("on_ranks needs the number of ranks, as in @on_ranks(2)")

    def decorate(test: Callable[..., object]) -> Callable[..., None]:
        signature = inspect.signature(test)

        @functools.wraps(test)
        def on_all_ranks(*instance: object, world_size: int, **arguments: Any) -> None:
            __tracebackhide__ = True
            if "world_size" in signature.parameters:
                arguments["world_size"] = world_size
            bound = functools.partial(test, *instance)
            try:
                with _sent_by_value(test.__module__):
                    spawn(_run, world_size, (bound, arguments), timeout=timeout)
            except _OutcomeError as error:
                getattr(pytest, error.outcome)(error.reason)
            except Exception as error:
                raise error.with_traceback(None) from error.__cause__  # its text has the rank's

        kept = [
            parameter
            for name, parameter in signature.parameters.items()
            if name not in ("rank", "world_size")
        ]
        size = inspect.Parameter("world_size", inspect.Parameter.KEYWORD_ONLY)
        parameters = sorted([*kept, size], key=lambda parameter: parameter.kind)
        vars(on_all_ranks)["__signature__"] = signature.replace(parameters=parameters)
        pytest.mark.parametrize("world_size", world_sizes)(on_all_ranks)
        return on_all_ranks

    return decorate
