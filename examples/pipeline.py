"""Train a digits network as a pipeline, with one layer a worker and each batch cut into four.

    pyc10d run -n 3 examples/pipeline.py

Rank 0 only hands out references: each stage fetches its input straight from the one before. No call
waits for its result, so a stage starts on the next micro-batch while later stages have this one.
"""

import itertools
import threading

import numpy as np
from split_digits import Linear
from train_digits import BATCH_SIZE, CLASSES, HIDDEN_UNITS, PIXELS, Floats, load_data

from pyc10d import autograd, rpc
from pyc10d.futures import wait_all
from pyc10d.optim import Adam, DistributedOptimizer
from pyc10d.tensor import Tensor, cat, cross_entropy

STEPS, MICRO_BATCHES = 100, 4


class Stage(Linear):
    def __init__(self, inputs: int, outputs: int, seed: int, is_last: bool) -> None:
        super().__init__(inputs, outputs, seed)
        self._is_last, self._lock = is_last, threading.Lock()

    def process(self, source: rpc.RRef[Tensor]) -> Tensor:
        x = source.to_here()
        with self._lock:  # one at a time, so that the first micro-batch moves on soonest
            return self.forward(x) if self._is_last else self.forward(x).tanh()


def scores_of(stages: list[rpc.RRef[Stage]], images: Floats) -> Tensor:
    pending = []
    for micro_batch in np.array_split(images, MICRO_BATCHES):
        x = rpc.RRef(Tensor(micro_batch))
        for stage in stages[:-1]:
            x = stage.remote().process(x)
        pending.append(stages[-1].rpc_async().process(x))
    return cat(wait_all(pending))


def train(workers: int) -> None:
    training_set, test_set = load_data()
    widths = [PIXELS, *[HIDDEN_UNITS] * (workers - 1), CLASSES]
    stages = [
        rpc.remote(rank, Stage, shape, {"seed": rank, "is_last": rank == workers - 1})
        for rank, shape in enumerate(itertools.pairwise(widths))
    ]
    parameters = [each for stage in stages for each in stage.rpc_sync().parameter_rrefs()]
    optimizer = DistributedOptimizer(Adam, parameters, lr=0.01)

    rng = np.random.default_rng(0)
    for _ in range(STEPS):
        batch = training_set.select(rng.choice(len(training_set.labels), BATCH_SIZE))
        with autograd.context() as context_id:
            loss = cross_entropy(scores_of(stages, batch.images), batch.labels)
            autograd.backward(context_id, [loss])
            optimizer.step(context_id)
    guesses = scores_of(stages, test_set.images).argmax(1).numpy()
    print(f"test accuracy {np.mean(guesses == test_set.labels):.1%}")


def main() -> None:
    rpc.init_rpc()
    if rpc.get_worker_info().id == 0:
        train(len(rpc.get_worker_infos()))
    rpc.shutdown()


if __name__ == "__main__":
    main()
