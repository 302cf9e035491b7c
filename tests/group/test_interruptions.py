"""Signal handlers and finalizers that call the library from within it, and Ctrl-C."""

import contextlib
import gc
import itertools
import random
import signal
import sys
import time

import numpy as np
import pytest

import pyc10d
from pyc10d.tensor import is_grad_enabled
from support.calls import CALLS, Wire, is_right_or_loud, short_lived_job
from support.jobs import launch, run, values_of

TIMEOUT_S = 10
INNER = [
    *("blocking", "future", "custom_op", "background_custom_op", "objects", "transfers"),
    *("new_group", "shared_empty", "destroy"),
]
# One transfer would take the other's place, and the rest are "blocking" again.
OUTER = [name for name in CALLS if name not in ("transfers", "planned", "strided")]
SEVERAL_CALLS = {"custom_op", "objects", "new_group", "split_group", "shared_empty", "average"}


def each_outer(*quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in OUTER]


def inner_call(name):
    """Its result is right, or it raises without waiting for the timeout."""
    if name == "destroy":
        return pyc10d.destroy_process_group
    call, x = CALLS[name](10)
    return lambda: is_right_or_loud(call, x, 10)


def after_a_destroy(inner):
    """Any later call then lacks its default group."""
    return [ValueError] * (inner == "destroy")


@pytest.mark.parametrize("outer", each_outer("blocking", "custom_op"))
def test_a_handler_calls_the_library_while_a_call_waits(outer, tmp_path):
    count = 4 if outer == "object_transfer" else 1 << 14  # a large send waits for the handler too

    def body(rank):
        wire = Wire(tmp_path, rank)
        for inner in INNER:
            if inner == "transfers" and outer in SEVERAL_CALLS:
                continue  # rank 1 cannot send before the handler has returned
            with short_lived_job(TIMEOUT_S):
                (call, x), nested = CALLS[outer](1, count), inner_call(inner)

                def handler(*_, nested=nested):
                    wire.tell()
                    with contextlib.suppress(pyc10d.PeerLostError):
                        nested()

                wire.any()
                start = time.monotonic()
                if rank == 0:
                    signal.signal(signal.SIGALRM, handler)
                    signal.setitimer(signal.ITIMER_REAL, 0.03)
                else:
                    wire.hear()
                    time.sleep(0.01)
                is_right_or_loud(call, x, 1, after_a_destroy(inner))
                if rank == 1:
                    with contextlib.suppress(pyc10d.PeerLostError):
                        nested()
                elif pyc10d.is_initialized():  # lets rank 1 find a call that was refused here
                    with contextlib.suppress(pyc10d.DistError):
                        pyc10d.destroy_process_group()
                assert time.monotonic() - start < TIMEOUT_S / 2, inner
                wire.any()

    values_of(launch(body, 2))


class Garbage:
    """Is finalized at each collection, and makes the call at the n-th."""

    def __init__(self, n, call, outcomes):
        self.n, self.call, self.outcomes, self.cycle = n, call, outcomes, self

    def __del__(self):
        if self.outcomes:
            return
        if self.n:
            Garbage(self.n - 1, self.call, self.outcomes)
            return
        self.outcomes.append(None)
        try:
            self.call()
        except BaseException as error:
            self.outcomes.append(error)


@pytest.mark.parametrize("outer", each_outer("future"))
def test_a_finalizer_calls_the_library_at_any_point_of_a_call(outer):
    """A lone rank waits for nobody, so any wait would be for itself."""

    def body(rank):
        for inner in INNER:
            for n in itertools.count():
                with short_lived_job(TIMEOUT_S):
                    (call, x), nested, outcomes = CALLS[outer](1), inner_call(inner), []
                    gc.collect(0)
                    gc.set_threshold(1, 1 << 30, 1 << 30)
                    Garbage(n + n * n // 8, nested, outcomes)
                    is_right_or_loud(call, x, 1, after_a_destroy(inner))
                    gc.set_threshold(700)
                    outcomes.append("over")
                assert not [each for each in outcomes if isinstance(each, BaseException)], (
                    inner,
                    n,
                )
                if outcomes[0] == "over":
                    break

    values_of(launch(body, 1))


@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_in_a_wait_gives_the_arrays_back(name, tmp_path):
    def body(rank):
        wire = Wire(tmp_path, rank)
        with short_lived_job(TIMEOUT_S):
            call, x = CALLS[name](1)
            wire.any()
            if rank == 1:
                wire.hear()
                is_right_or_loud(call, x, 1)
                wire.tell()
                return
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                call()
            x[:] = -7
            wire.any()
            with pytest.raises(pyc10d.PeerLostError, match=r"[iI]nterrupt") as caught:
                pyc10d.barrier()
            assert not caught.value.group_survived
        assert (x == -7).all()

    values_of(launch(body, 2))


@pytest.mark.parametrize("name", each_outer("blocking"))
def test_ctrl_c_at_a_random_moment(name, tmp_path):
    """A handle that the interruption has cost the program is pending until the group is gone."""
    is_pending = name in ("background", "future", "tensor", "background_custom_op", "coalesced")

    def body(rank):
        wire, draws, is_armed = Wire(tmp_path, rank), random.Random(name), False

        def interrupt(*_):
            """Python may run it long after the timer's end, if another thread took the signal."""
            if is_armed:
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        for _ in range(25):
            pyc10d.init_process_group(timeout=TIMEOUT_S)
            steps = [(*CALLS[name](step, 1 << 12), step) for step in range(1, 5)]
            wire.any()
            start = time.monotonic()
            # Within Thread.start, Python can turn a KeyboardInterrupt into a RuntimeError.
            with contextlib.suppress(KeyboardInterrupt, RuntimeError):
                try:
                    is_armed, delay_s = True, 10 ** draws.uniform(-5, -2.5)
                    signal.setitimer(signal.ITIMER_REAL, delay_s * (rank == 0))
                    all(is_right_or_loud(*each) for each in steps)
                finally:
                    is_armed = False
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert is_grad_enabled()
            arrays = [x for _, x, _ in steps]
            seen = np.array(arrays)
            with contextlib.suppress(pyc10d.DistError):
                pyc10d.destroy_process_group()
            wire.any()
            assert time.monotonic() - start < TIMEOUT_S / 2
            assert is_pending or name == "batch" or np.array_equal(arrays, seen)

    values_of(launch(body, 2))


def test_a_finalizer_in_a_cycle_with_a_destroyed_group_gets_an_error():
    def body(rank, size):
        errors = []

        class Trainer:
            def __del__(self):
                try:
                    pyc10d.barrier(self.group)
                except Exception as error:
                    errors.append(str(error))

        group, trainer = pyc10d.new_group(), Trainer()
        trainer.group, trainer.cycle = group, trainer
        pyc10d.destroy_process_group(group)
        del group, trainer
        gc.collect()
        return errors

    assert all("destroyed" in message for (message,) in run(body, 2))


def test_an_exception_between_the_start_and_the_wait_frees_the_array():
    def body(rank, size):
        group, data = pyc10d.new_group(), np.full(2, 5, ">f8")  # Python steps in for this dtype

        def submit_and_raise(*arguments, submit=group._communicator.submit):
            submit(*arguments)
            raise TimeoutError

        if rank == 0:
            group._communicator.submit = submit_and_raise
            with pytest.raises(TimeoutError):
                pyc10d.all_reduce(data, group=group)
        pyc10d.barrier()
        with pytest.raises(pyc10d.DistError):
            pyc10d.all_reduce(ones := np.ones(2), group=group)
            # Rank 0's part of that call had gone out, and may arrive before the news of its end.
            assert rank == 1 and ones.tolist() == [6, 6]
            pyc10d.all_reduce(ones, group=group)
        return data.tolist()

    assert run(body, 2) == [[5, 5]] * 2


def test_ctrl_c_as_a_background_call_starts_its_thread():
    def body(_):
        def press_ctrl_c(frame, event, _):
            if event == "call" and frame.f_code.co_qualname == "Thread.start":
                raise KeyboardInterrupt

        with short_lived_job(TIMEOUT_S):
            call, _ = CALLS["background_custom_op"](1)
            sys.setprofile(press_ctrl_c)  # raising unsets it
            with pytest.raises(KeyboardInterrupt):
                call()
            with pytest.raises(pyc10d.PeerLostError, match="Interrupt"):
                pyc10d.barrier()

    values_of(launch(body, 1))
