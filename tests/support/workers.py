"""Runs a function in a job of RPC workers named w0, w1, ..."""

import gc
import time

from pyc10d import rpc
from pyc10d.rpc import current
from support.jobs import IS_FREE_THREADED, PATIENCE_S, launch, values_of


def attempt(function, size=2, transport="auto", *, stuck=(), **options):
    """Every worker runs function(rank), and then shuts down."""

    def as_worker(rank):
        chosen = {"transport": transport, "rpc_timeout": PATIENCE_S / 2} | options
        rpc.init_rpc(f"w{rank}", rpc_backend_options=rpc.TensorPipeRpcBackendOptions(**chosen))
        value = function(rank)
        if current.agent:
            rpc.shutdown()
        return value

    return launch(as_worker, size, stuck=stuck)


def drive(function, size=2, transport="auto", *, lost=(), **options):
    """Worker 0 runs function() and the others serve. Those in `lost` may die."""
    outcomes = attempt(lambda rank: None if rank else function(), size, transport, **options)
    return values_of([outcome for rank, outcome in enumerate(outcomes) if rank not in lost])[0]


def echo(value):
    return value


def reference_counts():
    return current.agent.references.counts()


def let_objects_go(*workers):
    """Free-threaded Python leaves what a thread drops to its maker's thread or the collector."""
    for worker in workers if IS_FREE_THREADED else ():
        rpc.rpc_sync(worker, gc.collect)
    time.sleep(0.01)


def await_no_references(*workers):
    for worker in workers:
        while any(rpc.rpc_sync(worker, reference_counts).values()):
            let_objects_go(*workers)
