"""Averages gradients, bucket by bucket, while the backward pass computes the rest."""

import itertools
import threading
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from pyc10d.errors import DistBackendError, MismatchError
from pyc10d.group.communicator import Communicator
from pyc10d.parallel import layout
from pyc10d.parallel.buckets import Bucket, give_up
from pyc10d.parallel.layout import Slot
from pyc10d.parallel.leaves import element_of
from pyc10d.tensor import Tensor, no_grad
from pyc10d.tensor.graph import Array


class Reducer:
    """Observes its parameters' backward passes; see `pyc10d.tensor.observers.Observer`.

    Buckets start in a fixed order, whatever order a rank's gradients come in. Each ends in a mark
    a parameter, which says whether this rank has a gradient for it; so one that no rank has used
    keeps a `.grad` of None, as in a single process, and that takes no further call.
    """

    def __init__(
        self,
        group: Communicator,
        parameters: Sequence[Tensor],
        name: str,
        bucket_bytes: float,
        wire: np.dtype[Any] | None,
    ) -> None:
        self.is_syncing = True
        self._group = group
        slots = [Slot(element_of(p.dtype), p.dtype.newbyteorder("="), p.shape) for p in parameters]
        # The last layer's gradients come first.
        order = range(len(slots))[::-1]
        runs = layout.runs(slots, order, bucket_bytes, wire is not None)
        self._members = [[parameters[index] for index in run] for run in runs]
        self._buckets = [
            Bucket(
                group,
                [*(slots[index] for index in run), slots[run[0]]._replace(shape=(len(run),))],
                layout.digest(f"{name}, bucket {number}"),
                wire,
            )
            for number, run in enumerate(runs)
        ]
        self._positions = {
            id(parameter): (number, position)
            for number, members in enumerate(self._members)
            for position, parameter in enumerate(members)
        }
        self._in_pass = threading.Lock()
        self._awaited: list[int] = []
        self._started = 0

    def begin(self, reached: Collection[Tensor]) -> bool:
        if not all(id(parameter) in self._positions for parameter in reached):
            raise RuntimeError(
                "a parameter needs a gradient now, but did not when its DataParallel was made; "
                "close() that and make a new one"
            )
        return self.is_syncing and self.open(reached)

    def open(self, reached: Collection[Tensor]) -> bool:
        if not self._in_pass.acquire(blocking=False):
            raise RuntimeError(
                "another backward pass is averaging these parameters' gradients; run one at a time"
            )
        try:
            for bucket in self._buckets[: self._started]:  # left by a pass that raised
                bucket.finish()
            self._started, self._awaited = 0, [len(members) for members in self._members]
            coming = set(map(id, reached))
            for parameter in itertools.chain.from_iterable(self._members):
                if id(parameter) not in coming:
                    self.take(parameter, None)
        except BaseException:
            self.abandon()
            raise
        return True

    def take(self, parameter: Tensor, gradient: Array | None) -> None:
        number, position = self._positions[id(parameter)]
        views, earlier = self._buckets[number].views, parameter.grad
        if gradient is None:
            views[position][...] = 0 if earlier is None else earlier.numpy()
        elif earlier is None:
            views[position][...] = gradient
        else:
            np.add(earlier.numpy(), gradient, out=views[position])
        views[-1][position] = gradient is not None or earlier is not None
        self._awaited[number] -= 1
        while self._started < len(self._buckets) and not self._awaited[self._started]:
            self._buckets[self._started].start(async_op=True)
            self._started += 1

    def end(self) -> None:
        try:
            for bucket, members in zip(self._buckets, self._members, strict=True):
                bucket.finish()
                self._store(bucket, members)
            self._started = 0
        except MismatchError as error:
            raise MismatchError(
                f"{error}\nAll ranks must make the same backward passes outside no_sync(). One "
                "whose loss depends on no parameter calls synchronize() instead.",
                error.ranks,
                group_survived=error.group_survived,
            ) from None
        finally:
            self._in_pass.release()

    @staticmethod
    def _store(bucket: Bucket, members: Sequence[Tensor]) -> None:
        *means, marks = bucket.views
        with no_grad():
            for parameter, mean, is_used in zip(members, means, marks.tolist(), strict=True):
                if parameter.grad is not None:
                    parameter.grad.copy_(mean)
                elif is_used and parameter.requires_grad:
                    parameter.grad = mean.copy()

    def abandon(self) -> None:
        self._in_pass.release()
        give_up(self._group)

    def run_out_of_memory(self) -> None:
        """Or this rank's next pass would pair with the others' present one."""
        if self.is_syncing:
            self._group.abort(DistBackendError, "it ran out of memory in a backward pass.")
