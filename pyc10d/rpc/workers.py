"""The workers of a job, and the errors that name them."""

from collections.abc import Sequence

from pyc10d.errors import DistTimeoutError, PeerLostError
from pyc10d.rpc.options import WorkerInfo


class Workers:
    def __init__(self, rank: int, names: Sequence[str], labels: Sequence[str]) -> None:
        self.rank, self._labels = rank, labels
        self.infos = [WorkerInfo(name, index) for index, name in enumerate(names)]

    def describe(self, rank: int) -> str:
        return f"worker {self.infos[rank].name!r} (rank {rank}, {self._labels[rank]})"

    def lost_error(self, rank: int) -> PeerLostError:
        return PeerLostError(
            f"{self.describe(rank)} has died or shut down. Its output may say why.", [rank]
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
            text.format(worker=self.describe(rank), function=called, seconds=timeout_s), [rank]
        )
