"""Random calls whose results every rank can work out from the seed."""

import random
import time

import numpy as np

import pyc10d
from pyc10d._native import ALGORITHMS

_CALLS_A_LAP = 6
_COUNTS = (1, 3, 17, 250, 1000, 4099, 20_000, 70_001, 524_301)  # the last may take a single copy
_WEIGHTS = (3, 3, 3, 3, 3, 3, 2, 1, 0.25)
_REDUCTIONS = {"SUM": np.add, "MAX": np.maximum, "MIN": np.minimum}
# Small integers, whose sums are exact in any order. The period is prime, to show a wrong offset.
_PATTERN = np.resize(np.random.default_rng(0).integers(-999, 999, 10_007, "i2"), 7 * max(_COUNTS))
_PATTERNS = [_PATTERN.astype(dtype) for dtype in ("float32", "float64", "int32", "int64")]


class WrongResultError(Exception):
    pass


class _Call:
    """One call on one group. Each method starts its kind, and returns (works, got, expected)."""

    def __init__(self, seed, group):
        self._dice = dice = random.Random(seed)
        self._group, self._rank, self._size = group, group.rank(), group.size()
        self._names = pyc10d.get_process_group_ranks(group)
        self._count, self._pattern = dice.choices(_COUNTS, _WEIGHTS)[0], dice.choice(_PATTERNS)
        self._offsets = [dice.randrange(10_007) for _ in self._names]
        self._root, self._op = dice.randrange(self._size), dice.choice(list(_REDUCTIONS))
        self._options = {"group": group, "async_op": dice.random() < 0.4}
        self._kind = dice.choice(_KINDS)
        self._works, self._got, self._expected = self._kind(self)

    def finish(self):
        for work in filter(None, self._works):
            work.wait()
        if not np.array_equal(self._got, self._expected):
            raise WrongResultError(f"{self._kind.__name__} of {self._count} among {self._names}")

    @property
    def is_async(self):
        return self._options["async_op"]

    def _input(self, rank, blocks=1):
        return self._pattern[self._offsets[rank] :][: blocks * self._count]

    def _block(self, rank, index):
        return self._input(rank, index + 1)[-self._count :]

    def _blank(self, blocks=1):
        return np.full(blocks * self._count, 10**6, self._pattern.dtype)

    def _blocks(self, index):
        return [self._block(rank, index) for rank in range(self._size)]

    def _reduced(self, index=0):
        return _REDUCTIONS[self._op].reduce(self._blocks(index))

    def _choosing(self, collective):
        return self._options | {"algorithm": self._dice.choice(sorted(ALGORITHMS[collective]))}

    def _reducing(self, collective):
        return self._choosing(collective) | {"op": getattr(pyc10d.ReduceOp, self._op)}

    def all_reduce(self):
        data = self._input(self._rank).copy()
        return [pyc10d.all_reduce(data, **self._reducing("all_reduce"))], data, self._reduced()

    def shared_all_reduce(self):
        data = pyc10d.shared_empty(self._count, self._pattern.dtype, group=self._group)
        data[:] = self._input(self._rank)
        op = getattr(pyc10d.ReduceOp, self._op)
        return [pyc10d.all_reduce(data, op, **self._options)], data, self._reduced()

    def reduce(self):
        data = self._input(self._rank).copy()
        work = pyc10d.reduce(data, group_dst=self._root, **self._reducing("reduce"))
        return (
            [work],
            data,
            self._reduced() if self._rank == self._root else self._input(self._rank),
        )

    def reduce_scatter(self):
        got, data = self._blank(), self._input(self._rank, self._size)
        work = pyc10d.reduce_scatter_tensor(got, data, **self._reducing("reduce_scatter"))
        return [work], got, self._reduced(self._rank)

    def broadcast(self):
        data = self._input(self._rank).copy()
        work = pyc10d.broadcast(data, group_src=self._root, **self._choosing("broadcast"))
        return [work], data, self._input(self._root)

    def all_gather(self):
        got, data = self._blank(self._size), self._input(self._rank)
        work = pyc10d.all_gather_into_tensor(got, data, **self._choosing("all_gather"))
        return [work], got, np.concatenate(self._blocks(0))

    def gather(self):
        is_root = self._rank == self._root
        got = [self._blank() for _ in self._names] if is_root else None
        work = pyc10d.gather(self._input(self._rank), got, group_dst=self._root, **self._options)
        return [work], got, self._blocks(0) if is_root else None

    def scatter(self):
        got, is_root = self._blank(), self._rank == self._root
        data = np.split(self._input(self._root, self._size), self._size) if is_root else None
        work = pyc10d.scatter(got, data, group_src=self._root, **self._options)
        return [work], got, self._block(self._root, self._rank)

    def all_to_all(self):
        got, data = self._blank(self._size), self._input(self._rank, self._size)
        work = pyc10d.all_to_all_single(got, data, **self._options)
        return [work], got, np.concatenate(self._blocks(self._rank))

    def transfer(self):
        if self._size == 1:
            return [], None, None
        distance, tag = self._dice.randrange(1, self._size), self._dice.randrange(100)
        source, target = ((self._rank + step) % self._size for step in (-distance, distance))
        got, send = self._blank(), pyc10d.isend if self.is_async else pyc10d.send
        receiving = pyc10d.irecv(got, self._names[source], self._group, tag)
        sending = send(self._input(self._rank), self._names[target], self._group, tag)
        return [receiving, sending], got, self._input(source)


_KINDS = (
    *(_Call.all_reduce, _Call.transfer) * 2,
    *(_Call.reduce, _Call.reduce_scatter, _Call.broadcast, _Call.all_gather),
    *(_Call.gather, _Call.scatter, _Call.all_to_all, _Call.shared_all_reduce),
)


class Traffic:
    """Lasts as long as the default group. All its ranks give the same seed."""

    def __init__(self, seed):
        self._dice, self._subgroup = random.Random(seed), None

    def _replace_subgroup(self):
        if self._subgroup:
            pyc10d.destroy_process_group(self._subgroup)
        size = pyc10d.get_world_size()
        ranks = self._dice.sample(range(size), self._dice.randint(min(2, size), size))
        group = pyc10d.new_group(ranks)
        self._subgroup = group if pyc10d.get_rank() in ranks else None

    def lap(self):
        """Ends in a barrier, so no rank gets through many laps without all the others."""
        dice, pending = self._dice, []
        if dice.random() < 0.3:
            self._replace_subgroup()
        for _ in range(_CALLS_A_LAP):
            seed, group = (
                dice.random(),
                self._subgroup if dice.random() < 0.3 else pyc10d.group.WORLD,
            )
            if group:
                pending.append(_Call(seed, group))
                if not pending[-1].is_async:
                    pending.pop().finish()
        for call in pending:
            call.finish()
        pyc10d.barrier()
        time.sleep(dice.choice((0, 0, 0.01)))
