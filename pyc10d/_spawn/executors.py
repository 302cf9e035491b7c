"""Starts the ranks as tasks of an executor, one in each worker process."""

import collections
import concurrent.futures
import importlib
import os
import socket
import sys
import time
from typing import Any

from pyc10d._net import addresses, wire
from pyc10d._spawn import rank
from pyc10d._spawn.caller import Member
from pyc10d._spawn.messages import Ticket
from pyc10d._timeouts import backoff
from pyc10d.errors import DistBackendError, DistError, DistNetworkError
from pyc10d.rendezvous.server import Listeners

# For workers that exist but are busy or starting, unless the job has a timeout.
_FREE_WORKER_S = 60.0
# An executor of unknown size has too few workers if no further one comes for so long.
_NEXT_WORKER_S = 10.0
# Dask replaces a worker that has died.
_RESTART_S = 3.0

# By the executor's id, the job that is collecting its ranks. Two that did so at once could each get
# some of the workers, and wait for the rest until both gave up.
_gathering: dict[int, "Tasks"] = {}


def _too_few(size: int, what_there_is: str, remedy: str = "Add workers") -> DistBackendError:
    return DistBackendError(
        f"the executor has too few workers: {size} ranks must run at the same time, each in a "
        f"process of its own, but {what_there_is}. {remedy}, or lower nprocs."
    )


class _Executor:
    def __init__(self, executor: Any) -> None:
        self._executor, self.id = executor, id(executor)

    def has_room(self, size: int) -> bool:
        """False if that cannot be known. Raises if it has not."""
        if not isinstance(count := getattr(self._executor, "_max_workers", None), int):
            return False
        if count < size:
            raise _too_few(size, f"it has max_workers={count}", "Raise that")
        return True

    def submit(self, slot: int, ticket: Ticket) -> Any:
        return self._executor.submit(rank.serve, ticket)

    def move(self, slot: int) -> None:
        """The worker that got this slot's task is a rank already."""

    def cancel(self, future: Any) -> None:
        future.cancel()


class _Dask(_Executor):
    """Left alone, the scheduler would put several ranks on the threads of one worker."""

    def has_room(self, size: int) -> bool:
        if self._executor.asynchronous:
            raise ValueError("spawn blocks, so it needs a Dask Client with asynchronous=False")
        for _ in backoff(time.monotonic() + _RESTART_S, first_s=0.1, longest_s=0.5):
            if len(tasks := self._executor.processing()) >= size:
                self._size = size
                self._workers = sorted(tasks, key=lambda worker: (len(tasks[worker]), worker))
                return True
        remedy = f"Add workers and call client.wait_for_workers({size})"
        raise _too_few(size, f"the Dask cluster has {len(tasks)}", remedy)

    def submit(self, slot: int, ticket: Ticket) -> Any:
        key = f"pyc10d-rank-{os.urandom(16).hex()}"
        return self._executor.submit(rank.serve, ticket, key=key, workers=[self._workers[slot]])

    def move(self, slot: int) -> None:
        if len(self._workers) > self._size:
            spare = self._workers.pop(self._size)
            self._workers.append(self._workers[slot])
            self._workers[slot] = spare


class _Ray(_Executor):
    def __init__(self) -> None:
        try:
            super().__init__(importlib.import_module("ray"))
        except ModuleNotFoundError as problem:
            raise ModuleNotFoundError("executor='ray' needs Ray: pip install ray") from problem
        self._references: dict[Any, Any] = {}

    def has_room(self, size: int) -> bool:
        ray = self._executor
        if not ray.is_initialized():
            ray.init()  # as Ray's own calls do
        if (cpus := ray.cluster_resources().get("CPU", 0)) < size:
            raise _too_few(size, f"the Ray cluster has CPUs for {cpus:g}", "Add CPUs")
        self._remote = ray.remote(num_cpus=1, max_retries=0)(rank.serve)
        return True

    def submit(self, slot: int, ticket: Ticket) -> Any:
        reference = self._remote.remote(ticket)
        self._references[future := reference.future()] = reference
        return future

    def cancel(self, future: Any) -> None:
        self._executor.cancel(self._references[future])


def _adapt(executor: Any) -> _Executor:
    if isinstance(executor, str) and executor.strip().lower() == "ray":
        return _Ray()
    if isinstance(executor, type) or not callable(getattr(executor, "submit", None)):
        raise TypeError(
            "executor must be 'ray' or an object with a submit method, such as a Dask Client, "
            f"not {executor!r}"
        )
    if isinstance(executor, concurrent.futures.ThreadPoolExecutor):
        raise _runs_threads()
    is_dask = isinstance(executor, getattr(sys.modules.get("distributed"), "Client", ()))
    return _Dask(executor) if is_dask else _Executor(executor)


def _runs_threads() -> ValueError:
    return ValueError(
        "the executor runs its tasks in this process, but each rank needs a process of its own. "
        "Give it worker processes, or leave executor out."
    )


def _is_near(member: Member) -> bool:
    return member.connection.family == socket.AF_UNIX


def _host_of(member: Member) -> tuple[str, ...]:
    return () if _is_near(member) else (member.hello["ip"], member.hello["host"])


def _master_address(members: list[Member]) -> str:
    """Of the first one's host: the address that has been seen to work between hosts."""
    if _host_of(members[0]) == _host_of(members[-1]):
        return addresses.loopback()
    if _is_near(members[0]):
        return addresses.plain(members[-1].connection.getsockname()[0])
    return str(members[0].hello["ip"])


class Tasks:
    def __init__(self, executor: Any, size: int) -> None:
        self.key = os.urandom(32).hex()
        self._executor, self._size = _adapt(executor), size
        self._futures: list[Any] = []
        self._is_placed = False
        self._arrivals, self._last_arrival = 0, 0.0
        self._has_met_a_rank = False

    def start(self, listeners: Listeners) -> None:
        self._listeners = listeners

    def _submit_all(self) -> None:
        self._has_room = self._executor.has_room(self._size)
        for slot in range(self._size):
            self._futures.append(self._submit(slot))
        self._last_arrival = time.monotonic()

    def _submit(self, slot: int) -> Any:
        return self._executor.submit(slot, Ticket(self._listeners.address, self.key))

    def _submit_again(self, slot: int) -> None:
        try:
            answer = self._futures[slot].result()
        except DistError:
            raise
        except Exception as problem:
            raise DistBackendError(
                f"the executor could not start a rank: {problem!r}. Check that its workers are "
                "alive, and that they can import pyc10d."
            ) from problem
        if answer == rank.TAKEN:
            self._has_met_a_rank = True
            self._executor.move(slot)
        if answer == rank.FAR:
            self._listeners.open_to_other_hosts()
        self._futures[slot] = self._submit(slot)

    def check_arrivals(self, members: list[Member], has_deadline: bool) -> None:
        if _gathering.setdefault(self._executor.id, self) is not self:
            return
        if not self._futures:
            self._submit_all()
        if len(members) != self._arrivals:
            self._refuse_own_process(members)
            self._arrivals, self._last_arrival = len(members), time.monotonic()
        for slot, future in enumerate(self._futures):
            if future.done():
                self._submit_again(slot)
        waited_s = time.monotonic() - self._last_arrival
        is_short = members and not self._has_room and waited_s > _NEXT_WORKER_S
        if is_short or (waited_s > _FREE_WORKER_S and not has_deadline):
            found = f"only {len(members)} came, and no other for {waited_s:.0f} s"
            found += " (some tasks went to a process that has a rank)" * self._has_met_a_rank
            raise _too_few(self._size, found, "Add or free some workers")

    @staticmethod
    def _refuse_own_process(members: list[Member]) -> None:
        for member in filter(_is_near, members):
            if wire.peer_of(member.connection.fileno())[0] == os.getpid():
                raise _runs_threads()

    def place(self, members: list[Member]) -> list[tuple[Member, dict[str, str]]]:
        self._refuse_own_process(members)
        # The connections tell the rest. The futures stay, or Dask would take the workers for idle.
        self._is_placed = True
        self._end_turn()
        members = sorted(members, key=_host_of)
        if members[0].hello["port"] is None:
            raise DistNetworkError(
                f"every port is taken for {members[0].hello['label']}; widen PYC10D_PORT_RANGE"
            )
        common = {
            "PYC10D_JOB_ID": os.urandom(8).hex(),
            "PYC10D_JOB_KEY": self.key,
            "MASTER_ADDR": _master_address(members),
            "MASTER_PORT": members[0].hello["port"],
            "WORLD_SIZE": self._size,
        }
        hosts, placed = list(map(_host_of, members)), []
        local_sizes = collections.Counter(hosts)
        for number, (member, host) in enumerate(zip(members, hosts, strict=True)):
            variables = common | {
                "RANK": number,
                "LOCAL_RANK": number - hosts.index(host),
                "LOCAL_WORLD_SIZE": local_sizes[host],
            }
            placed.append((member, {name: str(value) for name, value in variables.items()}))
        return placed

    def describe_end(self, rank: int, is_connected: bool) -> str | None:
        return None if is_connected else "has died or is cut off; the executor's log may say why"

    def has_finished(self) -> bool:
        return True

    def _end_turn(self) -> None:
        if _gathering.get(self._executor.id) is self:
            del _gathering[self._executor.id]

    def close(self) -> None:
        self._end_turn()
        while self._futures:
            if not (future := self._futures.pop()).done() and not self._is_placed:
                self._executor.cancel(future)
