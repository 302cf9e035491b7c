"""DistributedDataParallel's step time and losses, on Gloo and on pyc10d.

    pyc10d run -n 2 bench/ddp.py
    pyc10d run -n 2 bench/ddp.py --model distilbert/distilgpt2 --steps 20

Each backend trains its own copy of one model on the same batches. They take turns step by step, so
that a change in the machine's load falls on both. A step's time is that of the slowest rank.
"""

import argparse
import copy
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

BACKENDS = ("gloo", "pyc10d")
# DDP lays out its buckets anew in the second step.
WARM_UP_STEPS = 2
TOKENS = 64
# With more than two ranks, the backends add in different orders.
LOSS_TOLERANCE = 1e-3


class Task(NamedTuple):
    model: nn.Module
    batches: torch.Tensor
    loss: Callable[[nn.Module, torch.Tensor], Any]
    optimizer: Callable[[nn.Module], torch.optim.Optimizer]


def perceptron(steps: int) -> Task:
    """It learns to reproduce its input."""
    layers = [nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU()]
    data = torch.Generator().manual_seed(dist.get_rank())
    return Task(
        nn.Sequential(*layers, nn.Linear(1024, 256)),
        torch.randn(steps, 32, 256, generator=data),
        lambda model, x: nn.functional.mse_loss(model(x), x),
        lambda model: torch.optim.SGD(model.parameters(), lr=1.0),
    )


def language_model(name: str, steps: int) -> Task:
    """It is tuned on the language reference that comes with Python, one passage a rank and step."""
    transformers = importlib.import_module("transformers")
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(
        tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False).input_ids
    )
    passages = tokens.unfold(0, TOKENS, TOKENS)
    rows = torch.randint(len(passages), (dist.get_world_size(), steps, 1))[dist.get_rank()]
    return Task(
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train(),
        passages[rows],
        lambda model, x: model(x, labels=x).loss,
        lambda model: torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True),
    )


def measure(task: Task) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean losses and the seconds, each by step and backend."""
    models = [
        DistributedDataParallel(
            copy.deepcopy(task.model), process_group=dist.new_group(backend=name)
        )
        for name in BACKENDS
    ]
    optimizers = [task.optimizer(model) for model in models]
    losses, seconds = torch.zeros(2, len(task.batches), len(BACKENDS), dtype=torch.float64)
    for step, batch in enumerate(task.batches):
        for side in (0, 1) if step % 2 else (1, 0):
            torch.manual_seed(step * dist.get_world_size() + dist.get_rank())  # the same dropout
            dist.barrier()
            start = time.perf_counter()
            optimizers[side].zero_grad()
            loss = task.loss(models[side], batch)
            loss.backward()
            optimizers[side].step()
            seconds[step, side] = time.perf_counter() - start
            losses[step, side] = loss.item()
    dist.all_reduce(losses, dist.ReduceOp.AVG)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return losses, seconds


def report(losses: torch.Tensor, seconds: torch.Tensor) -> None:
    steps = len(losses)
    print("step" + "".join(f"{name + ' loss':>14}{name + ' ms':>12}" for name in BACKENDS))
    for step in sorted({*range(0, steps, max(steps // 10, 1)), steps - 1}):
        sides = zip(losses[step], seconds[step], strict=True)
        print(f"{step + 1:4}" + "".join(f"{loss:14.6f}{1e3 * s:12.2f}" for loss, s in sides))
    timed = seconds[min(WARM_UP_STEPS, steps - 1) :]
    gloo, ours = (1e3 * statistics.median(side) for side in timed.T.tolist())
    print(f"median step: gloo {gloo:.2f} ms, pyc10d {ours:.2f} ms, ratio {gloo / ours:.2f}")
    difference = (losses[:, 0] - losses[:, 1]).abs().max()
    if not difference <= LOSS_TOLERANCE:
        sys.exit(f"the losses differ by up to {difference:.3g}")
    print(f"the losses agree to {difference:.3g}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time DDP's steps on Gloo and on pyc10d.")
    parser.add_argument("--model", help="a causal language model's name or folder; else an MLP")
    parser.add_argument("--steps", type=int, help="200 for the MLP, and 20 for a language model")
    parser.add_argument("--threads", type=int, default=1, help="for torch's kernels, on each rank")
    arguments = parser.parse_args()
    if arguments.steps is None:
        arguments.steps = 20 if arguments.model else 200
    if min(arguments.steps, arguments.threads) < 1:
        parser.error("--steps and --threads must be at least 1")
    if arguments.model and not importlib.util.find_spec("transformers"):
        parser.error("--model needs transformers; run: pip install transformers")

    dist.init_process_group("pyc10d", init_method="pyc10d://")
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    steps = arguments.steps
    task = language_model(arguments.model, steps) if arguments.model else perceptron(steps)
    losses, seconds = measure(task)
    if dist.get_rank() == 0:
        count = sum(parameter.numel() for parameter in task.model.parameters())
        print(f"{arguments.model or 'MLP'}: {count:,} parameters, {dist.get_world_size()} ranks")
        report(losses, seconds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
