"""Workers that join and leave, in a job that has no world size."""

import os
import signal
import threading
import time

import numpy as np
import pytest

import pyc10d
from pyc10d import autograd, rpc
from pyc10d.rpc import admission, membership
from pyc10d.tensor import Tensor
from support.jobs import PATIENCE_S, await_file, die, free_port, held, spawn, values_of
from support.torch_ranks import require_torch
from support.workers import await_no_references, echo


@pytest.fixture
def url(request, tmp_path):
    if getattr(request, "param", "tcp") == "file":
        return f"file://{tmp_path}/job"
    return f"tcp://127.0.0.1:{free_port()}"


at_both_places = pytest.mark.parametrize("url", ["tcp", "file"], indirect=True)


def join(url, rank, name=None, timeout=PATIENCE_S / 2, **options):
    options = {"init_method": url, "rpc_timeout": PATIENCE_S / 2} | options
    chosen = rpc.TensorPipeRpcBackendOptions(**options)
    rpc.init_rpc(name or f"w{rank}", rank=rank, rpc_backend_options=chosen, timeout=timeout)


def names():
    return [each.name for each in rpc.get_worker_infos()]


def await_names(*expected):
    while names() != list(expected):
        time.sleep(0.01)


def play(*parts, lost=(), env=None):
    """Runs each function on a process of its own."""
    environment = {"PYC10D_JOB_KEY": "secret"} | (env or {})
    outcomes = spawn(lambda index: parts[index](), len(parts), lambda _: environment, stuck=lost)
    return values_of([each for index, each in enumerate(outcomes) if index not in lost])


@at_both_places
def test_workers_join_call_and_leave(url, tmp_path, transport):
    def first():
        before = held()
        join(url, 0, transport=transport)
        assert rpc.get_worker_infos() == [rpc.WorkerInfo("w0", 0)]
        with pytest.raises(ValueError, match="no worker 'w70'; there are w0"):
            rpc.rpc_sync("w70", echo, (1,))
        (tmp_path / "started").touch()
        await_file(tmp_path / "joined")
        assert names() == ["w0", "w70"] and rpc.get_worker_info(70).name == "w70"
        kept = rpc.remote(70, np.arange, (3,))
        assert kept.owner() == rpc.WorkerInfo("w70", 70) and kept.to_here().sum() == 3
        (tmp_path / "called").touch()
        await_names("w0")
        for call in (kept.to_here, rpc.rpc_async("w70", echo, (1,)).wait):
            with pytest.raises(pyc10d.PeerLostError, match=r"'w70' \(rank 70") as caught:
                call()
            assert caught.value.ranks == [70]
        with pytest.raises(ValueError, match="no worker 'w70'"):
            rpc.get_worker_info("w70")
        await_file(tmp_path / "left")
        rpc.shutdown()
        while held() != before:
            time.sleep(0.01)

    def second():
        await_file(tmp_path / "started")
        join(url, 70, transport=transport)
        (tmp_path / "joined").touch()
        x = Tensor(np.ones(2), requires_grad=True)
        with autograd.context() as context_id:
            autograd.backward(context_id, [rpc.rpc_sync("w0", lambda x: (3 * x).sum(), (x,))])
            assert autograd.get_gradients(context_id)[x].tolist() == [3, 3]
        assert rpc.RRef(1).is_owner()
        await_file(tmp_path / "called")
        rpc.shutdown()
        (tmp_path / "left").touch()

    play(first, second)
    assert not list(tmp_path.glob("job*"))


def test_the_rank_and_the_place_may_come_from_the_environment(tmp_path):
    def worker(rank):
        os.environ["RANK"] = str(rank)
        rpc.init_rpc()
        if rank:
            assert rpc.rpc_sync("worker0", names) == ["worker0", "worker1"]
            rpc.shutdown()
            return (tmp_path / "left").touch()
        await_file(tmp_path / "left")
        rpc.shutdown()

    variables = {"MASTER_ADDR": "localhost", "MASTER_PORT": free_port()}
    play(lambda: worker(0), lambda: worker(1), env=variables)


def test_workers_that_start_at_once_at_a_file_make_one_job(tmp_path):
    def worker(rank):
        join(f"file://{tmp_path}/job", rank)
        await_names("w1", "w2", "w3", "w4")
        assert [rpc.rpc_sync(other, rpc.get_worker_info).id for other in (1, 4)] == [1, 4]
        (tmp_path / str(rank)).touch()
        for other in range(1, 5):
            await_file(tmp_path / str(other))
        rpc.shutdown()

    play(*(lambda rank=rank: worker(rank) for rank in range(1, 5)))


@at_both_places
@pytest.mark.parametrize("end", [die, rpc.shutdown], ids=["dies", "leaves"])
def test_the_first_worker_goes_and_is_replaced(url, tmp_path, end):
    def first():
        join(url, 0)
        await_file(tmp_path / "held")
        end()

    def second():
        # The replacement comes while this worker is about to take over the rendezvous.
        serve = admission.Server._run
        admission.Server._run = lambda server: (time.sleep(0.3), serve(server))
        join(url, 1)
        await_names("w0", "w1")
        old, pid = rpc.remote("w0", np.ones, (2,)), rpc.rpc_sync("w0", os.getpid)
        old.to_here()
        (tmp_path / "held").touch()
        await_names("w1")
        (tmp_path / "gone").touch()
        await_names("w0", "w1")
        assert rpc.rpc_sync("w0", os.getpid) != pid
        # Neither here nor on the replacement does the reference lead to the replacement.
        for call in (old.to_here, lambda: rpc.rpc_sync("w0", lambda r: r.to_here(), (old,))):
            with pytest.raises(pyc10d.PeerLostError):
                call()
        (tmp_path / "done").touch()
        rpc.shutdown()

    def replacement():
        await_file(tmp_path / "gone")
        join(url, 0)
        assert names() == ["w0", "w1"]
        await_file(tmp_path / "done")
        rpc.shutdown()

    play(first, second, replacement, lost=[0])


KEPT = []


def keep(reference):
    KEPT.append(reference)


def kept():
    return KEPT[-1]


def test_what_a_worker_held_is_freed_when_it_goes(url, tmp_path):
    def owner():
        join(url, 0)
        for rank in (1, 2, 3):
            await_names("w0", f"w{rank}")
            rpc.rpc_sync(rank, keep, (rpc.RRef(np.ones(3)),))
            (tmp_path / f"given{rank}").touch()
            await_no_references("w0")
            (tmp_path / f"freed{rank}").touch()
        rpc.shutdown()

    def holder(rank, end):
        if rank > 1:
            await_file(tmp_path / f"freed{rank - 1}")
        join(url, rank)
        await_file(tmp_path / f"given{rank}")
        assert kept().to_here().sum() == 3
        end()

    ends = {1: die, 2: rpc.shutdown, 3: lambda: rpc.shutdown(graceful=False)}
    play(owner, *(lambda item=item: holder(*item) for item in ends.items()), lost=[1])


def test_leaving_waits_for_the_calls_from_and_to_the_worker(url, tmp_path):
    def answer_after_leaving_has_begun():
        (tmp_path / "serving").touch()
        await_file(tmp_path / "unlisted")
        time.sleep(0.1)
        return "served"

    def stayer():
        join(url, 0)
        await_names("w0", "w1")
        answer = rpc.rpc_async("w1", answer_after_leaving_has_begun)
        await_names("w0")
        with pytest.raises(pyc10d.PeerLostError):
            rpc.rpc_sync("w1", echo, (1,))
        (tmp_path / "unlisted").touch()
        assert answer.wait() == "served"
        rpc.shutdown()

    def leaver():
        join(url, 1)
        await_file(tmp_path / "serving")
        own = rpc.rpc_async("w0", lambda: time.sleep(0.1) or rpc.rpc_sync("w1", echo, (7,)))
        rpc.shutdown()
        assert own.value() == 7

    play(stayer, leaver)


@pytest.mark.slow
def test_a_frozen_worker_holds_up_neither_joining_nor_leaving(url, tmp_path):
    def first():
        membership._HEARD_S = 0.2
        join(url, 0)
        await_file(tmp_path / "done")
        rpc.shutdown()

    def frozen():
        join(url, 1)
        (tmp_path / "draft").write_text(str(os.getpid()))
        (tmp_path / "draft").rename(tmp_path / "pid")
        await_file(tmp_path / "done")
        rpc.shutdown()

    def late():
        await_file(tmp_path / "pid")
        os.kill(pid := int((tmp_path / "pid").read_text()), signal.SIGSTOP)
        join(url, 2)
        with pytest.raises(pyc10d.DistTimeoutError, match="'w1'"):
            rpc.shutdown(timeout=0.3)
        join(url, 2, rpc_timeout=0.3)
        rpc.shutdown()
        join(url, 3)
        answer = rpc.rpc_async("w1", echo, (5,))
        os.kill(pid, signal.SIGCONT)
        assert answer.wait() == 5
        while rpc.rpc_sync("w1", names) != ["w0", "w1", "w3"]:
            time.sleep(0.01)
        (tmp_path / "done").touch()
        rpc.shutdown()

    play(first, frozen, late)


@at_both_places
@pytest.mark.slow
def test_a_newcomer_that_does_not_fit_is_told_why(url, tmp_path):
    def member():
        join(url, 0)
        (tmp_path / "started").touch()
        await_file(tmp_path / "done")
        rpc.shutdown()

    def newcomer():
        await_file(tmp_path / "started")
        for error, message, rank, options in [
            (pyc10d.MismatchError, "name 'w0' is taken", 1, {"name": "w0", "timeout": 1.9}),
            (pyc10d.MismatchError, "rank 0 is taken", 0, {"name": "other"}),
            (pyc10d.MismatchError, "transport auto", 1, {"transport": "tcp"}),
            (ValueError, "0 or more", -2, {}),
        ]:
            with pytest.raises(error, match=message):
                join(url, rank, **options)
        with pytest.raises(pyc10d.MismatchError, match="join and leave"):
            join(f"{url}?world_size=2", 1)
        os.environ["PYC10D_JOB_KEY"] = "another"
        with pytest.raises(pyc10d.AuthenticationError):
            join(url, 1)
        os.environ["PYC10D_JOB_KEY"] = "secret"
        join(url, 1)
        assert names() == ["w0", "w1"]
        (tmp_path / "done").touch()
        rpc.shutdown()

    play(member, newcomer)


def test_a_forked_child_does_not_keep_the_port(url, tmp_path):
    def first():
        join(url, 0)
        if os.fork() == 0:
            await_file(tmp_path / "done")
            os._exit(0)
        await_names("w0", "w1")
        rpc.shutdown()
        (tmp_path / "left").touch()

    def second():
        join(url, 1)
        await_file(tmp_path / "done")
        rpc.shutdown()

    def third():
        await_file(tmp_path / "left")
        try:
            join(url, 2)
            assert names() == ["w1", "w2"]
        finally:
            (tmp_path / "done").touch()
        rpc.shutdown()

    play(first, second, third)


@pytest.mark.torch
def test_beside_a_process_group_of_torch_on_the_same_port(url):
    require_torch()

    def worker(rank):
        import torch.distributed as dist

        dist.init_process_group("gloo", url, rank=rank, world_size=2)
        join(url, rank)
        dist.barrier()
        assert rpc.rpc_sync(1 - rank, names) == ["w0", "w1"]
        dist.barrier()
        rpc.shutdown()
        dist.barrier()

    play(lambda: worker(0), lambda: worker(1), env={"GLOO_SOCKET_IFNAME": "lo"})


def test_without_rank_0_nobody_starts_a_job_at_a_port(url):
    def worker():
        with pytest.raises(pyc10d.DistTimeoutError, match="rank 0"):
            join(url, 1, timeout=0.2)
        with pytest.raises(ValueError, match="MASTER_ADDR"):
            rpc.init_rpc(rank=0)

    play(worker)


@pytest.mark.slow
def test_calls_and_references_go_on_while_workers_come_and_go(url, tmp_path):
    def server():
        join(url, 0)
        while len(list(tmp_path.glob("done*"))) < 3:
            for worker in rpc.get_worker_infos():
                try:
                    assert rpc.rpc_sync(worker, lambda r: r.to_here(), (rpc.RRef(4),)) == 4
                except pyc10d.PeerLostError:
                    assert worker.id != 0
        await_names("w0")
        await_no_references("w0")
        rpc.shutdown()

    def client(rank):
        for turn in range(15):
            join(url, rank)
            keep(made := rpc.remote("w0", echo, (turn,)))
            assert made.to_here() == turn
            rpc.shutdown(graceful=turn % 3 > 0)
        assert threading.active_count() == 1
        (tmp_path / f"done{rank}").touch()

    play(server, *(lambda rank=rank: client(rank) for rank in (1, 2, 3)))


@pytest.mark.parametrize("place", ["port", "file"])
def test_workers_of_two_hosts(network, tmp_path, place):
    def worker(rank):
        if rank:
            await_file(tmp_path / f"joined{rank - 1}")
        join("tcp://n01:29500" if place == "port" else f"file://{tmp_path}/job", rank)
        (tmp_path / f"joined{rank}").touch()
        if rank == 0:
            await_names("w0", "w1", "w2")
            rpc.shutdown()
            return (tmp_path / "left").touch()
        await_file(tmp_path / "left")
        await_names("w1", "w2", "w3")
        assert [rpc.rpc_sync(other, echo, (other,)) for other in (1, 2, 3)] == [1, 2, 3]
        (tmp_path / f"done{rank}").touch()
        for other in (1, 2, 3):
            await_file(tmp_path / f"done{other}")
        rpc.shutdown()

    def in_turn(rank):
        if rank == 3:
            await_file(tmp_path / "left")
        worker(rank)

    variables = {"PYC10D_JOB_KEY": "secret"} | {"PYC10D_SOCKET_IFNAME": "eth0" * (place == "file")}
    values_of(network.spawn(in_turn, [0, 1, 0, 1], lambda _: variables))
