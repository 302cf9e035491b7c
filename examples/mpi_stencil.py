"""Heat spreading over a plate that is cut into tiles: an mpi4py program with one import changed.

    pyc10d run -n 4 examples/mpi_stencil.py

Each step trades the tiles' edges with the four neighbours, and then averages every cell.
"""

import math

import numpy as np
from numpy.typing import NDArray

from pyc10d import MPI

CELLS, TOLERANCE = 48, 0.05


def trade_edges(grid: MPI.Cartcomm, tile: NDArray[np.float64]) -> None:
    """Past the plate's edge the neighbour is PROC_NULL, so the border there stays as it is."""
    for axis, rows in enumerate([tile, tile.T]):
        before, after = grid.Shift(axis, 1)
        borders = rows[[0, -1]].copy()
        requests = [
            grid.Irecv(borders[0], before, tag=1),
            grid.Irecv(borders[1], after, tag=0),
            grid.Isend(rows[1].copy(), before, tag=0),
            grid.Isend(rows[-2].copy(), after, tag=1),
        ]
        MPI.Request.Waitall(requests)
        rows[[0, -1]] = borders


def main() -> None:
    world = MPI.COMM_WORLD
    grid = world.Create_cart(MPI.Compute_dims(world.size, 2))
    spans = [
        np.array_split(np.arange(CELLS), parts)[at]
        for parts, at in zip(grid.dims, grid.coords, strict=True)
    ]
    tile = np.zeros([len(span) + 2 for span in spans])
    if grid.coords[0] == 0:
        tile[0] = 100.0

    inside, change, steps = tile[1:-1, 1:-1], np.array([math.inf]), 0
    while change[0] > TOLERANCE:
        trade_edges(grid, tile)
        mean = (tile[:-2, 1:-1] + tile[2:, 1:-1] + tile[1:-1, :-2] + tile[1:-1, 2:]) / 4
        change[0] = np.abs(mean - inside).max()
        inside[:], steps = mean, steps + 1
        grid.Allreduce(MPI.IN_PLACE, change, op=MPI.MAX)

    plate, whole = np.zeros((CELLS, CELLS)), np.zeros((CELLS, CELLS))
    plate[np.ix_(*spans)] = inside
    grid.Reduce(plate, whole, op=MPI.SUM, root=0)
    if grid.rank == 0:
        print(f"settled after {steps} steps, at a mean of {whole.mean()} degrees")
        print("down the middle:", whole[::8, CELLS // 2].round(3))
    grid.Free()


if __name__ == "__main__":
    main()
