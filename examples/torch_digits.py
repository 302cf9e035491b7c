"""Train the digits network with torch's DistributedDataParallel, on the "pyc10d" backend.

    python examples/torch_digits.py
    torchrun --nproc-per-node 4 examples/torch_digits.py
    mpirun -n 4 python examples/torch_digits.py

It imports nothing from pyc10d: torch finds the backend of an installed package by itself.
"""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

EPOCHS = 20
BATCH_SIZE = 64
LEARNING_RATE = 0.3


def train(network: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    model = DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for epoch in range(1, EPOCHS + 1):
        epoch_loss = torch.zeros(())
        for batch in torch.split(torch.randperm(len(labels)), BATCH_SIZE):
            own = batch[rank::world_size]
            loss = nn.functional.cross_entropy(model(images[own]), labels[own], reduction="sum")
            optimizer.zero_grad()
            # DDP averages over the ranks. This makes it the batch's mean, even from unequal parts.
            torch.autograd.backward(loss * world_size / len(batch))
            optimizer.step()
            epoch_loss += loss.detach()
        dist.all_reduce(epoch_loss)
        if rank == 0:
            print(f"epoch {epoch:2}/{EPOCHS}  loss {epoch_loss / len(labels):.4f}", flush=True)


def main() -> None:
    # Under torchrun, the backend's name is enough. "pyc10d://" suits every launcher, and none.
    dist.init_process_group("pyc10d", init_method="pyc10d://")
    torch.manual_seed(0)  # so that all ranks agree on which examples make up a batch
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    test_rows, training_rows = torch.randperm(len(labels)).tensor_split([len(labels) // 5])

    network = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
    train(network, images[training_rows], labels[training_rows])
    if dist.get_rank() == 0:
        is_right = network(images[test_rows]).argmax(1) == labels[test_rows]
        print(f"test accuracy {is_right.float().mean():.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
