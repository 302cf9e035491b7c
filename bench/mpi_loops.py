"""Time communication-bound loops on pyc10d.MPI and on mpi4py, and the cost of the layer.

    mpirun -n 2 python bench/mpi_loops.py

Both libraries run in the same processes and take turns. A figure is the slowest rank's median turn,
in microseconds per pass of the loop. The layer's cost is that of a call less that of the native
call which does the same. It exits with status 1 if either target is missed.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI as REAL

import pyc10d
from pyc10d import MPI

TURNS, PASSES = 21, 400
LEAST_SPEEDUP, MOST_ADDED_US = 1.2, 0.5

Step = Callable[[], object]


def loops(mpi: Any) -> dict[str, Step]:
    comm, status = mpi.COMM_WORLD, mpi.Status()
    rank, size = comm.rank, comm.size
    left, right = (rank - 1) % size, (rank + 1) % size
    first, last, before, after = np.full((4, 128), float(rank))
    small, total = np.ones(4), np.zeros(4)
    counts = [8 + each for each in range(size)]
    own, gathered = np.full(counts[rank], float(rank)), np.zeros(sum(counts))
    task = {"id": 7, "name": "tile", "bounds": (0.0, 1.0)}

    def halo_by_sendrecv() -> None:
        comm.Sendrecv(last, right, 0, before, left, 0)
        comm.Sendrecv(first, left, 1, after, right, 1)

    def halo_by_requests() -> None:
        receives = [comm.Irecv(before, left, 0), comm.Irecv(after, right, 1)]
        mpi.Request.Waitall([*receives, comm.Isend(last, right, 0), comm.Isend(first, left, 1)])

    def tagged_objects() -> None:
        if rank == 0:
            comm.send(task, dest=right, tag=3)
        came = comm.recv(source=mpi.ANY_SOURCE, tag=mpi.ANY_TAG, status=status)
        if rank != 0:
            comm.send(came, dest=right, tag=status.Get_tag())

    steps: dict[str, Step] = {
        "halo, Sendrecv": halo_by_sendrecv,
        "halo, Isend and Irecv": halo_by_requests,
        "allreduce of a float": lambda: comm.allreduce(0.5),
        "Allreduce": lambda: comm.Allreduce(small, total),
        "Allgatherv": lambda: comm.Allgatherv(own, [gathered, counts]),
        "tagged objects": tagged_objects,
    }
    for step in steps.values():
        step()
        comm.Barrier()
    expected = np.repeat(np.arange(size), counts)
    if (before[0], after[0], total[0]) != (left, right, size) or any(gathered != expected):
        sys.exit(f"{mpi.__name__} gave a wrong result")
    return steps


def layers() -> dict[str, tuple[Step, Step]]:
    """Each call of the module, and the native one."""
    comm, rank, size = MPI.COMM_WORLD, pyc10d.get_rank(), pyc10d.get_world_size()
    left, right = (rank - 1) % size, (rank + 1) % size
    x, y, table = np.zeros(4), np.zeros(4), np.zeros(4 * size)
    rows, counts, double = np.split(table, size), [4] * size, MPI.DOUBLE
    return {
        "Allreduce": (lambda: comm.Allreduce(x, y), lambda: pyc10d.all_reduce(x)),
        "Bcast": (lambda: comm.Bcast([x, double], root=0), lambda: pyc10d.broadcast(x, 0)),
        "Allgatherv": (
            lambda: comm.Allgatherv(x, [table, counts, double]),
            lambda: pyc10d.all_gather(rows, x),
        ),
        "Iallreduce, Wait": (
            lambda: comm.Iallreduce(x, y).Wait(),
            lambda: pyc10d.all_reduce(x, async_op=True).wait(),
        ),
        "Sendrecv": (
            lambda: comm.Sendrecv(x, right, 0, y, left, 0),
            lambda: pyc10d.sendrecv(send_tensor=x, recv_tensor=y, dst=right, src=left),
        ),
    }


def compare(*steps: Step) -> list[float]:
    seconds: list[list[float]] = [[] for _ in steps]
    for _ in range(TURNS):
        for samples, step in zip(seconds, steps, strict=True):
            pyc10d.barrier()
            start = time.perf_counter()
            for _ in range(PASSES):
                step()
            samples.append(time.perf_counter() - start)
    medians = np.array([1e6 * statistics.median(samples) / PASSES for samples in seconds])
    pyc10d.all_reduce(medians, pyc10d.ReduceOp.MAX)
    return list(medians)


def show(name: str, *cells: str | float) -> None:
    if pyc10d.get_rank() == 0:
        texts = (f"{cell:>12}" if isinstance(cell, str) else f"{cell:12.2f}" for cell in cells)
        print(f"{name:24}{''.join(texts)}", flush=True)


def main() -> None:
    pyc10d.init_process_group()
    if REAL.COMM_WORLD.size != MPI.COMM_WORLD.size or MPI.COMM_WORLD.size < 2:
        sys.exit("start this with the mpirun of mpi4py's MPI, on at least 2 ranks")
    ours, theirs, speedups, added = loops(MPI), loops(REAL), [], []
    show("loop", "pyc10d.MPI", REAL.get_vendor()[0], "speed-up")
    for name in ours:
        own, other = compare(ours[name], theirs[name])
        speedups.append(other / own)
        show(name, own, other, speedups[-1])
    show("geometric mean", "", "", mean := statistics.geometric_mean(speedups))
    show("")
    show("call", "pyc10d.MPI", "native", "added")
    for name, pair in layers().items():
        layered, native = compare(*pair)
        added.append(layered - native)
        show(name, layered, native, added[-1])
    sys.exit(mean < LEAST_SPEEDUP or bool(max(added) > MOST_ADDED_US))


if __name__ == "__main__":
    main()
