"""`spawn` on an executor whose workers are on other hosts than the caller."""

import concurrent.futures
import pickle
import queue
import socket
import subprocess
import sys

import numpy as np
import pytest

import pyc10d
from support.hosts import Network
from support.jobs import PATIENCE_S, values_of

pytestmark = pytest.mark.namespaces

WORKER = """
import pickle, sys
function, *args = pickle.load(sys.stdin.buffer)
try:
    outcome = function(*args)
except Exception as error:
    outcome = error
pickle.dump(outcome, sys.stdout.buffer)
"""


class OnHosts:
    """Runs each task in a new process, on a host that has none."""

    def __init__(self, hosts):
        self._idle, self._max_workers = queue.SimpleQueue(), len(hosts)
        self._threads = concurrent.futures.ThreadPoolExecutor(len(hosts))
        for host in hosts:
            self._idle.put(host)

    def submit(self, *task):
        def run():
            host = self._idle.get()
            command = [*host.prefix, sys.executable, "-c", WORKER]
            outcome = pickle.loads(subprocess.check_output(command, input=pickle.dumps(task)))
            self._idle.put(host)
            if isinstance(outcome, Exception):
                raise outcome
            return outcome

        return self._threads.submit(run)


def call_from_first_host(network, layout, env):
    def total(rank):
        pyc10d.all_reduce(x := np.array([rank + 1]))
        return int(x[0]), socket.gethostname()

    hosts = [network[index] for index in layout]

    def caller(_):
        executor = OnHosts(hosts)
        return pyc10d.spawn(total, len(layout), executor=executor, timeout=PATIENCE_S)

    return network.spawn(caller, [0], lambda _: env)


def test_no_rank_is_on_the_callers_host(tmp_path):
    with Network(tmp_path, 3) as network:
        (results,) = values_of(call_from_first_host(network, [1, 2], {}))
    assert results == [(3, "n02"), (3, "n03")]


def test_a_caller_that_cannot_be_reached(network):
    """Every host has the same address on docker0."""
    (outcome,) = call_from_first_host(network, [1], {"PYC10D_SOCKET_IFNAME": "docker0"})
    assert isinstance(outcome.error, pyc10d.DistNetworkError), outcome.trace
    assert "a worker on n02 cannot connect to the process that called spawn" in str(outcome.error)
