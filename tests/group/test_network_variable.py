"""PYC10D_NETWORK, which every rank's cost model must read alike."""

import os
import re

import numpy as np
import pytest

import pyc10d
from support.jobs import launch, run

SIZE = 4


def algorithm_of_auto(rank, _):
    """Told by its bits, since the two add in different orders."""
    array = np.random.default_rng(rank).normal(size=20_000).astype(np.float32)
    sums = {}
    for algorithm in ("auto", "ring", "recursive_doubling"):
        pyc10d.all_reduce(own := array.copy(), algorithm=algorithm)
        sums[algorithm] = own.tobytes()
    return [name for name, bits in sums.items() if bits == sums["auto"]][1:]


@pytest.mark.parametrize(
    ("text", "expected"), [("10 ms, 100Gbit/s", "recursive_doubling"), ("1us,1Mbit/s", "ring")]
)
def test_it_steers_the_choice(text, expected):
    env = {"PYC10D_NETWORK": text}
    assert run(algorithm_of_auto, SIZE, "tcp", env=env) == [[expected]] * SIZE


@pytest.mark.parametrize(("text", "words"), [("1ms", "differs"), ("fast", "is 'fast'")])
def test_one_odd_rank_fails_them_all(text, words):
    def body(rank):
        if rank == 1:
            os.environ["PYC10D_NETWORK"] = text
        pyc10d.init_process_group()

    for rank, outcome in enumerate(launch(body, 3)):
        # A rank may hear of another's failure before it has found the fault itself.
        expected = f"PYC10D_NETWORK ({words}|differs)"
        assert re.search(expected, str(outcome.error)), (rank, outcome.error)
