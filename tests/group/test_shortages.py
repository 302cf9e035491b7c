"""One rank runs short within a call. All later calls are right or loud, and none times out."""

import contextlib
import itertools
import resource
import socket
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import pyc10d
from support.calls import CALLS, Wire, is_right_or_loud, short_lived_job
from support.jobs import free_port, launch, values_of
from support.shortages import with_failing_allocation
from support.torch_ranks import use_torch

TIMEOUT_S = 10
WITH_FUTURES = ["future", "coalesced", "gather_coalesced"]
WITH_THREADS = [*WITH_FUTURES, "background_custom_op"]
QUICK = {"blocking", "background", "strided", "transfers"}


def each_call(quick, without=()):
    names = [name for name in CALLS if name not in without]
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in names]


def try_steps(steps, disturb, n, rank):
    """Rank 1 is disturbed in the first. Says whether it ran short, and which steps succeeded."""
    (call, x, step), was_short = steps[0], [True]
    if rank == 1:
        steps = [(lambda: was_short.append(disturb(call, n)), x, step), *steps[1:]]
    try:
        outcomes = [is_right_or_loud(*each, [Exception] * rank) for each in steps]
    except BaseException as error:
        error.add_note(f"with shortage {n}")
        raise
    return was_short[-1], outcomes


def in_turn(name, disturb, folder, count=4, is_warm=False):
    """`disturb(call, n)` makes the call with its n-th shortage, and says whether it had one.

    Each try is a job of its own, so after the first hundred they thin out.
    """

    def body(rank):
        wire, failures = Wire(folder, rank), 0
        for n in itertools.accumulate(itertools.count(), lambda n, _: n + 1 + n // 100):
            with short_lived_job(TIMEOUT_S):
                if is_warm:
                    CALLS[name](0)[0]()
                steps = [(*CALLS[name](step, count), step) for step in (1, 10)]
                wire.any()
                was_short, outcomes = try_steps(steps, disturb, n, rank)
                failures += not all(outcomes)
                if wire.any(not was_short):
                    assert all(outcomes)
                    return failures

    return values_of(launch(body, 2))[1]


@pytest.mark.parametrize("name", each_call(QUICK, without=WITH_FUTURES))
def test_each_allocation_fails_in_turn(name, tmp_path):
    pytest.importorskip("_testcapi")
    # Python's own Thread.start hangs if an allocation fails early in the new thread. So the
    # routines' thread starts beforehand, and futures, whose thread comes and goes, are left out.
    failures = in_turn(name, with_failing_allocation, tmp_path, is_warm=name in WITH_THREADS)
    assert failures or name in {*QUICK, "planned"}  # the fast path may need no memory


def with_failing_thread(call, n):
    starts, start = itertools.count(), threading.Thread.start

    def start_or_fail(thread):
        if next(starts) == n:
            raise RuntimeError("can't start new thread")
        start(thread)

    with mock.patch.object(threading.Thread, "start", start_or_fail):
        call()
    return next(starts) > n


@pytest.mark.parametrize("name", WITH_THREADS)
def test_each_python_thread_fails_in_turn(name, tmp_path):
    in_turn(name, with_failing_thread, tmp_path)


def with_little_address_space(call, n):
    """The core's allocations and its threads' stacks fail too, at a later point as n grows."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 18 + n), limits[1]))
    try:
        call()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    return False


@pytest.mark.parametrize("name", each_call({"background", "strided", "new_group"}))
def test_the_address_space_runs_out(name, tmp_path):
    in_turn(name, with_little_address_space, tmp_path, count=1 << 19)


def test_idle_strangers_leave_a_rank_its_descriptors():
    port, limit = free_port(), 128

    def body(rank):
        with contextlib.ExitStack() as stack:
            if rank == 0:
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
                only_port = {"PYC10D_PORT_RANGE": f"{port}-{port}"}
                stack.enter_context(mock.patch.dict("os.environ", only_port))
            pyc10d.init_process_group(transport="tcp", timeout=TIMEOUT_S)
            for _ in range(2 * limit * rank):
                stack.enter_context(socket.create_connection(("127.0.0.1", port), TIMEOUT_S))
            pyc10d.barrier()
            for _ in range(limit // 4):
                stack.enter_context(open(__file__))
            pyc10d.all_reduce(x := np.ones(1), group=pyc10d.new_group())
            pyc10d.barrier()
        return x[0]

    assert values_of(launch(body, 2)) == [2, 2]


def with_failing_function(call, n):
    """torch does not survive a failed allocation, so the n-th function that we enter fails."""
    entered = itertools.count(-2)  # the test's own, and the backend's outermost

    def fail(frame, event, _):
        if event == "call" and next(entered) == n and frame.f_code.co_name != "wait":
            raise MemoryError

    sys.setprofile(fail)
    try:
        call()
    finally:
        sys.setprofile(None)
    return next(entered) > n


@pytest.mark.torch
@pytest.mark.parametrize("is_async", [False, True])
def test_memory_runs_out_in_the_backend_for_torch(is_async, tmp_path, monkeypatch):
    use_torch(monkeypatch)

    def body(rank):
        import torch
        from torch.distributed import AllreduceOptions, HashStore

        from pyc10d.torch_backend.group import TorchGroup

        wire, options = Wire(tmp_path, rank), AllreduceOptions()
        options.asyncOp = is_async

        def prepare(group, step):
            tensors = [torch.full((4,), float(step))]
            if not is_async:  # with a plain tensor, that call enters no Python function
                tensors = [torch.nn.Parameter(tensors[0], requires_grad=False)]
            return lambda: group.allreduce(tensors, options).wait(), tensors[0], step

        for n in itertools.count():
            with short_lived_job(TIMEOUT_S):
                group = TorchGroup(pyc10d.group.WORLD, HashStore())
                prepare(group, 0)[0]()
                steps = [prepare(group, step) for step in (1, 10)]
                if wire.any(not try_steps(steps, with_failing_function, n, rank)[0]):
                    return n

    assert values_of(launch(body, 2))[1]
