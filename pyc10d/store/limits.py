"""How much a store takes, and how long it may keep a caller."""

MAX_KEY_BYTES = 16 << 10
MAX_VALUE_BYTES = 64 << 20
MAX_CALL_BYTES = 128 << 20
MAX_CALL_KEYS = 1 << 17
MAX_STORE_BYTES = 1 << 30
MAX_ENTRIES = 1 << 20
MAX_FILE_BYTES = 4 << 30

DEFAULT_TIMEOUT_S = 300.0
# A busy store gets this long past a call's timeout, so that a short timeout is not taken for its
# failure.
GRACE_S = 5.0


def check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(
            f"{what} of {size} bytes is past a store's limit of {limit}. Split it, or send bulk "
            "data through a collective."
        )
