import time

import numpy as np
import pytest

import pyc10d
from pyc10d import MismatchError, ReduceOp
from support.jobs import attempt, await_file, pyc10d_run, run, run_script


def floats(count, dtype="f4"):
    return np.ones(count, dtype)


# The usual call, the odd rank's, and what the error must show.
DISAGREEMENTS = {
    "count": (
        lambda: pyc10d.all_reduce(floats(13)),
        lambda: pyc10d.all_reduce(floats(3000001)),
        ["count=13", "count=3000001"],
    ),
    "empty": (
        lambda: pyc10d.all_reduce(floats(13)),
        lambda: pyc10d.all_reduce(floats(0)),
        ["count=13", "count=0"],
    ),
    "dtype": (
        lambda: pyc10d.all_reduce(floats(13)),
        lambda: pyc10d.all_reduce(floats(13, "i4")),
        ["float32", "int32"],
    ),
    "op": (
        lambda: pyc10d.all_reduce(floats(13)),
        lambda: pyc10d.all_reduce(floats(13), ReduceOp.MAX),
        ["SUM", "MAX"],
    ),
    "algorithm": (
        lambda: pyc10d.all_reduce(floats(13)),
        lambda: pyc10d.all_reduce(floats(13), algorithm="ring"),
        ["algorithm=ring"],
    ),
    "collective": (
        lambda: pyc10d.all_reduce(floats(13)),
        pyc10d.barrier,
        ["all_reduce", "barrier"],
    ),
    "root": (
        lambda: (pyc10d.broadcast(floats(13), 0), pyc10d.barrier()),
        lambda: (pyc10d.broadcast(floats(13), 1), pyc10d.barrier()),
        ["root=0", "root=1"],
    ),
    "opaque dtype": (
        lambda: (pyc10d.broadcast(floats(13, "M8[s]"), 0), pyc10d.barrier()),
        lambda: (pyc10d.broadcast(floats(13, "m8[s]"), 0), pyc10d.barrier()),
        ["M8[s]", "m8[s]"],
    ),
}


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("kind", DISAGREEMENTS)
def test_every_rank_is_shown_both_calls(kind, size, transport):
    usual, odd, words = DISAGREEMENTS[kind]

    def body(rank, size):
        with pytest.raises(MismatchError) as first:
            (odd if rank == 1 else usual)()
        with pytest.raises(MismatchError) as later:
            pyc10d.barrier()
        assert str(later.value) == str(first.value)
        return first.value

    for error in run(body, size, transport):
        assert 1 in error.ranks and all(word in str(error) for word in [*words, "rank 1"]), error


def test_two_ranks_that_wait_for_each_other_as_root(transport):
    outcomes = attempt(lambda rank, size: pyc10d.broadcast(floats(3), 1 - rank), 2, transport)
    assert [type(outcome.error) for outcome in outcomes] == [MismatchError] * 2


def test_a_call_refused_on_one_rank_only(transport):
    def body(rank, size):
        with pytest.raises(MismatchError, match="refused"):
            try:
                pyc10d.all_reduce([1.0] if rank == 1 else floats(1))
            except TypeError:
                pyc10d.all_reduce(floats(1))

    run(body, 3, transport)


def test_a_refused_call_counts_while_a_custom_op_goes_on_in_the_background(transport):
    def body(rank, size):
        class FailsAfterTheWork:
            def __reduce__(self):
                pyc10d.send(floats(1), 1)
                work.wait()
                raise ValueError("it cannot be pickled")

        if rank == 1:
            pyc10d.recv(floats(1), 0)
        work = pyc10d.all_reduce(floats(3), pyc10d.ReduceOp.custom(np.add), async_op=True)
        if rank == 0:
            with pytest.raises(ValueError, match="cannot be pickled"):
                pyc10d.all_gather_object([None] * size, FailsAfterTheWork())
        with pytest.raises(MismatchError, match="refused"):
            pyc10d.all_gather_object([None] * size, rank)

    run(body, 2, transport)


def test_a_late_rank_is_no_mismatch(transport):
    def body(rank, size):
        time.sleep(0.7 * rank)
        array = floats(3)
        pyc10d.all_reduce(array)
        return array.tolist()

    assert run(body, 2, transport) == [[2, 2, 2]] * 2


def test_a_mismatch_in_the_last_call_fails_the_job(transport, tmp_path):
    program = f"""
        import numpy, pyc10d
        pyc10d.init_process_group(transport="{transport}")
        pyc10d.broadcast(numpy.ones(3), pyc10d.get_rank())
    """
    done = run_script(tmp_path, program, pyc10d_run(2))
    assert done.returncode == 1 and "MismatchError" in done.stderr


@pytest.mark.parametrize("slow", [0, 1])
def test_a_broadcast_that_nobody_else_makes_fails_the_job(slow, transport, tmp_path):
    program = f"""
        import time, numpy, pyc10d
        pyc10d.init_process_group(transport="{transport}")
        pyc10d.broadcast(numpy.ones(3), 0)
        time.sleep(0.3 * (pyc10d.get_rank() == {slow}))
        if pyc10d.get_rank() == 0:
            pyc10d.broadcast(numpy.ones(7), 0)
    """
    done = run_script(tmp_path, program, pyc10d_run(2))
    assert done.returncode == 1 and "count=7" in done.stderr


@pytest.mark.parametrize("collective", ["broadcast", "scatter"])
@pytest.mark.parametrize("rounds", [2, 3])
def test_a_rank_in_another_call_cannot_spoil_what_the_root_has_staged(collective, rounds, tmp_path):
    """In a run of all_to_alls, a rank stages in the others' buffers before it has met them."""

    def body(rank, size):
        def all_to_all():
            pyc10d.all_to_all_single(np.empty(90_000), np.full(90_000, -1.0))

        for _ in range(rounds):
            all_to_all()
        sent, got = np.arange(60_000.0), np.zeros(60_000)
        if rank != 1:
            await_file(tmp_path / "staged")
            time.sleep(0.03 * (rank == 0))
        with pytest.raises(MismatchError):
            if rank == 2:
                all_to_all()
            elif collective == "broadcast":
                work = pyc10d.broadcast(sent if rank == 1 else got, 1, async_op=True)
            else:
                work = pyc10d.scatter(got, [sent] * size if rank == 1 else None, 1, async_op=True)
            try:
                work.wait()
            finally:
                (tmp_path / "staged").touch()
            assert rank == 1 or (got == sent).all()
            pyc10d.barrier()

    run(body, 3, "shm")


@pytest.mark.parametrize("late", [0, 1])
def test_of_two_ranks_that_only_give_to_each_other_the_later_is_told(late, transport, tmp_path):
    def body(rank, size):
        if rank == late:
            await_file(tmp_path / "left")
        try:
            pyc10d.gather(floats(3), None, 1 - rank)
            pyc10d.destroy_process_group()
        finally:
            (tmp_path / "left").touch()

    error = attempt(body, 2, transport)[late].error
    assert isinstance(error, MismatchError) and "root=0" in str(error)
