"""A few seeded jobs of the soak tool, and what longer runs of it have found."""

import itertools
import os
import shutil
import signal
import threading
import time

import pytest

import pyc10d
from pyc10d.group import subgroups, world
from soak import campaign, plan
from support.jobs import (
    attempt,
    await_file,
    die,
    require,
    run,
    sum_of_ranks,
    sums_of_ranks,
    values_of,
)


@pytest.mark.namespaces
def test_a_few_faults_of_each_kind():
    require(shutil.which("nft") and shutil.which("ss"), "nftables or iproute2 is not installed")

    def starting_with(kind):
        plans = map(plan.make, itertools.count())
        return (p.seed for p in plans if p.faults[0].kind == kind and p.timeout_s == 2)

    seeds = [seed for kind in plan.KINDS for seed in itertools.islice(starting_with(kind), 2)]
    results = campaign.run(seeds, parallel=len(seeds))
    assert [result.problems for result in results if result.problems] == []
    assert {result.kind for result in results} == set(plan.KINDS)


def blamed_by(call):
    with pytest.raises(pyc10d.DistError) as failure:
        call()
    return failure.value.ranks


def test_a_shrink_tells_a_subgroup_its_cause(transport):
    def body(rank, size):
        pair = pyc10d.new_group([0, 1])
        if rank == 2:
            pyc10d.recv_object_list([None], 0)
            die()
        if rank == 0:
            pyc10d.send_object_list([None], 2)
        blamed = blamed_by(pyc10d.barrier if rank == 0 else pair.barrier)
        return blamed, pyc10d.shrink_group().shrunk_from

    assert values_of(attempt(body, 3, transport)[:2]) == [([2], [0, 1])] * 2


def test_a_subgroup_blames_the_frozen_rank_that_holds_up_its_member(transport):
    def body(rank, size):
        pair = pyc10d.new_group([0, 1], timeout=2)
        pyc10d.barrier()
        if rank == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        blamed = blamed_by(pyc10d.barrier if rank == 0 else pair.barrier)
        pyc10d.shrink_group([2])
        return blamed

    assert values_of(attempt(body, 3, transport, stuck=[2])[:2]) == [[2], [2]]


def test_new_group_ends_when_it_fails_on_another_member(transport, tmp_path):
    def body(rank, size):
        agree = subgroups._agree

        def agree_and_fail(*arguments):
            agree(*arguments)
            (tmp_path / str(rank)).touch()
            if rank == 2:
                await_file(tmp_path / "0")
                await_file(tmp_path / "1")
                die()
            if rank == 1:
                pyc10d.barrier()  # as if the death had caught it in the agreement

        subgroups._agree = agree_and_fail
        blamed = blamed_by(lambda: pyc10d.new_group([0, 1], timeout=1000))
        return blamed, pyc10d.shrink_group().shrunk_from

    assert values_of(attempt(body, 3, transport)[:2]) == [([2], [0, 1])] * 2


def test_a_reset_is_no_death_and_leaves_a_later_death_certain(network):
    first = network[0]

    def body(rank, size):
        for _ in range(3):
            pyc10d.barrier()
            if rank == 0:
                first.shell("ss -K -tn")
            with pytest.raises(pyc10d.PeerLostError) as loss:
                while True:
                    pyc10d.barrier()
            assert "died" not in str(loss.value)
            assert pyc10d.shrink_group().shrunk_from == [0, 1]
        pids = [None, None]
        pyc10d.all_gather_object(pids, os.getpid())
        time.sleep(1 if rank == 1 else 1000)
        os.kill(pids[0], signal.SIGSTOP)
        threading.Timer(1, os.kill, (pids[0], signal.SIGKILL)).start()
        assert blamed_by(pyc10d.barrier) == [0]  # its probes stay unread, so the links are reset
        return pyc10d.shrink_group().shrunk_from

    assert values_of(network.attempt(body, [0, 1])[1:]) == [[1]]


def test_a_shrink_is_tried_again_if_one_rank_is_slow_to_fail(transport):
    def body(rank, size):
        create = world.World.create_successor

        def create_and_fail_once(*arguments):
            world.World.create_successor = create
            new = create(*arguments)
            time.sleep(0.5)
            new._communicator.close()
            raise pyc10d.PeerLostError

        if rank == 2:
            world.World.create_successor = create_and_fail_once
        return pyc10d.shrink_group().shrunk_from, sum_of_ranks()

    assert run(body, 3, transport) == [([0, 1, 2], each) for each in sums_of_ranks(3)]
