"""Train the digits network through a parameter server that batches its updates.

    pyc10d run -n 3 examples/parameter_server.py

Rank 0 is the server. Each trainer sends it gradients and gets new weights back, but only once all
trainers have sent theirs. Until then their calls hold no thread, thanks to async_execution.
"""

import threading

import numpy as np
from train_digits import (
    BATCH_SIZE,
    LEARNING_RATE,
    Weights,
    accuracy,
    initial_weights,
    load_data,
    loss_and_gradients,
)

import pyc10d
from pyc10d import rpc
from pyc10d.futures import Future, wait_all

STEPS = 500


class Server:
    def __init__(self, trainers: int) -> None:
        self.weights = initial_weights(seed=0)
        self._trainers, self._lock = trainers, threading.Lock()
        self._batch: list[Weights] = []
        self._updated: Future[Weights] = Future()

    def current(self) -> Weights:
        return self.weights

    @rpc.functions.async_execution
    def update(self, gradients: Weights) -> Future[Weights]:
        with self._lock:
            updated = self._updated
            self._batch.append(gradients)
            if len(self._batch) < self._trainers:
                return updated
            batch, self._batch, self._updated = self._batch, [], Future()
            self.weights = {
                name: array
                - LEARNING_RATE / BATCH_SIZE * np.mean([each[name] for each in batch], axis=0)
                for name, array in self.weights.items()
            }
        updated.set_result(self.weights)
        return updated


def train(server: rpc.RRef[Server]) -> None:
    training_set, _ = load_data()
    rng = np.random.default_rng(rpc.get_worker_info().id)
    weights = server.rpc_sync().current()
    for _ in range(STEPS):
        batch = training_set.select(rng.choice(len(training_set.labels), BATCH_SIZE))
        weights = server.rpc_sync().update(loss_and_gradients(weights, batch)[1])


def main() -> None:
    pyc10d.init_process_group()
    rank, size = pyc10d.get_rank(), pyc10d.get_world_size()
    if size < 2:
        raise SystemExit("this needs a server and a trainer: start it with pyc10d run -n 3")
    rpc.init_rpc(f"trainer{rank}" if rank else "server")
    if rank == 0:
        server = rpc.RRef(Server(trainers=size - 1))
        wait_all(
            [rpc.rpc_async(trainer, train, (server,), timeout=0) for trainer in range(1, size)]
        )
        print(f"test accuracy {accuracy(server.local_value().weights, load_data()[1]):.1%}")
    rpc.shutdown()


if __name__ == "__main__":
    main()
