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

    @property
    def is_transfer(self) -> bool:
        """Whether only the root and the last rank take part."""
        return self.kind in ("ping_pong", "stream")

    @property
    def is_of_objects(self) -> bool:
        return self.name.endswith("_object")

    def bus_factor(self, ranks: int) -> float:
        """Bus bandwidth over algorithm bandwidth, as nccl-tests has it."""
        if self.kind == "all_reduce":
            return 2 * (ranks - 1) / ranks
        if self.kind == "all_to_all_uneven":  # all but the smallest block leave the rank
            return 1 - 2 / (ranks * (ranks + 1))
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
_OTHERS = [
    Collective("all_to_all_uneven", "all_to_all_uneven", "blocks in the proportions 1, 2, 3, ..."),
    Collective("all_gather_object", "all_gather", "a dict with an array, from each rank"),
    Collective("broadcast_object", "broadcast", "a dict with an array"),
    Collective("ping_pong", "ping_pong", "half a round trip between the first and last rank"),
    Collective("stream", "stream", "one of many messages from the first rank to the last"),
]
COLLECTIVES = (
    {name: Collective(name, name) for name in _ORDINARY}
    | {name: Collective(name, "all_reduce", remark) for name, remark in _VARIANTS.items()}
    | {each.name: each for each in _OTHERS}
)
