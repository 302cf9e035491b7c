"""Train the digits network, lose ranks on the way, and finish with those left or with new ones.

    pyc10d run -n 4 --keep-going examples/survive_failure.py
    pyc10d run -n 4 --keep-going examples/survive_failure.py --lose 0:100 --lose 2:recovery
    pyc10d run -n 4 --respawn 1 examples/survive_failure.py --replace --lose 0:100

A step changes nothing until all its calls have returned, so a failure leaves every rank with whole
weights. Some ranks may have finished the step that failed on others, so after shrinking the group
the survivors all go on from whichever of them got furthest.

With --replace a new process takes each lost rank's place, and gets the weights in the same way. The
ranks and their shards then stay as they were, so the weights end with the very bits that they have
with --undisturbed.
"""

import argparse
import hashlib
import os
import signal
from typing import NamedTuple

import numpy as np
from train_digits import (
    BATCH_SIZE,
    LEARNING_RATE,
    Dataset,
    Weights,
    accuracy,
    initial_weights,
    load_data,
    loss_and_gradients,
)

import pyc10d

RECOVERY = "recovery"


class Progress(NamedTuple):
    step: int  # how many steps these weights have taken
    weights: Weights


class Loss(NamedTuple):
    rank: int  # as at start-up
    moment: int | str  # a step, or RECOVERY


def die_if(is_due: bool) -> None:
    if is_due:
        os.kill(os.getpid(), signal.SIGKILL)


def take_step(progress: Progress, shard: Dataset, example_count: int, dies: bool) -> Progress:
    rank, world_size = pyc10d.get_rank(), pyc10d.get_world_size()
    # The batch depends on the step alone, so that any set of ranks can repeat it.
    rows = np.random.default_rng(progress.step).choice(example_count, BATCH_SIZE, replace=False)
    rows_in_shard = rows[rows % world_size == rank] // world_size
    _, gradients = loss_and_gradients(progress.weights, shard.select(rows_in_shard))
    weights = {}
    for name, gradient in gradients.items():
        pyc10d.all_reduce(gradient)
        die_if(dies)
        weights[name] = progress.weights[name] - LEARNING_RATE / BATCH_SIZE * gradient
    return Progress(progress.step + 1, weights)


def agree(progress: Progress, dies: bool) -> Progress:
    """The progress of the rank that got furthest."""
    steps = np.empty(pyc10d.get_world_size(), np.int64)
    pyc10d.all_gather_into_tensor(steps, np.array([progress.step], np.int64))
    die_if(dies)
    # Into copies, because a call that fails leaves its arrays undefined.
    weights = {name: array.copy() for name, array in progress.weights.items()}
    for array in weights.values():
        pyc10d.broadcast(array, src=int(steps.argmax()))
    return Progress(int(steps.max()), weights)


def train(training_set: Dataset, steps: int, deaths: set[int | str], replaces: bool) -> Weights:
    progress = Progress(0, initial_weights(seed=0))
    first_ranks = list(range(pyc10d.get_world_size()))
    is_recovering = False
    while True:
        rank, world_size = pyc10d.get_rank(), pyc10d.get_world_size()
        shard = training_set.select(slice(rank, None, world_size))
        try:
            progress = agree(progress, dies=is_recovering and RECOVERY in deaths)
            if rank == 0:
                print(f"ranks {first_ranks} train from step {progress.step}", flush=True)
            while progress.step < steps:
                dies = progress.step in deaths
                progress = take_step(progress, shard, len(training_set.labels), dies)
            # Nobody may leave while another rank could still need the last step's weights.
            pyc10d.barrier()
            return progress.weights
        except (pyc10d.PeerLostError, pyc10d.DistTimeoutError) as error:
            print(f"at step {progress.step}: {error}", flush=True)
        # Outside the try: a rank that the others have excluded gets an error here, and must end.
        if replaces:
            pyc10d.grow_group(replace=True)
        else:
            kept = pyc10d.shrink_group().shrunk_from
            assert kept is not None
            first_ranks = [first_ranks[old_rank] for old_rank in kept]
        is_recovering = True


def parse_loss(text: str) -> Loss:
    rank, _, moment = text.partition(":")
    if not rank.isdecimal() or not (moment.isdecimal() or moment == RECOVERY):
        raise argparse.ArgumentTypeError(f"expected RANK:STEP or RANK:{RECOVERY}, not {text!r}")
    return Loss(int(rank), moment if moment == RECOVERY else int(moment))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a digit classifier while ranks die.")
    parser.add_argument("--steps", type=int, default=800, help="how many batches to train on")
    parser.add_argument(
        "--replace", action="store_true", help="wait for replacements; needs pyc10d run --respawn"
    )
    fate = parser.add_mutually_exclusive_group()
    fate.add_argument("--undisturbed", action="store_true", help="lose no rank")
    fate.add_argument(
        "--lose",
        type=parse_loss,
        action="append",
        metavar="RANK:STEP",
        help=f"this rank kills itself in that step, or with RANK:{RECOVERY} while recovering from "
        "another's loss; may be repeated (default: the last rank, halfway)",
    )
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    training_set, test_set = load_data()

    pyc10d.init_process_group(timeout=60)
    rank, world_size = pyc10d.get_rank(), pyc10d.get_world_size()
    losses = arguments.lose or [Loss(world_size - 1, arguments.steps // 2)]
    if arguments.undisturbed or pyc10d.group.WORLD.joined:  # a replacement does not die again
        losses = []
    for loss in losses:
        if loss.rank >= world_size:
            parser.error(f"--lose: there is no rank {loss.rank}; choose one below {world_size}")
        if isinstance(loss.moment, int) and loss.moment >= arguments.steps:
            parser.error(f"--lose: choose a step below {arguments.steps}, not {loss.moment}")
    if len({loss.rank for loss in losses}) == world_size:
        parser.error("no rank would survive: start more, as with pyc10d run -n 4 --keep-going")

    deaths = {loss.moment for loss in losses if loss.rank == rank}
    weights = train(training_set, arguments.steps, deaths, arguments.replace)
    checksum = hashlib.sha256(b"".join(array.tobytes() for array in weights.values())).hexdigest()
    print(f"test accuracy {accuracy(weights, test_set):.1%}, weights {checksum[:16]}")
    pyc10d.destroy_process_group()


if __name__ == "__main__":
    main()
