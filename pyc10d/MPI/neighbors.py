"""Collectives among the neighbours of a topology, each made of one `all_to_all`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pyc10d._native import Array, mpi
from pyc10d.group.communicator import Caller
from pyc10d.MPI.constants import PROC_NULL
from pyc10d.MPI.messages import as_bytes, read, read_blocks, read_typed_blocks
from pyc10d.MPI.objects import ObjectsBase, one_each
from pyc10d.MPI.requests import Request

_NOTHING = np.empty(0, np.uint8)


def _even_blocks(spec: Any, is_written: bool, count: int) -> list[Array]:
    return list(read(spec, is_written, count)[0].reshape(count, -1)) if count else []


def _repeated(spec: Any, is_written: bool, count: int) -> list[Array]:
    return [read(spec, is_written)[0]] * count


class NeighborsBase(ObjectsBase):
    """Edges come in pairs, one each way along an axis. A block arrives by the opposite edge."""

    def _neighbors(self) -> list[int]:
        raise TypeError("this communicator has no topology; make one with Create_cart")

    def _edges(self) -> tuple[list[list[int]], list[list[int]]]:
        """By rank, the edges that lead to it, and those by which its blocks come, in its order."""
        outgoing: list[list[int]] = [[] for _ in range(self.size)]
        for edge, rank in enumerate(self._neighbors()):
            if rank != PROC_NULL:
                outgoing[rank].append(edge)
        return outgoing, [sorted(edges, key=lambda edge: edge ^ 1) for edges in outgoing]

    def _trade(
        self, sendbuf: Any, cut_sent: Any, recvbuf: Any, cut: Any, later: bool = False
    ) -> Any:
        degree, (outgoing, incoming) = self.indegree, self._edges()
        inputs = as_bytes(cut_sent(sendbuf, False, degree))
        outputs = as_bytes(cut(recvbuf, True, degree))

        def routine(call: Caller) -> None:
            sent = [np.concatenate([_NOTHING, *(inputs[e] for e in edges)]) for edges in outgoing]
            came = [np.empty(sum(outputs[e].size for e in edges), np.uint8) for edges in incoming]
            call("all_to_all", came, sent)
            for edges, data in zip(incoming, came, strict=True):
                for block in (outputs[edge] for edge in edges):
                    block[...], data = data[: block.size], data[block.size :]

        if later:
            return self._core.start("all_to_all", routine, outputs)
        return self._core.run("all_to_all", routine)

    @property
    def indegree(self) -> int:
        return len(self._neighbors())

    @property
    def inedges(self) -> list[int]:
        return self._neighbors()

    outdegree, outedges = indegree, inedges
    degrees = property(lambda self: (self.indegree, self.outdegree))
    inoutedges = property(lambda self: (self.inedges, self.outedges))

    @mpi.method("all_to_all")
    def neighbor_alltoall(self, sendobj: Sequence[Any] | None) -> list[Any]:
        objects, (outgoing, incoming) = one_each(sendobj, self.outdegree), self._edges()
        came = self.alltoall([[objects[edge] for edge in edges] for edges in outgoing])
        by_edge = {
            e: o for pair in zip(incoming, came, strict=True) for e, o in zip(*pair, strict=True)
        }
        return list(map(by_edge.get, range(self.indegree)))

    def neighbor_allgather(self, sendobj: Any) -> list[Any]:
        return self.neighbor_alltoall([sendobj] * self.outdegree)

    @mpi.method("all_to_all")
    def Neighbor_allgather(self, sendbuf: Any, recvbuf: Any) -> None:
        self._trade(sendbuf, _repeated, recvbuf, _even_blocks)

    @mpi.method("all_to_all")
    def Neighbor_allgatherv(self, sendbuf: Any, recvbuf: Any) -> None:
        self._trade(sendbuf, _repeated, recvbuf, read_blocks)

    @mpi.method("all_to_all")
    def Neighbor_alltoall(self, sendbuf: Any, recvbuf: Any) -> None:
        self._trade(sendbuf, _even_blocks, recvbuf, _even_blocks)

    @mpi.method("all_to_all")
    def Neighbor_alltoallv(self, sendbuf: Any, recvbuf: Any) -> None:
        self._trade(sendbuf, read_blocks, recvbuf, read_blocks)

    @mpi.method("all_to_all")
    def Neighbor_alltoallw(self, sendbuf: Any, recvbuf: Any) -> None:
        self._trade(sendbuf, read_typed_blocks, recvbuf, read_typed_blocks)

    @mpi.method("all_to_all")
    def Ineighbor_allgather(self, sendbuf: Any, recvbuf: Any) -> Request:
        return Request._started(self._trade(sendbuf, _repeated, recvbuf, _even_blocks, True))

    @mpi.method("all_to_all")
    def Ineighbor_allgatherv(self, sendbuf: Any, recvbuf: Any) -> Request:
        return Request._started(self._trade(sendbuf, _repeated, recvbuf, read_blocks, True))

    @mpi.method("all_to_all")
    def Ineighbor_alltoall(self, sendbuf: Any, recvbuf: Any) -> Request:
        return Request._started(self._trade(sendbuf, _even_blocks, recvbuf, _even_blocks, True))

    @mpi.method("all_to_all")
    def Ineighbor_alltoallv(self, sendbuf: Any, recvbuf: Any) -> Request:
        return Request._started(self._trade(sendbuf, read_blocks, recvbuf, read_blocks, True))

    @mpi.method("all_to_all")
    def Ineighbor_alltoallw(self, sendbuf: Any, recvbuf: Any) -> Request:
        return Request._started(
            self._trade(sendbuf, read_typed_blocks, recvbuf, read_typed_blocks, True)
        )
