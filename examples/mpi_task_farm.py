"""Counting primes on whichever rank is free: an mpi4py program with one import changed.

    pyc10d run -n 4 examples/mpi_task_farm.py

Rank 0 hands out ranges of numbers, and sends the next one to each worker that answers.
"""

import math
import sys

from pyc10d import MPI

TASKS = [range(start, start + 2000) for start in range(0, 60000, 2000)]
READY, RESULT, TASK, STOP = range(4)


def count_primes(numbers: range) -> int:
    return sum(n > 1 and all(n % d for d in range(2, math.isqrt(n) + 1)) for n in numbers)


def work(comm: MPI.Comm) -> None:
    status = MPI.Status()
    comm.send(None, dest=0, tag=READY)
    while True:
        numbers = comm.recv(source=0, tag=MPI.ANY_TAG, status=status)
        if status.Get_tag() == STOP:
            return
        comm.send((numbers.start, count_primes(numbers)), dest=0, tag=RESULT)


def hand_out(comm: MPI.Comm) -> dict[int, int]:
    status, tasks, workers, counts = MPI.Status(), list(TASKS), comm.size - 1, {}
    while workers:
        answer = comm.recv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG, status=status)
        if status.Get_tag() == RESULT:
            counts[answer[0]] = answer[1]
        if tasks:
            comm.send(tasks.pop(), dest=status.Get_source(), tag=TASK)
        else:
            comm.send(None, dest=status.Get_source(), tag=STOP)
            workers -= 1
    return counts


def main() -> None:
    comm = MPI.COMM_WORLD
    if comm.size < 2:
        sys.exit("a task farm needs at least 2 ranks")
    if comm.rank > 0:
        work(comm)
        return
    counts = hand_out(comm)
    print(f"{sum(counts.values())} primes below {TASKS[-1].stop}, from {len(counts)} tasks")
    print("by task:", [count for _, count in sorted(counts.items())])


if __name__ == "__main__":
    main()
