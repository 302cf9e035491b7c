"""Train the digits network with each of its two layers on a worker of its own.

    pyc10d run -n 2 examples/split_digits.py

Rank 0 has the data and the first layer, and calls the second through RPC. Inside a context those
calls are recorded, so one backward pass and one optimizer step reach both layers.
"""

import numpy as np
from train_digits import BATCH_SIZE, CLASSES, HIDDEN_UNITS, PIXELS, Floats, load_data

from pyc10d import autograd, rpc
from pyc10d.optim import Adam, DistributedOptimizer
from pyc10d.tensor import Tensor, cross_entropy

STEPS = 400


class Linear:
    def __init__(self, inputs: int, outputs: int, seed: int) -> None:
        weight = np.random.default_rng(seed).normal(0, inputs**-0.5, (inputs, outputs))
        self.weight = Tensor(weight.astype(np.float32), requires_grad=True)
        self.bias = Tensor(np.zeros(outputs, np.float32), requires_grad=True)

    def forward(self, x: Tensor) -> Tensor:
        return x.matmul(self.weight).add(self.bias)

    def parameter_rrefs(self) -> list[rpc.RRef[Tensor]]:
        return [rpc.RRef(self.weight), rpc.RRef(self.bias)]


def train() -> None:
    training_set, test_set = load_data()
    first = Linear(PIXELS, HIDDEN_UNITS, seed=0)
    second = rpc.remote("worker1", Linear, (HIDDEN_UNITS, CLASSES), {"seed": 1})
    parameters = first.parameter_rrefs() + second.rpc_sync().parameter_rrefs()
    optimizer = DistributedOptimizer(Adam, parameters, lr=0.01)

    def scores_of(images: Floats) -> Tensor:
        scores: Tensor = second.rpc_sync().forward(first.forward(Tensor(images)).tanh())
        return scores

    rng = np.random.default_rng(0)
    for _ in range(STEPS):
        batch = training_set.select(rng.choice(len(training_set.labels), BATCH_SIZE))
        with autograd.context() as context_id:
            autograd.backward(context_id, [cross_entropy(scores_of(batch.images), batch.labels)])
            optimizer.step(context_id)
    guesses = scores_of(test_set.images).argmax(1).numpy()
    print(f"test accuracy {np.mean(guesses == test_set.labels):.1%}")


def main() -> None:
    rpc.init_rpc()
    if len(rpc.get_worker_infos()) < 2:
        raise SystemExit("this needs two workers: start it with pyc10d run -n 2")
    if rpc.get_worker_info().id == 0:
        train()
    rpc.shutdown()


if __name__ == "__main__":
    main()
