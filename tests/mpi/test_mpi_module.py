"""What pyc10d.MPI does beyond mpi4py, or where a comparison with it cannot look."""

import gc
import inspect
import math
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyc10d
from pyc10d import MPI
from pyc10d.group import world
from support.jobs import die, held, launch, pyc10d_run, run_script, values_of


def run(function, size, **options):
    return values_of(launch(lambda rank: function(MPI.COMM_WORLD, rank), size, **options))


def raises(error_class, kind=MPI.Exception, match=None):
    return pytest.raises(
        kind,
        match=match,
        check=lambda error: isinstance(error, MPI.Exception) and error.error_class == error_class,
    )


def test_alone_it_starts_on_first_use(tmp_path):
    source = """
        import pyc10d.MPI
        from pyc10d import MPI
        assert MPI.Is_initialized() and MPI.Wtime() <= MPI.Wtime() and MPI.Get_processor_name()
        MPI.Init(timeout=60)  # refused once it has started
        assert (MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size) == (0, 1)
        assert MPI.COMM_SELF.sendrecv("a", 0) == "a" and not pyc10d.is_initialized()
        MPI.Finalize()
        try:
            MPI.COMM_WORLD.Barrier()
        except MPI.Exception:
            print(MPI.Is_finalized())
    """
    done = run_script(tmp_path, source)
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr


def test_abort_ends_the_job_with_its_status(tmp_path):
    source = """
        import time
        from pyc10d import MPI
        if MPI.COMM_WORLD.rank == 1:
            print("giving up")
            MPI.COMM_WORLD.Abort(7)
        time.sleep(1000)
    """
    done = run_script(tmp_path, source, pyc10d_run(2))
    assert done.returncode == 7 and "giving up" in done.stdout and "Abort(7)" in done.stderr


@pytest.mark.parametrize(
    ("feature", "call"),
    [
        ("derived datatypes", lambda: MPI.DOUBLE.Create_vector(2, 1, 3)),
        ("derived datatypes", lambda: MPI.Datatype.Create_struct([1], [0], [MPI.INT])),
        ("one-sided", lambda: MPI.Win.Create(bytearray(8), comm=MPI.COMM_WORLD)),
        ("files", lambda: MPI.File.Open(MPI.COMM_WORLD, "a", MPI.MODE_CREATE | MPI.MODE_RDWR)),
        ("spawning", lambda: MPI.COMM_SELF.Spawn("a")),
        ("intercommunicators", lambda: MPI.COMM_WORLD.Create_intercomm(0, MPI.COMM_WORLD, 1)),
        ("buffered sends", lambda: MPI.COMM_WORLD.bsend(1, 0)),
        ("persistent", lambda: MPI.COMM_WORLD.Send_init(b"", 0)),
        ("persistent", lambda: MPI.Prequest.Startall([])),
        ("picklers", lambda: MPI.pickle.__init__(repr, eval)),
        ("handles for C", lambda: MPI.COMM_WORLD.py2f()),
        ("handles for C", lambda: MPI.COMM_WORLD.handle),
    ],
)
def test_what_is_left_out_names_itself(feature, call):
    with raises(MPI.ERR_UNSUPPORTED_OPERATION, NotImplementedError, f"{feature}.*real mpi4py"):
        call()


def test_handles():
    for constant in (MPI.COMM_WORLD, MPI.COMM_NULL, MPI.SUM, MPI.DOUBLE, MPI.GROUP_EMPTY):
        assert pickle.loads(pickle.dumps(constant)) is constant
        assert type(constant)(constant) == constant != MPI.REQUEST_NULL
    assert list(inspect.signature(MPI.COMM_WORLD.Send).parameters) == ["buf", "dest", "tag"]
    assert (MPI.DOUBLE_INT.size, MPI.DOUBLE_INT.extent, MPI.INT.name) == (12, 16, "MPI_INT")
    assert MPI.Datatype.fromcode("i8") == MPI.INT64_T and MPI.Exception(MPI.ERR_TAG) == MPI.ERR_TAG
    assert MPI.Comm.Get_parent() == MPI.COMM_NULL

    info = MPI.Info.Create({"a": "1"})
    info.Set("b", "2")
    copy = info.Dup()
    info.Delete("a")
    assert (dict(copy), info.Get_nkeys(), info.Get("a")) == ({"a": "1", "b": "2"}, 1, None)
    assert MPI.Info.Create() and not MPI.INFO_NULL and "a" not in MPI.INFO_NULL


def test_a_mismatch_is_both_kinds_of_error():
    def job(comm, rank):
        for mistake in (
            lambda comm: comm.Allreduce(MPI.IN_PLACE, np.ones(3 + rank)),
            lambda comm: comm.Iallreduce(MPI.IN_PLACE, np.ones(3, "fi"[rank])).Wait(),
            lambda comm: comm.allreduce(1, [MPI.MIN, MPI.MAX][rank]),
            lambda comm: comm.reduce(1, root=rank),
            lambda comm: comm.allreduce(1) if rank else comm.Barrier(),
        ):
            with raises(MPI.ERR_NOT_SAME, pyc10d.MismatchError, "rank") as caught:
                mistake(comm.Dup())
        copy = pickle.loads(pickle.dumps(caught.value))
        assert type(copy) is caught.type and vars(copy) == vars(caught.value)
        assert str(copy) == str(caught.value)

        # A call that one rank refuses is not paired with that rank's next.
        comm = comm.Dup()
        with pytest.raises(pyc10d.MismatchError):
            if rank == 0:
                with pytest.raises(BufferError):
                    comm.Allreduce(MPI.IN_PLACE, np.ones(8)[::2])
            comm.Allreduce(MPI.IN_PLACE, np.ones(4))

    run(job, 2)


def test_a_dead_rank_is_named():
    def job(comm, rank):
        comm.Barrier()
        if rank == 1:
            comm.recv(source=0)
            die()
        request, spare = comm.irecv(source=1), comm.irecv(source=1)
        comm.send(None, 1)
        for call in (lambda: MPI.Request.Waitany([request]), comm.Barrier):
            with raises(MPI.ERR_PROC_FAILED, pyc10d.PeerLostError) as caught:
                call()
            assert caught.value.ranks == [1]
        spare.Cancel()
        assert spare.wait() is None

    outcome = launch(lambda rank: job(MPI.COMM_WORLD, rank), 2)[0]
    assert outcome.error is None, outcome.trace


def test_a_farm_can_lose_a_worker():
    def job(rank):
        MPI.Init(keep_going=True, timeout=60)
        comm = MPI.COMM_WORLD
        if rank:
            task = comm.recv(source=0)
            return die() if rank == 2 else comm.send(task + 1, 0)
        comm.send(0, 2)
        with raises(MPI.ERR_PROC_FAILED):
            comm.recv()
        return comm.sendrecv(4, 1)

    outcome = launch(job, 3)[0]
    assert outcome.value == 5, outcome.trace


def test_waitany_has_a_deadline():
    def job(rank):
        MPI.Init(timeout=1)
        with raises(MPI.ERR_OTHER, pyc10d.DistTimeoutError):
            MPI.Request.Waitany([MPI.COMM_SELF.irecv(), MPI.COMM_SELF.irecv()])
        with pytest.raises(MPI.Exception, match="before any use"):
            MPI.Init(timeout=2)

    values_of(launch(job, 1))


def test_ctrl_c_ends_a_wait():
    def job(comm, rank):
        for wait in (
            lambda comm: comm.recv(),
            lambda comm: comm.Irecv(bytearray(1)).Wait(),
            lambda comm: MPI.Request.Waitany([comm.irecv()]),
        ):
            own = comm.Dup()
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                wait(own)

    run(job, 1)


def test_receives_that_do_not_fit(transport):
    def job(comm, rank):
        status, other = MPI.Status(), 1 - rank
        for count in (4, np.int64(4)):  # the second is not for the fast path
            for receive in (comm.Recv, lambda *a: comm.Irecv(*a[:-1]).Wait(a[-1])):
                for values in (np.arange(6.0), np.ones(2, "f"), b"12345678"):
                    comm.Send(values, other, 3)
                room = np.zeros(5)
                with raises(MPI.ERR_TRUNCATE):
                    receive([room, count], other, 3, status)
                assert room.tolist() == [0, 1, 2, 3, 0] and (status.tag, status.count) == (3, 48)
                with raises(MPI.ERR_NOT_SAME, pyc10d.MismatchError, "sent float32.* float64"):
                    receive([room, count], other, 3, status)
                receive([room, count], other, 3, status)
                assert room[:1].tobytes() == b"12345678"

        # mpi4py would read or write past the ends of these.
        with pytest.raises(ValueError, match="within the buffer"):
            comm.Send([room, 6, MPI.DOUBLE], other)
        with pytest.raises(ValueError, match="within the buffer"):
            comm.Allgatherv(room[:2], [room, [2, 2], [0, 4], MPI.DOUBLE])
        with raises(MPI.ERR_TYPE):
            comm.Allgather(np.zeros(2, "l"), np.zeros(4))

    run(job, 2, env={"PYC10D_TRANSPORT": transport})


def test_requests():
    def job(comm, rank):
        other, status = 1 - rank, MPI.Status()
        request = comm.irecv(source=other, tag=1)
        assert not request.Test() and not MPI.Request.Testall([request])
        request.Cancel()
        assert request.wait(status) is None and status.Is_cancelled() and not request

        request = comm.Irecv(bytearray(1), other, 1)
        threading.Timer(0.05, request.Cancel).start()
        assert request.Wait(status) and status.Is_cancelled()

        request = comm.issend("late", other, 2)
        time.sleep(0.05)
        assert not request.Test()
        comm.Barrier()
        assert comm.mprobe(tag=2).irecv().wait(status) == "late" and status.source == other
        request.Wait()

        # A request keeps its buffer, and goes on when it is freed. An object may have any size.
        comm.Isend(np.full(1 << 17, rank), other).Free()
        request = comm.isend(bytes(1 << 20), other)
        gc.collect()
        comm.Recv(room := np.empty(1 << 17, int), other)
        assert (room == other).all() and comm.irecv().wait() == bytes(1 << 20)
        request.wait()
        with pytest.raises(TypeError, match="pickle"):
            comm.send(threading.Lock(), other)

    run(job, 2)


def test_requests_outlast_their_communicator():
    def job(comm, rank):
        made, other = comm.Dup(), 1 - rank
        group = made._group
        if rank == 0:
            requests = [made.isend(bytes(1 << 20), other), made.irecv(source=other)]
            made.Free()
        comm.Barrier()
        if rank == 0:
            assert MPI.Request.waitall(requests) == [None, 1 << 20]
        else:
            made.send(len(made.recv()), other)
            made.Free()
        comm.Dup().Free()
        assert group not in world.world_of(comm._group).groups

    run(job, 2)


def test_threads_make_communicators_at_once():
    def job(comm, rank):
        def work(index, parent):
            for step in range(4):
                # The threads come in opposite orders on the two ranks.
                time.sleep(0.002 * (index if rank else 2 - index))
                made = parent.Dup() if step % 2 else comm.Create_group(comm.group, tag=index)
                assert made.allgather(index) == [index, index]
                made.Free()

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(work, range(3), [comm.Dup() for _ in range(3)]))

    run(job, 2)


def test_a_window_on_each_host(network):
    def job(rank):
        with raises(MPI.ERR_RMA_SHARED, match="Split_type"):
            MPI.Win.Allocate_shared(8, comm=MPI.COMM_WORLD)
        host = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
        window = MPI.Win.Allocate_shared(1, comm=host)
        window.tomemory()[0] = rank
        window.Fence()
        return [window.Shared_query(each)[0][0] for each in range(host.size)]

    assert values_of(network.launch(job, [0, 1, 0])) == [[0, 2], [1], [0, 2]]


def test_shared_windows(transport):
    def job(comm, rank):
        host = comm.Split_type(MPI.COMM_TYPE_SHARED)
        window = MPI.Win.Allocate_shared(8 * rank, 8, comm=host)
        host.Free()
        np.frombuffer(window.tomemory())[:] = rank
        window.Fence()
        parts = [window.Shared_query(each) for each in range(3)]
        assert [np.frombuffer(part).tolist() for part, _ in parts] == [[], [1], [2, 2]]
        assert parts[2][0].address == parts[1][0].address + 8 and parts[2][1] == 8
        assert window.Shared_query(MPI.PROC_NULL)[0].address == parts[1][0].address
        assert window.Get_attr(MPI.WIN_SIZE) == 8 * rank
        table = np.ndarray(buffer=parts[2][0], dtype="d", shape=(2,))
        window.Free()
        assert not window and table.tolist() == [2, 2]
        assert len(MPI.Win.Allocate_shared(16).tomemory()) == 16

    run(job, 3, env={"PYC10D_TRANSPORT": transport})


def test_beside_the_native_api_and_without_leaks():
    def job(comm, rank):
        pyc10d.init_process_group()
        assert comm.allreduce(rank) == 1
        pyc10d.destroy_process_group()
        counts = []
        for _ in range(3):
            made = comm.Create_group(comm.group.Incl([1, 0])).Dup()
            assert made.sendrecv(made.rank, 1 - made.rank) == rank
            before = held()[0]
            made.Free()
            comm.Barrier()
            counts.append(before - held()[0])
        assert min(counts) > 0

        # Both edges of a ring of two lead to one rank, and a block comes by the opposite edge.
        ring = comm.Create_cart([2], [True])
        assert ring.neighbor_alltoall([(rank, "l"), (rank, "r")]) == [(1 - rank, s) for s in "rl"]

        for number in (True, 2**53 + 1, -(2**2000), np.float32(0.1), np.int64(2**62), math.inf):
            for result in (comm.allreduce(number, MPI.MAX), comm.scan(number, MPI.MIN)):
                assert result == number and type(result) is type(number)

        # Only some of the ranks have an array that is large enough to reduce as a buffer.
        assert (comm.allreduce(np.ones(5000) if rank else 2.0) == 3).all()

        sent, came = np.array([rank, rank + 0.5]), np.zeros(2)
        layout = ([1, 1], [8, 0]), [MPI.DOUBLE] * 2
        comm.Alltoallw([sent, *layout], [came, *layout])
        assert came.tolist() == [1.5 - rank / 2, 0.5 - rank / 2]

    run(job, 2)


@pytest.mark.torch
def test_tensors():
    def job(comm, rank):
        import torch

        comm.Allreduce(torch.ones(3), total := torch.zeros(3))
        comm.Bcast([half := torch.full([2], rank + 1, dtype=torch.bfloat16), MPI.BYTE])
        assert total.tolist() == [2] * 3 and half.tolist() == [1] * 2
        with pytest.raises(KeyError):
            comm.Allreduce(MPI.IN_PLACE, half)

    run(job, 2)


@pytest.mark.deep
def test_more_blocks_than_the_fast_path_keeps_on_its_stack():
    def job(comm, rank):
        comm.Alltoallv(np.arange(33) * rank, came := np.zeros(33, int))
        assert came.tolist() == [rank * each for each in range(33)]

    run(job, 33)
