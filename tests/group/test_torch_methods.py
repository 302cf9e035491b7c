"""ProcessGroup under torch's spellings, without torch."""

import threading
from datetime import timedelta

import numpy as np
import pytest

import pyc10d
from pyc10d import ReduceOp
from support.jobs import run

LIMIT = timedelta(seconds=60)


def of(rank):
    return np.arange(6.0) + 10 * rank


def gives(work, expected):
    assert isinstance(work, pyc10d.Work)
    np.testing.assert_equal(work.result(), expected)


def test_every_form_of_every_call():
    def body(rank, size):
        group, every = pyc10d.group.WORLD, [of(each) for each in range(size)]
        last, total, is_root = every[-1], sum(every), rank == 1

        def blanks(count=size, length=6):
            return [np.zeros(length) for _ in range(count)]

        options = pyc10d.AllreduceOptions()
        options.reduceOp, options.timeout = pyc10d.reduce_op.MAX, LIMIT
        gives(group.allreduce([of(rank)], options), [last])
        gives(group.allreduce(tensors=[of(rank)], opts=options), [last])
        gives(group.allreduce([of(rank)]), [total])
        gives(group.allreduce(of(rank), ReduceOp.MAX, LIMIT), [last])
        gives(group.allreduce(of(rank), op=ReduceOp.custom(np.maximum)), [last])
        assert group.allreduce([of(rank)], pyc10d.AllreduceOptions(asyncOp=False)).is_completed()
        highest = pyc10d.AllreduceCoalescedOptions(reduceOp=ReduceOp.MAX)
        gives(group.allreduce_coalesced([of(rank), -of(rank)], highest), [last, -of(0)])

        gives(group.broadcast([of(rank)]), [of(0)])
        gives(group.broadcast([of(rank)], pyc10d.BroadcastOptions(rootRank=1)), [of(1)])
        gives(group.broadcast(of(rank), root=1), [of(1)])
        gives(group.broadcast(of(rank), 1, LIMIT), [of(1)])
        lowest = pyc10d.ReduceOptions(rootRank=1, reduceOp=ReduceOp.MIN)
        gives(group.reduce([of(rank)], lowest), [of(0 if is_root else rank)])
        gives(group.reduce(of(rank), 1, timeout=LIMIT), [total if is_root else of(rank)])

        gives(group.allgather([blanks()], [of(rank)], pyc10d.AllgatherOptions()), every)
        gives(group.allgather(blanks(), input_tensor=of(rank), timeout=LIMIT), every)
        whole = np.concatenate(every)
        gives(group.all_gather_single(0 * whole, of(rank), pyc10d.AllgatherOptions()), [whole])
        gives(group._allgather_base(0 * whole, of(rank)), [whole])
        gives(group._reduce_scatter_base(np.zeros(6), whole), [size * of(rank)])
        rows = [blanks(2) for _ in range(size)]
        group.allgather_coalesced(rows, [of(rank), -of(rank)]).wait()
        np.testing.assert_equal(rows, [[each, -each] for each in every])
        pair = blanks(2, whole.size)
        gives(group.all_gather_single_coalesced(pair, [of(rank), -of(rank)]), [whole, -whole])

        to_one, from_one = pyc10d.GatherOptions(rootRank=1), pyc10d.ScatterOptions(rootRank=1)
        gives(group.gather([blanks()] * is_root, [of(rank)], to_one), every * is_root)
        gives(group.gather(blanks() * is_root, of(rank), 1), every * is_root)
        gives(group.scatter(blanks(1), [every] * is_root, from_one), [of(rank)])
        gives(group.scatter(np.zeros(6), every * is_root, root=1), [of(rank)])

        summing, mine = pyc10d.ReduceScatterOptions(), size * of(rank)
        gives(group.reduce_scatter(blanks(1), [every], summing), [mine])
        gives(group.reduce_scatter_single(np.zeros(6), whole, summing), [mine])
        gives(group.reduce_scatter_tensor_coalesced(blanks(2), [whole, -whole]), [mine, -mine])

        gives(group.alltoall(blanks(), every, pyc10d.AllToAllOptions()), [of(rank)] * size)
        tiled = [np.tile(of(rank), size)]
        gives(group.alltoall_base(0 * whole, whole, [], []), tiled)
        gives(group.all_to_all_single(0 * whole, whole, [6] * size, [6] * size, LIMIT), tiled)
        gives(group.barrier(pyc10d.BarrierOptions()), [])
        gives(group.barrier(LIMIT), [])

        after, before = (rank + 1) % size, (rank - 1) % size
        sends = [group.send([of(rank)], after, tag) for tag in (1, 2)]
        gives(group.recv(blanks(1), srcRank=before, tag=2), [of(before)])
        assert group.recv_anysource(blanks(1), 1).source_rank() == before
        assert all(each.wait() for each in sends)

        # Our own forms stay as they are, also where they take the path through Python.
        assert group.barrier(False, LIMIT) is group.barrier(timeout=LIMIT) is None
        assert group.broadcast(x := of(rank), np.int64(1)) is None and (x == of(1)).all()
        return group.group_name, pyc10d.new_group().group_name

    (names,) = set(run(body, 3))
    assert names[0] != names[1]


def test_bad_arguments_are_refused_and_counted():
    def body(rank, size):
        group, x = pyc10d.group.WORLD, np.ones(2)
        for call, kind, text in [
            (lambda: group.allreduce([x, x]), ValueError, "list of one"),
            (lambda: group.allreduce(), TypeError, "lacks its tensor"),
            (lambda: group.allreduce([x], pyc10d.BarrierOptions()), TypeError, "reduceOp"),
            (lambda: group.allreduce([x], root=0), TypeError, "op, timeout"),
            (lambda: group.allreduce(x, ReduceOp.custom(np.add), LIMIT), ValueError, "set_timeout"),
            (lambda: group.broadcast([1.0, 2.0], 0), TypeError, "list"),
            (lambda: group.broadcast([x], pyc10d.BroadcastOptions(rootRank=2)), ValueError, "rank"),
            (lambda: group.reduce([x], pyc10d.ReduceOptions(rootTensor=1)), ValueError, "rootTen"),
            (lambda: group.all_gather_single_coalesced([], []), ValueError, "one or more"),
            (lambda: group.set_timeout(0), ValueError, "longer than zero"),
            (lambda: setattr(pyc10d.AllreduceOptions(), "op", 0), AttributeError, "op"),
        ]:
            with pytest.raises(kind, match=text):
                call()
        # A bad pair is found before any is started.
        with pytest.raises(ValueError):
            group.all_gather_single_coalesced([whole := np.zeros(4), np.zeros(3)], [x, x])
        group.barrier()
        assert not whole.any()
        with pytest.raises(pyc10d.MismatchError):
            if rank == 0:
                with pytest.raises(ValueError):
                    group.allreduce([x, x])
            group.allreduce([x]).wait()

    run(body, 2)


def test_timeouts_abort_and_shutdown():
    def body(rank, size):
        x, short = np.ones(2), timedelta(milliseconds=200)
        collective, transfer, one_call, aborted, closed = (pyc10d.new_group() for _ in range(5))
        collective.set_timeout(short)
        transfer.set_timeout(0.2)
        if rank == 0:
            for call in (
                lambda: collective.all_reduce(x),
                lambda: transfer.recv(x, 1),
                lambda: one_call.allreduce([x], pyc10d.AllreduceOptions(timeout=short)).wait(),
            ):
                with pytest.raises(pyc10d.DistTimeoutError, match=r"0\.2 s"):
                    call()
        pyc10d.barrier()
        if rank == 0:
            threading.Timer(0.05, aborted.abort).start()
        with pytest.raises(pyc10d.PeerLostError, match="aborted"):
            aborted.recv(x, 1 - rank)

        work = closed.allreduce([y := np.ones(2)])
        closed.shutdown()
        assert work.is_completed() and y.tolist() == [2, 2]
        with pytest.raises((pyc10d.DistError, ValueError), match="destroyed"):
            closed.barrier()
        pyc10d.destroy_process_group(closed)
        pyc10d.group.WORLD.shutdown()
        pyc10d.destroy_process_group()

    run(body, 2)


def test_what_programs_ask():
    def body(rank, size):
        for op in ReduceOp.__members__.values():
            assert getattr(pyc10d.reduce_op, op.name) is op
            try:
                pyc10d.all_reduce(np.ones(1, complex), op(2) if op is ReduceOp.PREMUL_SUM else op)
            except TypeError:
                assert not pyc10d.supports_complex(op)
            else:
                assert pyc10d.supports_complex(op)
        assert pyc10d.get_backend_config() == f"cpu:{pyc10d.get_default_backend_for_device('cpu')}"
        with pytest.raises(ValueError, match="cuda"):
            pyc10d.get_default_backend_for_device("cuda")
        for name, answer in [("ucc", pyc10d.is_ucc_available), ("xccl", pyc10d.is_xccl_available)]:
            assert answer() == pyc10d.is_backend_available(name)

    run(body, 1)
