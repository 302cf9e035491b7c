"""The arithmetic of Cartesian grids, whose ranks run in row-major order."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pyc10d.MPI.constants import ERR_DIMS, PROC_NULL
from pyc10d.MPI.exceptions import MPIError


class Grid(NamedTuple):
    dims: tuple[int, ...]
    periods: tuple[int, ...]

    def coords(self, rank: int) -> list[int]:
        return [rank // math.prod(self.dims[i + 1 :]) % n for i, n in enumerate(self.dims)]

    def rank(self, coords: Sequence[int]) -> int:
        """PROC_NULL past an edge."""
        rank = 0
        for coordinate, length, is_periodic in zip(coords, *self, strict=True):
            if not (is_periodic or 0 <= coordinate < length):
                return PROC_NULL
            rank = rank * length + coordinate % length
        return rank

    def shifted(self, rank: int, axis: int, distance: int) -> int:
        coords = self.coords(rank)
        coords[axis] += distance
        return self.rank(coords)

    def neighbors(self, rank: int) -> list[int]:
        """For each axis, the one before and the one after."""
        return [self.shifted(rank, axis, d) for axis in range(len(self.dims)) for d in (-1, 1)]


def _prime_factors(number: int) -> Iterator[int]:
    factor = 2
    while number > 1:
        while number % factor == 0:
            yield factor
            number //= factor
        factor += 1


def Compute_dims(nnodes: int, dims: int | Sequence[int]) -> list[int]:
    """Replaces the zeros, so that the grid has `nnodes` ranks and is close to a cube."""
    lengths = list(map(operator.index, dims)) if hasattr(dims, "__iter__") else [0] * dims
    fixed, free = math.prod(filter(None, lengths)), [1] * lengths.count(0)
    if nnodes < 1 or min(lengths, default=0) < 0 or nnodes % fixed or (nnodes > fixed and not free):
        raise MPIError(ERR_DIMS, f"no grid of {nnodes} ranks has the dimensions {lengths}")
    for factor in reversed(list(_prime_factors(nnodes // fixed))):
        free[0] *= factor
        free.sort()
    return [length or free.pop() for length in lengths]
