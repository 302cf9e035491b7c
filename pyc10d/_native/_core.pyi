from collections.abc import Callable
from typing import Any, NoReturn

ffi: Any
lib: Any

def configure(
    array_type: type,
    dtypes: tuple[int, ...],
    ops: tuple[object, ...],
    auto_name: str,
    raise_last_error: Callable[[], NoReturn],
    main_thread_id: int | None,
    /,
) -> None: ...
def report_stalls(report: Callable[[str], None], period_ns: int, /) -> None: ...
def raise_interruption() -> None: ...
def all_reduce(group: int | None, array: object, op: object, algorithm: object, /) -> bool: ...
def broadcast(group: int | None, array: object, root: object, algorithm: object, /) -> bool: ...
def barrier(group: int | None, /) -> bool: ...
