"""Makes one of Python's allocations fail."""

import gc


def with_failing_allocation(call, n):
    """Makes the call with its n-th allocation failing, and says whether it made that many."""
    from _testcapi import remove_mem_hooks, set_nomemory

    probes = iter(range(n + 1))
    gc.disable()
    set_nomemory(n, n + 1)
    try:
        call()
        try:
            for _ in probes:
                object()
        except MemoryError:
            return False
        return True
    finally:
        remove_mem_hooks()
        gc.enable()
