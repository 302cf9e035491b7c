"""Train the digits network with pyc10d.parallel.

    pyc10d run -n 2 examples/parallel_digits.py

The loop is that of a single process. DistributedSampler gives each rank its share of the images,
and DataParallel makes backward() average the gradients.
"""

import numpy as np
from train_digits import BATCH_SIZE, Floats, initial_weights, load_data

import pyc10d
from pyc10d.optim import Adam
from pyc10d.parallel import DataParallel, DistributedSampler, average
from pyc10d.tensor import Tensor, cross_entropy

EPOCHS = 20


def scores_of(weights: dict[str, Tensor], images: Floats) -> Tensor:
    hidden = Tensor(images).matmul(weights["w1"]).add(weights["b1"]).tanh()
    return hidden.matmul(weights["w2"]).add(weights["b2"])


def main() -> None:
    pyc10d.init_process_group()
    rank = pyc10d.get_rank()
    training_set, test_set = load_data()
    weights = {name: Tensor(x, requires_grad=True) for name, x in initial_weights(rank).items()}
    DataParallel(weights)
    optimizer = Adam(weights.values(), lr=0.01)
    sampler = DistributedSampler(training_set.labels)
    batches = len(training_set.labels) // BATCH_SIZE

    for epoch in range(1, EPOCHS + 1):
        sampler.set_epoch(epoch)
        total = 0.0
        for rows in np.array_split(list(sampler), batches):
            batch = training_set.select(rows)
            loss = cross_entropy(scores_of(weights, batch.images), batch.labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        mean_loss = average(total / batches)
        if rank == 0:
            print(f"epoch {epoch:2}/{EPOCHS}  loss {mean_loss:.4f}", flush=True)

    if rank == 0:
        guesses = scores_of(weights, test_set.images).argmax(1).numpy()
        print(f"test accuracy {np.mean(guesses == test_set.labels):.1%}")
    pyc10d.destroy_process_group()


if __name__ == "__main__":
    main()
