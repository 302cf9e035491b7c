import threading

import numpy as np
import pytest

import pyc10d
from support.jobs import die, sum_of_ranks, sums_of_ranks, values_of
from test_mismatches import DISAGREEMENTS

LAYOUT = [0, 0, 1, 1, 1]


@pytest.mark.parametrize("kind", ["count", "dtype", "collective", "root"])
def test_a_mismatch(kind, network):
    usual, odd, words = DISAGREEMENTS[kind]
    for outcome in network.attempt(lambda rank, _: (odd if rank == 3 else usual)(), LAYOUT):
        assert isinstance(outcome.error, pyc10d.MismatchError) and 3 in outcome.error.ranks
        assert all(word in str(outcome.error) for word in [*words, f"on {network[1].name}"])


def test_the_smaller_host_goes_on_when_all_ranks_of_the_other_are_killed(network):
    def body(rank, size):
        pyc10d.barrier()
        if rank >= 2:
            threading.Timer(0.3, die).start()
            threading.Event().wait()
        with pytest.raises(pyc10d.PeerLostError) as loss:
            pyc10d.all_reduce(np.ones(3))
        assert loss.value.ranks[0] >= 2
        pyc10d.shrink_group()
        return sum_of_ranks()

    assert values_of(network.attempt(body, LAYOUT)[:2]) == sums_of_ranks(2)
