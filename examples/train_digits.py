"""Train a small network on handwritten digits, with the data sharded across ranks.

    python examples/train_digits.py
    pyc10d run -n 4 examples/train_digits.py
    mpirun -n 4 python examples/train_digits.py

Each rank keeps one shard of the training set and computes the gradient of its part of every batch.
all_reduce adds the parts up, so any number of ranks takes the steps that one process would.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import pyc10d

PIXELS, HIDDEN_UNITS, CLASSES = 64, 64, 10
BATCH_SIZE = 64
LEARNING_RATE = 0.3

Floats = NDArray[np.float32]
Weights = dict[str, Floats]


class Dataset(NamedTuple):
    images: Floats
    labels: NDArray[np.int64]

    def select(self, rows: slice | NDArray[np.int64]) -> "Dataset":
        return Dataset(self.images[rows], self.labels[rows])


def load_data() -> tuple[Dataset, Dataset]:
    """The training set and the test set, the same on every rank."""
    from sklearn.datasets import load_digits  # takes seconds, which a worker without data can save

    images, labels = load_digits(return_X_y=True)
    digits = Dataset((images / 16).astype(np.float32), labels)
    order = np.random.default_rng(0).permutation(len(labels))
    test_size = len(labels) // 5
    return digits.select(order[test_size:]), digits.select(order[:test_size])


def initial_weights(seed: int) -> Weights:
    rng = np.random.default_rng(seed)
    return {
        "w1": rng.normal(0, (2 / PIXELS) ** 0.5, (PIXELS, HIDDEN_UNITS)).astype(np.float32),
        "b1": np.zeros(HIDDEN_UNITS, np.float32),
        "w2": rng.normal(0, (1 / HIDDEN_UNITS) ** 0.5, (HIDDEN_UNITS, CLASSES)).astype(np.float32),
        "b2": np.zeros(CLASSES, np.float32),
    }


def forward(weights: Weights, images: Floats) -> tuple[Floats, Floats]:
    """The hidden layer's output, and the log-probability of each class."""
    hidden = np.tanh(images @ weights["w1"] + weights["b1"])
    scores = hidden @ weights["w2"] + weights["b2"]
    return hidden, scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)


def loss_and_gradients(weights: Weights, batch: Dataset) -> tuple[float, Weights]:
    """Sums over the batch, not means, so that parts of unequal size add up correctly."""
    hidden, log_probabilities = forward(weights, batch.images)
    targets = np.eye(CLASSES, dtype=np.float32)[batch.labels]
    score_gradient = np.exp(log_probabilities) - targets
    hidden_gradient = (score_gradient @ weights["w2"].T) * (1 - hidden**2)
    gradients = {
        "w1": batch.images.T @ hidden_gradient,
        "b1": hidden_gradient.sum(axis=0),
        "w2": hidden.T @ score_gradient,
        "b2": score_gradient.sum(axis=0),
    }
    return -float((targets * log_probabilities).sum()), gradients


def accuracy(weights: Weights, data: Dataset) -> float:
    _, log_probabilities = forward(weights, data.images)
    return float(np.mean(log_probabilities.argmax(axis=1) == data.labels))


def train(training_set: Dataset, epochs: int) -> Weights:
    rank, world_size = pyc10d.get_rank(), pyc10d.get_world_size()
    example_count = len(training_set.labels)
    shard = training_set.select(slice(rank, None, world_size))

    weights = initial_weights(seed=rank)
    for array in weights.values():
        pyc10d.broadcast(array, src=0)

    # The same seed on every rank, so that all agree on which examples make up a batch.
    rng = np.random.default_rng(0)
    for epoch in range(1, epochs + 1):
        order = rng.permutation(example_count)
        epoch_loss = np.zeros(1)
        for start in range(0, example_count, BATCH_SIZE):
            rows = order[start : start + BATCH_SIZE]
            rows_in_shard = rows[rows % world_size == rank] // world_size
            loss, gradients = loss_and_gradients(weights, shard.select(rows_in_shard))
            epoch_loss += loss
            for name, gradient in gradients.items():
                pyc10d.all_reduce(gradient)
                weights[name] -= LEARNING_RATE / len(rows) * gradient

        pyc10d.all_reduce(epoch_loss)
        if rank == 0:
            print(f"epoch {epoch:2}/{epochs}  loss {epoch_loss[0] / example_count:.4f}", flush=True)
    return weights


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a digit classifier on all ranks.")
    parser.add_argument("--epochs", type=int, default=20, help="passes over the training set")
    parser.add_argument("--save", type=Path, metavar="FILE.npz", help="where to write the weights")
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be at least 1")
    if arguments.save and not arguments.save.parent.is_dir():
        parser.error(f"--save: create the directory {arguments.save.parent} first")

    pyc10d.init_process_group()
    training_set, test_set = load_data()
    if pyc10d.get_rank() == 0:
        print(f"{len(training_set.labels)} images, world size {pyc10d.get_world_size()}")
    weights = train(training_set, arguments.epochs)
    if pyc10d.get_rank() == 0:
        print(f"test accuracy {accuracy(weights, test_set):.1%}")
        if arguments.save:
            np.savez(arguments.save, **weights)  # type: ignore[arg-type]
    pyc10d.destroy_process_group()


if __name__ == "__main__":
    main()
