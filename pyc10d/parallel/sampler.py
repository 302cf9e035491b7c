"""Gives each rank its share of a data set."""

from collections.abc import Iterator, Sized

import numpy as np

from pyc10d.group import arguments, world


def _at_least(least: int, name: str, value: object) -> int:
    expectation = f"{name} must be an integer of at least {least}"
    if (number := arguments.integer(value, expectation)) < least:
        raise ValueError(f"{expectation}, not {number}")
    return number


class DistributedSampler:
    """The indices of this rank's examples. Every rank gets equally many, and so as many batches.

    All ranks put the indices in the same order, and rank r takes every `num_replicas`-th from the
    r-th on. If they do not divide evenly, the order is extended by repeating it from its start, or
    with `drop_last` its end is cut off. Call `set_epoch` before each epoch for a new order.

    Args:
        dataset: Anything with a length. For n examples, `range(n)` will do.
        num_replicas: How many ranks share the data; by default the world size.
        rank: Whose share to give; by default this rank's.
        shuffle: Whether the order is random.
        seed: Chooses the order, together with the epoch. All ranks must pass the same number.
        drop_last: Whether to leave out some examples rather than repeat some.

    Raises:
        TypeError: The dataset has no length.
        ValueError: `rank` is not below `num_replicas`.

    Example:
        >>> from pyc10d.parallel import DistributedSampler
        >>> list(DistributedSampler(range(5), num_replicas=2, rank=1, shuffle=False))
        [1, 3, 0]
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if not isinstance(dataset, Sized):
            raise TypeError(
                f"dataset must have a length, which {type(dataset).__name__} has not; for n "
                "examples, pass range(n)"
            )
        if num_replicas is None:
            num_replicas = world.resolve(None).size()
        if rank is None:
            rank = world.resolve(None).rank()
        self.num_replicas = _at_least(1, "num_replicas", num_replicas)
        self.rank = arguments.rank("rank", rank, self.num_replicas)
        self.seed = arguments.integer(seed, "seed must be an integer")
        self.dataset, self.shuffle, self.drop_last, self.epoch = dataset, shuffle, drop_last, 0

    @property
    def num_samples(self) -> int:
        """How many indices each rank gets in an epoch."""
        share, rest = divmod(len(self.dataset), self.num_replicas)
        return share + (rest > 0 and not self.drop_last)

    @property
    def total_size(self) -> int:
        """How many indices the ranks get together, counting any that are repeated."""
        return self.num_samples * self.num_replicas

    def set_epoch(self, epoch: int) -> None:
        """Chooses the shuffled order. All ranks must pass the same number."""
        self.epoch = _at_least(0, "epoch", epoch)

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        order = np.arange(len(self.dataset))
        if self.shuffle:
            # Only RandomState's stream is frozen, so hosts with different NumPys still agree.
            bits = np.random.PCG64([self.seed % 2**64, self.epoch])
            np.random.RandomState(bits).shuffle(order)
        return map(int, np.resize(order, self.total_size)[self.rank :: self.num_replicas])
