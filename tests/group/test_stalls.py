import logging
import time

import numpy as np
import pytest

import pyc10d
from pyc10d import DistTimeoutError
from support.jobs import attempt, await_file, run

WAITS = {
    "blocking": lambda rank: pyc10d.all_reduce(np.ones(3)),
    "background": lambda rank: pyc10d.all_reduce(np.ones(3), async_op=True).get_future().wait(),
    "transfer": lambda rank: pyc10d.send(np.ones(3), 0) if rank else pyc10d.recv(np.ones(3), 1),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_stalled_call_logs_who_is_missing_and_goes_on(wait, transport, tmp_path):
    def body(rank, size):
        records, handler = [], logging.Handler()
        handler.emit = lambda record: (records.append(record), (tmp_path / "logged").touch())
        logging.getLogger("pyc10d").addHandler(handler)
        if rank == 1:
            await_file(tmp_path / "logged")
        wait(rank)
        return [(record.levelname, record.getMessage()) for record in records]

    level, message = run(body, 2, transport, env={"PYC10D_STALL_SECONDS": 1})[0][0]
    assert level == "WARNING" and "rank 1" in message and "had not reached" in message


def test_monitored_barrier_names_every_missing_rank_on_every_rank(transport):
    def body(rank, size):
        pyc10d.monitored_barrier()
        time.sleep(1000 * (rank in (0, 3)))
        pyc10d.monitored_barrier(timeout=1, wait_all_ranks=True)

    for outcome in attempt(body, 4, transport, stuck=[0, 3])[1:3]:
        assert isinstance(outcome.error, DistTimeoutError) and outcome.error.ranks == [0, 3]
