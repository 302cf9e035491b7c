"""DistributedSampler's shares."""

import itertools

import pytest

from pyc10d.parallel import DistributedSampler
from support.jobs import run


def shares(count, size, epoch=0, **options):
    samplers = [DistributedSampler(range(count), size, rank, **options) for rank in range(size)]
    for sampler in samplers:
        sampler.set_epoch(epoch)
        assert len(sampler) == len(list(sampler))
    return [list(sampler) for sampler in samplers]


def test_uneven_data_is_repeated_from_the_start_or_cut():
    assert shares(7, 3, shuffle=False) == [[0, 3, 6], [1, 4, 0], [2, 5, 1]]
    assert shares(7, 3, shuffle=False, drop_last=True) == [[0, 3], [1, 4], [2, 5]]
    assert shares(2, 5, shuffle=False) == [[0], [1], [0], [1], [0]]


def test_shuffled_shares_are_equal_and_cover_the_data():
    for count, size in itertools.product(range(12), range(1, 6)):
        padded, cut = shares(count, size), shares(count, size, drop_last=True)
        assert {len(share) for share in padded} == {-(-count // size)}
        assert set(itertools.chain(*padded)) == set(range(count))
        assert len(set(itertools.chain(*cut))) == sum(map(len, cut)) == count - count % size


def test_the_order_depends_on_seed_and_epoch():
    orders = [shares(50, 2, epoch, seed=seed) for seed in (-1, 0, 1) for epoch in (0, 1)]
    assert len(set(map(str, orders))) == 6
    assert shares(50, 2) == orders[2]


def test_the_default_group_gives_rank_and_size():
    assert run(lambda *_: list(DistributedSampler(range(9))), 2) == shares(9, 2)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ((10, 2, 0), TypeError, r"range\(n\)"),
        (([], 0, 0), ValueError, "num_replicas"),
        (([], 2, 2), ValueError, "rank from 0 to 1"),
        (([], 2, 0, True, 0.5), TypeError, "seed"),
        (([],), ValueError, "init_process_group"),
    ],
)
def test_bad_arguments(arguments, kind, message):
    with pytest.raises(kind, match=message):
        DistributedSampler(*arguments)
