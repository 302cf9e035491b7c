import threading
import tracemalloc

import numpy as np
import pytest

import pyc10d
from support.jobs import run, sum_of_ranks, sums_of_ranks
from support.samples import sample


def thing(rank):
    """Ranks differ in how many large arrays they have."""
    arrays = [sample(rank, 10_000 + n, "f8") for n in range(rank)]
    arrays += [np.frombuffer(bytes(range(8)) * count) for count in (1, 9000)]
    return {
        "rank": rank,
        "arrays": [*arrays, np.asfortranarray(np.eye(90)[:, ::-1]), np.arange(9)[::2]],
        "f": lambda: rank,
    }


def assert_is_thing(copy, rank, is_original=False):
    assert copy["rank"] == copy["f"]() == rank
    for array, original in zip(copy["arrays"], thing(rank)["arrays"], strict=True):
        assert np.array_equal(array, original) and (array.flags.writeable or is_original)


@pytest.mark.parametrize("size", [1, 3])
def test_the_collectives_on_objects(size, transport):
    def body(rank, size):
        root, gathered = size - 1, [None] * size
        pyc10d.all_gather_object(gathered, thing(rank))
        at_root = [None] * size if rank == root else None
        pyc10d.gather_object(thing(rank), at_root, dst=root)
        for r in range(size):
            assert_is_thing(gathered[r], r)
            assert_is_thing((at_root or gathered)[r], r)
        own, shared = [None], [thing(rank), rank]
        pyc10d.scatter_object_list(own, at_root, src=root)
        assert_is_thing(own[0], rank)
        pyc10d.broadcast_object_list(shared, src=root)
        assert_is_thing(*shared, is_original=rank == root)
        assert shared[1] == root

    run(body, size, transport)


def test_objects_between_two_ranks_from_several_threads(transport):
    def body(rank, size):
        senders = [
            threading.Thread(target=pyc10d.send_object_list, args=([thing(n), n], 0))
            for n in range(4 if rank else 0)
        ]
        for thread in senders:
            thread.start()
        heard = []
        for _ in range(0 if rank else 8):
            received = [None, None]
            heard.append((pyc10d.recv_object_list(received), received[1]))
            assert_is_thing(*received)
        for thread in senders:
            thread.join()
        return sorted(heard)

    assert run(body, 3, transport)[0] == [(sender, n) for sender in (1, 2) for n in range(4)]


def test_arrays_inside_objects_are_not_copied():
    def body(rank, size):
        objects = [{"weights": np.ones(2**21)} if rank == 0 else None]
        tracemalloc.start()
        pyc10d.broadcast_object_list(objects)
        return tracemalloc.get_traced_memory()[1] / objects[0]["weights"].nbytes

    sender, receiver = run(body, 2)
    assert sender < 0.1 and receiver < 1.1


@pytest.mark.deep
def test_a_pickle_of_more_than_two_billion_bytes():
    def body(rank, size):
        objects = [bytes(2**31 + 5) if rank == 0 else None, rank]
        pyc10d.broadcast_object_list(objects)
        return len(objects[0]), objects[1]

    assert run(body, 2) == [(2**31 + 5, 0)] * 2


def test_bad_objects_leave_the_group_usable():
    def body(rank, size):
        with pytest.raises(TypeError, match="pickle"):
            pyc10d.all_gather_object([None] * size, threading.Lock())
        with pytest.raises(ValueError, match="one entry per rank"):
            pyc10d.all_gather_object([], 1)
        if rank == 0:
            pyc10d.broadcast_object_list([1, 2])
        else:
            with pytest.raises(pyc10d.MismatchError, match="2 objects"):
                pyc10d.broadcast_object_list([None])
        return sum_of_ranks()

    assert run(body, 2) == sums_of_ranks(2)


def test_pickles_of_every_length_around_that_of_a_head():
    def body(rank, size):
        for length in range(440, 520):
            texts = ["x" * length, "y", "z" * (960 - length)]
            everywhere, own, box = [None] * size, [None], [texts[rank]]
            pyc10d.all_gather_object(everywhere, texts[rank])
            pyc10d.scatter_object_list(own, texts if rank == 1 else None, src=1)
            pyc10d.broadcast_object_list(box, src=2)
            assert (everywhere, own, box) == (texts, [texts[rank]], [texts[2]])
            if rank < 2:
                pyc10d.recv_object_list(own, 0) if rank else pyc10d.send_object_list(own, 1)
                assert own == texts[:1]

    run(body, 3)


def test_objects_with_more_arrays_than_a_head_can_list(transport):
    def make(rank):
        count = [70, 0, 2][rank]
        return ["x" * 600 * rank, *(np.arange(5000 + i) + rank for i in range(count))]

    def check(received, rank):
        for own, theirs in zip(make(rank), received, strict=True):
            assert np.array_equal(own, theirs)

    def body(rank, size):
        everywhere, at_root, own, box = [None] * size, [None] * size, [None], [make(rank)]
        pyc10d.all_gather_object(everywhere, make(rank))
        pyc10d.gather_object(make(rank), at_root if rank == 1 else None, dst=1)
        pyc10d.scatter_object_list(own, [make(each) for each in range(size)], src=2)
        pyc10d.broadcast_object_list(box, src=0)
        for each in range(size):
            check(everywhere[each], each)
            if rank == 1:
                check(at_root[each], each)
        check(own[0], rank)
        check(box[0], 0)
        assert everywhere[0][1].flags.writeable

    run(body, 3, transport)


@pytest.mark.parametrize("other_root", [0, None])
def test_ranks_that_gather_small_objects_to_different_places_are_told(other_root, transport):
    def body(rank, size):
        with pytest.raises(pyc10d.MismatchError, match=r"gather of objects\(root=1\)"):
            if rank == 0 or other_root is not None:
                pyc10d.gather_object(rank, None, other_root if rank else 1)
            else:
                pyc10d.all_gather_object([None] * size, rank)

    run(body, 2, transport)
