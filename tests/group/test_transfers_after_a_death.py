import os
import signal
import time

import numpy as np
import pytest

import pyc10d
from pyc10d import PeerLostError
from support.jobs import attempt, die, launch


@pytest.mark.parametrize("way", ["blocks", "waits for any", "polls"])
def test_a_task_farm_loses_two_workers(way, transport):
    def take():
        if way == "waits for any":
            pyc10d.wait_any([work := pyc10d.irecv_object()])
            return work.result()
        while way == "polls" and not pyc10d.iprobe():
            time.sleep(0.001)
        return pyc10d.recv_object()

    def work(rank):
        while (task := pyc10d.recv_object(0)[0]) is not None:
            if rank == 2:
                die()
            pyc10d.send_object(task * task, 0)
            if rank == 3:  # what it has sent still counts
                die()

    def manage():
        tasks, busy, results, lost = list(range(20)), {}, [], []
        idle = [1, 2, 3, 4]
        while tasks or busy or len(lost) < 2:
            while tasks and idle:
                busy[worker := idle.pop()] = tasks.pop()
                try:
                    pyc10d.send_object(busy[worker], worker)
                except PeerLostError:
                    tasks.append(busy.pop(worker))
            try:
                result, status = take()
            except PeerLostError as error:
                assert error.group_survived and "died" in str(error)
                lost += error.ranks
                tasks += [busy.pop(each) for each in error.ranks if each in busy]
            else:
                results.append(result)
                del busy[status.src]
                idle.append(status.src)
        assert pyc10d.iprobe() is None
        for call in (pyc10d.send, pyc10d.recv):
            with pytest.raises(PeerLostError, match=r"rank 2 .* died, but is needed for"):
                call(np.zeros(1), 2)
        for worker in (1, 4):
            pyc10d.send_object(None, worker)
        return sorted(results), sorted(lost)

    def body(rank):
        pyc10d.init_process_group(transport=transport, keep_going=True)
        survivors = pyc10d.new_group([0, 1, 4])
        pyc10d.barrier()
        result = work(rank) if rank else manage()
        pyc10d.barrier(survivors)  # a shrink would end the others' transfers
        pyc10d.all_reduce(count := np.ones(1), group=pyc10d.shrink_group())
        return result, count[0]

    outcomes = launch(body, 5)
    assert not any(each.trace for each in outcomes), "".join(each.trace for each in outcomes)
    assert outcomes[0].value == (([task * task for task in range(20)], [2, 3]), 3)


@pytest.mark.parametrize("first_tag", [None, 9], ids=["meets a send", "meets none"])
def test_sends_that_died_with_their_rank_do_not_report_it_again(first_tag, transport):
    def body(rank):
        pyc10d.init_process_group(transport=transport, keep_going=True)
        if rank == 2:
            for _ in range(3):
                pyc10d.isend_object(bytes(100_000), 0)
            pyc10d.send_object(os.getpid(), 0, tag=1)
            pyc10d.recv_object(0)
        if rank == 1:
            return pyc10d.send_object(pyc10d.recv_object(0)[0], 0, tag=2)
        victim = pyc10d.recv_object(2, tag=1)[0]
        os.kill(victim, signal.SIGKILL)
        while os.path.exists(f"/proc/{victim}"):  # or it might still answer a CTS
            time.sleep(0.01)
        with pytest.raises(PeerLostError):
            pyc10d.recv_object(tag=first_tag)
        pyc10d.send_object("echo", 1)
        return pyc10d.recv_object(tag=None)[0]

    outcome = launch(body, 3)[0]
    assert outcome.value == "echo", outcome.trace


def test_by_default_the_group_breaks_and_says_why(transport):
    def body(rank, size):
        going, x = pyc10d.new_group(keep_going=True), np.zeros(100_000)
        polled, trigger = pyc10d.new_group(), pyc10d.new_group()
        pyc10d.barrier()
        if rank == 2:
            time.sleep(0.1)
            die()
        with pytest.raises(PeerLostError, match="died, but is needed for recv"):
            trigger.recv(x, 2)
        with pytest.raises(PeerLostError, match="may have been needed for probe"):
            while polled.iprobe() is None:
                time.sleep(0.01)
        with pytest.raises(PeerLostError, match="breaks the whole group, and so send") as caught:
            pyc10d.send(x, 1 - rank)
        assert caught.value.ranks == [2] and not caught.value.group_survived
        assert going.sendrecv(x, x, 1 - rank, 1 - rank).src == 1 - rank
        with pytest.raises(TypeError, match="keep_going must be True or False"):
            pyc10d.new_group([rank], use_local_synchronization=True, keep_going="no")

    assert [each.trace for each in attempt(body, 3, transport)] == [""] * 3
