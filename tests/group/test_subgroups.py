import threading
import time

import numpy as np
import pytest

import pyc10d
from pyc10d import GroupMember, ReduceOp
from support.jobs import attempt, die, held, launch, run, sum_of_ranks, sums_of_ranks, values_of


def members_of(group):
    gathered = np.zeros(pyc10d.get_world_size(group), int)
    pyc10d.all_gather_into_tensor(gathered, np.array([pyc10d.get_rank()]), group)
    return gathered.tolist()


def test_ranks_are_translated(transport):
    def body(rank, size):
        assert pyc10d.group.WORLD is GroupMember.WORLD and members_of(pyc10d.group.WORLD) == [
            0,
            1,
            2,
            3,
        ]
        group, x = pyc10d.new_group([3, 1]), np.array([rank])
        if rank in (0, 2):
            assert group == GroupMember.NON_GROUP_MEMBER and pyc10d.get_rank(group) == -1
            with pytest.warns(UserWarning, match="not a member"):
                assert pyc10d.all_reduce(x, group=group, async_op=True) is None
            return x.item()
        assert members_of(group) == pyc10d.get_process_group_ranks(group) == [1, 3]
        assert pyc10d.get_global_rank(group, group.rank()) == rank
        assert pyc10d.get_group_rank(group, 3) == 1
        with pytest.raises(ValueError, match=r"\[1, 3\]"):
            pyc10d.broadcast(x, 0, group)
        for call in (
            lambda y: pyc10d.broadcast(y, 3, group),
            lambda y: pyc10d.broadcast(y, group=group, group_src=1),
            lambda y: group.broadcast(y, 1),
        ):
            call(y := x.copy())
            assert y == 3
        assert (pyc10d.recv(x, group=group) if rank == 1 else pyc10d.send(x, 1, group)) in (3, None)
        return x.item()

    assert run(body, 4, transport) == [0, 3, 2, 3]


def test_ways_to_make_groups(transport):
    def body(rank, size):
        pair, every = pyc10d.new_subgroups(2)
        assert members_of(pair) == [rank & 2, rank | 1] and every[rank // 2] is pair
        assert members_of(pyc10d.new_subgroups(1, pair)[0]) == [rank]
        assert members_of(pyc10d.new_subgroups()[0]) == [0, 1, 2, 3]
        own, _ = pyc10d.new_subgroups_by_enumeration([[0, 3], [1]])
        assert (own and members_of(own)) == [[0, 3], [1], None, [0, 3]][rank]
        assert members_of(pyc10d.new_group([2, 0, 3, 1], sort_ranks=False)) == [2, 0, 3, 1]
        assert (
            members_of(pyc10d.split_group(split_ranks=[[2, 0], [1, 3]]))
            == [[2, 0], [1, 3]][rank % 2]
        )
        for _ in range(2 if rank else 0):
            assert members_of(pyc10d.new_group([1, 2, 3], use_local_synchronization=True)) == [
                1,
                2,
                3,
            ]
        for ranks, words in [([0, 0], "twice"), ([4], "0 to 3")]:
            with pytest.raises(ValueError, match=words):
                pyc10d.new_group(ranks)
        with pytest.raises(ValueError, match="divisor"):
            pyc10d.new_subgroups(3)
        with pytest.raises(pyc10d.MismatchError, match=r"new_group\(\[0, 2\]\)"):
            pyc10d.new_group([0, 1 + rank % 2])
        return sum_of_ranks()

    assert run(body, 4, transport) == sums_of_ranks(4)


@pytest.mark.parametrize("of_subgroup", [False, True])
@pytest.mark.parametrize("bad", [{"split_ranks": [[0, 7]]}, {"timeout": "soon"}, {"backend": "x"}])
def test_a_split_that_one_rank_refuses_ends_on_the_others(bad, of_subgroup):
    def body(rank, size):
        parent = pyc10d.new_group() if of_subgroup else None
        bystander = pyc10d.new_group()
        with pytest.raises((TypeError, ValueError) if rank == 1 else pyc10d.MismatchError):
            pyc10d.split_group(
                parent, **{"split_ranks": [[0, 1], [2]]} | (bad if rank == 1 else {})
            )
        bystander.barrier()

    run(body, 3)


def test_ranks_that_split_a_subgroup_differently_are_shown_both_ways():
    def body(rank, size):
        parent = pyc10d.new_group()
        with pytest.raises(pyc10d.MismatchError, match=r"(?s)into \[0, 1\], \[2\].*into \[1, 2\]"):
            pyc10d.split_group(parent, [[1, 2]] if rank == 2 else [[0, 1], [2]])
        return members_of(pyc10d.split_group(parent, [[2, 1, 0]]))

    assert run(body, 3) == [[2, 1, 0]] * 3


def test_a_thread_for_each_group_in_any_order(transport):
    def body(rank, size):
        groups, arrays = [pyc10d.new_group() for _ in range(3)], np.ones((3, 10**5))
        threads = [
            threading.Thread(target=group.all_reduce, args=(x,))
            for group, x in zip(groups, arrays, strict=True)
        ]
        for thread in threads[:: 1 - 2 * rank]:
            thread.start()
            time.sleep(0.05)
        for thread in threads:
            thread.join()
        works = [
            group.all_reduce(x, async_op=True)
            for group, x in list(zip(groups, arrays, strict=True))[:: 1 - 2 * rank]
        ]
        assert all(work.wait() for work in works) and (arrays == 4).all()

    run(body, 2, transport)


def test_a_death_breaks_only_the_groups_that_the_rank_is_in(transport):
    def body(rank, size):
        with_it, without = pyc10d.new_group([1, 3]), pyc10d.new_group([0, 1, 2])
        pyc10d.barrier()
        if rank == 3:
            time.sleep(0.2)
            die()
        if rank == 1:
            with pytest.raises(pyc10d.PeerLostError) as loss:
                with_it.barrier()
            assert loss.value.ranks == [3]
        return members_of(without)

    assert values_of(attempt(body, 4, transport)[:3]) == [[0, 1, 2]] * 3


def test_destroyed_groups_leave_nothing_behind(transport):
    def body(rank):
        before = held()
        pyc10d.init_process_group(transport=transport)
        for turn in range(10):
            group, x = pyc10d.new_group(), np.ones(10**5)
            group.all_reduce(x, async_op=True).get_future().then(lambda _: None).wait()
            group.all_reduce(x, ReduceOp.custom(np.add), async_op=True)
            group.irecv(x.copy(), 1 - rank).wait() if rank else group.isend(x.copy(), 1)
            if turn % 2:
                pyc10d.destroy_process_group(group)
                with pytest.raises(pyc10d.DistError, match="destroyed"):
                    group.barrier()
        assert pyc10d.get_pg_count() == 6
        pyc10d.destroy_process_group()
        while held() != before:  # the thread that runs callbacks ends when it is idle
            time.sleep(0.05)

    values_of(launch(body, 2))


@pytest.mark.slow
def test_thirty_two_ranks(transport):
    def body(rank, size):
        x = np.full(10**5, rank)
        pyc10d.all_reduce(x)
        assert (x == 496).all() and members_of(None) == list(range(size))
        return sum_of_ranks()

    assert run(body, 32, transport) == sums_of_ranks(32)
