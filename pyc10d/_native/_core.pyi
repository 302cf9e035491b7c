from collections.abc import Callable
from typing import Any, NoReturn

ffi: Any
lib: Any
Request: Any

class GroupHandle:
    address: int
    names: tuple[int, ...]
    ranks_by_name: dict[int, int]

def entry(*parts: object) -> Any: ...
def configure_entries(
    process_group_type: type, method_type: type, numbers: dict[str, int], world: dict[str, Any], /
) -> None: ...
def configure_requests(
    work_type: type,
    raise_last_error: Callable[[], NoReturn],
    before_blocking: Callable[[], None],
    log_stall: Callable[[bytes], None],
    status_type: type,
    /,
) -> None: ...
def first_to_end(requests: tuple[Any, ...], timeout_ns: int, /) -> int: ...
def move_objects(
    address: int, collective: int, root: int, outgoing: list[list[Any]], /
) -> list[list[Any]]: ...
def pending_requests() -> list[Any]: ...
def learn_numpy(
    array_type: type,
    as_array: Callable[..., Any],
    dtypes: tuple[int, ...],
    ops: tuple[object, ...],
    factor_name: str,
    /,
) -> None: ...
def flatten_pytree(
    tree: object, array_type: type, /
) -> tuple[bytes, list[Any], list[int]] | None: ...
def copy_leaves(
    arrays: list[Any], indices: list[int], flat: object, item_size: int, into_flat: bool, /
) -> bool: ...
def learn_bfloat16(type_number: int, /) -> None: ...
def learn_torch(tensor_type: type, dtypes: dict[Any, int], /, *members: str) -> None: ...
def am_send(
    owner: object, peer: int, queue: int, kind: int, id: int, parts: list[Any], timeout_ns: int, /
) -> int: ...
def am_call(
    owner: object, peer: int, queue: int, kind: int, id: int, parts: list[Any], timeout_ns: int, /
) -> tuple[int, int, int, list[Any]] | int: ...
def am_take(
    owner: object, queue: int, timeout_ns: int, /
) -> tuple[int, int, int, list[Any]] | int: ...
def am_close(owner: object, timeout_ns: int, /) -> None: ...
def am_own(address: int, /) -> object: ...
def am_hand_over(owner: object, /) -> None: ...
