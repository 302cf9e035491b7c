"""Time pyc10d.rpc beside torch.distributed.rpc, or check that it leaks nothing.

    pyc10d run -n 2 bench/remote_calls.py
    pyc10d run -n 2 bench/remote_calls.py --leaks 1000000

The two libraries take turns in the same processes, and every result is checked.
"""

import argparse
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from longevity import ALLOWED_GROWTH_KIB, held

from pyc10d import autograd, rpc

TURNS, TURN_SECONDS, BURST = 7, 0.05, 500


def identity(value: Any) -> Any:
    return value


def require(condition: object) -> None:
    if not condition:
        sys.exit("a call gave a wrong result")


def workloads(library: Any, gradients: Any, torch: Any) -> dict[str, Callable[[], None]]:
    def there_and_back(value: Any) -> None:
        require(library.rpc_sync("server", identity, (value,))[-1] == value[-1])

    def burst() -> None:
        futures = [library.rpc_async("server", identity, (n,)) for n in range(BURST)]
        require(all(future.wait() == n for n, future in enumerate(futures)))

    leaf = torch.ones(16, requires_grad=True)

    def backward() -> None:
        with gradients.context() as context_id:
            square = library.rpc_sync("server", torch.square, (leaf,))
            gradients.backward(context_id, [square.sum()])
            require(gradients.get_gradients(context_id)[leaf][0] == 2)

    return {
        "rpc_sync": functools.partial(there_and_back, (1, 2)),
        "rpc_async, wait": lambda: require(library.rpc_async("server", identity, (1,)).wait()),
        f"{BURST} rpc_async": burst,
        "remote, to_here": lambda: require(library.remote("server", identity, (1,)).to_here()),
        "1 MiB both ways": functools.partial(there_and_back, torch.rand(2**18)),
        "64 MiB both ways": functools.partial(there_and_back, torch.rand(2**24)),
        "call, backward": backward,
    }


def one_turn(run: Callable[[], None]) -> float:
    run()
    start, calls = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < TURN_SECONDS or not calls:
        run()
        calls += 1
    return seconds / calls


def compare(name: str, rank: int) -> None:
    import torch
    import torch.distributed.autograd
    import torch.distributed.rpc

    rival: Any = torch.distributed.rpc
    for variable in ("TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo")
    rival.init_rpc(name, rank=rank, world_size=2)
    if rank == 0:
        print(f"{'microseconds':18}{'pyc10d':>10}{'torch':>10}{'ratio':>7}")
        ours = workloads(rpc, autograd, torch)
        theirs = workloads(rival, torch.distributed.autograd, torch)
        for title in ours:
            turns = [(one_turn(ours[title]), one_turn(theirs[title])) for _ in range(TURNS)]
            own, other = (1e6 * statistics.median(each) for each in zip(*turns, strict=True))
            print(f"{title:18}{own:10.0f}{other:10.0f}{other / own:7.1f}")
    rival.shutdown()


def check_for_leaks(calls: int) -> None:
    def measure_after(count: int) -> list[tuple[int, int, int]]:
        for _ in range(count // 100):
            references = [rpc.remote("server", identity, (n,)) for n in range(100)]
            require([reference.to_here() for reference in references] == list(range(100)))
        time.sleep(0.1)
        return [held(), rpc.rpc_sync("server", held)]

    before, after = measure_after(max(calls // 10, 20_000)), measure_after(calls)
    print(f"{calls} references: KiB, descriptors and threads went from {before} to {after}")
    if any(
        new[0] > old[0] + 2 * ALLOWED_GROWTH_KIB or new[1] > old[1]
        for old, new in zip(before, after, strict=True)
    ):
        sys.exit("that is a leak")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time RPC beside torch's, or look for leaks.")
    parser.add_argument("--leaks", type=int, metavar="COUNT", help="make and fetch this many RRefs")
    arguments = parser.parse_args()
    if os.environ.get("WORLD_SIZE") != "2":
        parser.error("start this with pyc10d run -n 2")
    rank = int(os.environ["RANK"])
    name = "server" if rank else "client"
    rpc.init_rpc(name)
    if arguments.leaks is None:
        compare(name, rank)
    elif rank == 0:
        check_for_leaks(arguments.leaks)
    rpc.shutdown()


if __name__ == "__main__":
    main()
