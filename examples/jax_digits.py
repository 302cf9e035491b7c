"""Train the digits network with JAX.

    pyc10d run -n 2 examples/jax_digits.py

The model is a dataclass that is registered with JAX. One compiled function takes this rank's
gradient, averages it with the others' and makes the step.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from train_digits import BATCH_SIZE, LEARNING_RATE, initial_weights, load_data

import pyc10d
from pyc10d.parallel import DistributedSampler, average, broadcast

EPOCHS = 20


@dataclasses.dataclass(frozen=True)
class Network:
    w1: Any
    b1: Any
    w2: Any
    b2: Any

    def scores(self, images: Any) -> Any:
        return jnp.tanh(images @ self.w1 + self.b1) @ self.w2 + self.b2


jax.tree_util.register_dataclass(Network)


def loss_of(network: Network, images: Any, labels: Any) -> Any:
    log_probabilities = jax.nn.log_softmax(network.scores(images))
    return -jnp.take_along_axis(log_probabilities, labels[:, None], axis=1).mean()


def step(network: Network, images: Any, labels: Any) -> tuple[Network, Any]:
    loss, gradients = average(jax.value_and_grad(loss_of)(network, images, labels))
    return jax.tree.map(lambda w, g: w - LEARNING_RATE * g, network, gradients), loss


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    pyc10d.init_process_group()
    rank = pyc10d.get_rank()
    training_set, test_set = load_data()
    network = broadcast(jax.device_put(Network(**initial_weights(rank))))
    sampler = DistributedSampler(training_set.labels)
    batches = len(training_set.labels) // BATCH_SIZE
    compiled_step = jax.jit(step)

    for epoch in range(1, EPOCHS + 1):
        sampler.set_epoch(epoch)
        total = 0.0
        for rows in np.array_split(list(sampler), batches):
            network, loss = compiled_step(network, *training_set.select(rows))
            total += float(loss)
        if rank == 0:
            print(f"epoch {epoch:2}/{EPOCHS}  loss {total / batches:.4f}", flush=True)

    guesses = np.argmax(network.scores(test_set.images), axis=1)
    print(f"rank {rank}: test accuracy {np.mean(guesses == test_set.labels):.1%}")
    jax.effects_barrier()  # no compiled function may still need the group
    pyc10d.destroy_process_group()


if __name__ == "__main__":
    main()
