"""What can be timed."""

from dataclasses import dataclass

ROOT = 0
DTYPES = ["float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64"]
BITWISE_OPS = ["band", "bor", "bxor"]
OPS = ["sum", "avg", "product", "min", "max", *BITWISE_OPS]
RIVALS = ["mpi", "gloo"]


@dataclass(frozen=True)
class Collective:
    name: str
    kind: str  # the ordinary collective that gives the same result
    remark: str = ""

    @property
    def reduces(self) -> bool:
        return self.kind in ("all_reduce", "reduce", "reduce_scatter")

    @property
    def is_split(self) -> bool:
        """Whether the array is cut into one block a rank."""
        return self.kind in ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")

    def bus_factor(self, ranks: int) -> float:
        """Bus bandwidth over algorithm bandwidth, as nccl-tests has it."""
        if self.kind == "all_reduce":
            return 2 * (ranks - 1) / ranks
        return (ranks - 1) / ranks if self.is_split else 1.0


_ORDINARY = [
    *("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter"),
    *("all_to_all", "gather", "scatter", "barrier"),
]
_VARIANTS = {
    "all_reduce_shared": "pyc10d on shared_empty; others make their ordinary call",
    "all_reduce_planned": "pyc10d with plan_all_reduce; others make their ordinary call",
    "all_reduce_async": "started in the background, and waited for at once",
}
COLLECTIVES = {name: Collective(name, name) for name in _ORDINARY} | {
    name: Collective(name, "all_reduce", remark) for name, remark in _VARIANTS.items()
}
