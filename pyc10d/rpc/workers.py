"""The workers of a job, and the errors that name them.

Inside RPC a worker's "rank" is its index in the context's peer table. Users know it by the id in
its WorkerInfo. The two differ only where workers join and leave: an index is never used again
there, so nothing that was meant for one process can reach its replacement.
"""

from collections.abc import Iterable

from pyc10d.errors import DistTimeoutError, PeerLostError
from pyc10d.rpc.options import WorkerInfo


class Workers:
    """One thread at a time changes it, and any may read it."""

    def __init__(self, rank: int, capacity: int, is_dynamic: bool) -> None:
        self.rank, self.capacity, self.is_dynamic = rank, capacity, is_dynamic
        self.infos: dict[int, WorkerInfo] = {}
        self._labels: dict[int, str] = {}
        self.ranks: dict[str | int, int] = {}  # by name and by id: the latest to have it
        self.present: set[int] = set()
        self.leaving: set[int] = set()  # these take no more calls

    def add(self, rank: int, info: WorkerInfo, label: str) -> None:
        self.infos[rank], self._labels[rank] = info, label
        for key in (info.name, info.id):
            self.ranks[key] = max(rank, self.ranks.get(key, rank))
        self.present.add(rank)

    def current(self) -> list[WorkerInfo]:
        infos = {rank: self.infos[rank] for rank in self.present.copy()}
        # A replacement may be heard of before the death that made room for it.
        latest = [i for rank, i in infos.items() if self.ranks[i.name] == self.ranks[i.id] == rank]
        return sorted(latest, key=lambda info: info.id)

    def info(self, rank: int) -> WorkerInfo:
        if rank not in self.infos:
            raise self.lost_error(rank)
        return self.infos[rank]

    def ids(self, ranks: Iterable[int]) -> list[int]:
        return sorted({self.infos[rank].id for rank in ranks if rank in self.infos})

    def describe(self, rank: int) -> str:
        if (info := self.infos.get(rank)) is None:
            return "a worker that this one has never met"
        return f"worker {info.name!r} (rank {info.id}, {self._labels[rank]})"

    def lost_error(self, rank: int) -> PeerLostError:
        return PeerLostError(
            f"{self.describe(rank)} has died or shut down. Its output may say why.",
            self.ids([rank]),
        )

    def timeout_error(self, rank: int, function: object, timeout_s: float) -> DistTimeoutError:
        """A function may word this itself, by a `_timeout_text` with {worker} and {seconds}."""
        text = getattr(function, "_timeout_text", None)
        if not isinstance(text, str):
            text = (
                "{worker} did not answer the call of {function} within {seconds:g} s. It may "
                "still run there. For slow functions, pass a longer timeout."
            )
        called = getattr(function, "__qualname__", function)
        return DistTimeoutError(
            text.format(worker=self.describe(rank), function=called, seconds=timeout_s),
            self.ids([rank]),
        )
