"""DataParallel takes the steps that one process would take on all the data."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pyc10d
from pyc10d.optim import SGD
from pyc10d.parallel import DataParallel
from pyc10d.tensor import Tensor, mse_loss
from support.jobs import PATIENCE_S, pyc10d_run, run

STEPS, PARTS = 4, 2


def model(seed):
    rng = np.random.default_rng(seed)
    shapes = {"w1": (5, 8), "b1": (8,), "gain": (), "never": (3,), "w2": (8, 8)}
    shapes |= {f"head{index}": (8, 2) for index in range(3)}
    weights = {name: Tensor(rng.normal(0, 0.5, shape), True) for name, shape in shapes.items()}
    return weights | {"frozen": Tensor(rng.normal(size=8)), "tied": weights["w2"]}


def loss_of(weights, step, part, rank):
    """Ranks use different heads, and in some steps nobody uses one."""
    rng = np.random.default_rng([step, part, rank])
    hidden = (rng.normal(size=(6, 5)) @ weights["w1"] + weights["b1"] + weights["frozen"]).tanh()
    hidden = (hidden @ weights["w2"]).tanh() @ weights["tied"] * weights["gain"]
    return mse_loss(hidden @ weights[f"head{(step + rank * part) % 3}"], rng.normal(size=(6, 2)))


def train(weights, backward):
    # Momentum and decay move a weight whose gradient is zero, but not one that has none.
    trained = [weight for name, weight in weights.items() if name not in ("tied", "frozen")]
    optimizer = SGD(trained, lr=0.05, momentum=0.9, weight_decay=0.1)
    for step in range(STEPS):
        optimizer.zero_grad()
        for part in range(PARTS):
            backward(step, part)
        optimizer.step()
    return {name: weight.numpy() for name, weight in weights.items()}


@pytest.mark.parametrize(
    ("size", "defers", "options", "error"),
    [
        (1, False, {}, 1e-12),
        (2, False, {"bucket_cap_mb": 0}, 1e-12),
        (3, True, {"bucket_cap_mb": 0.0003}, 1e-12),
        (2, True, {"compression": "float16"}, 2e-3),
    ],
)
def test_weights_match_a_single_process(size, defers, options, error):
    def job(rank, size):
        weights = model(seed=rank)
        parallel = DataParallel(dict(reversed(weights.items())) if rank else weights, **options)

        def backward(step, part):
            with parallel.no_sync() if defers and part == 0 else contextlib.nullcontext():
                loss_of(weights, step, part, rank).backward()

        return train(weights, backward)

    lone = model(seed=0)
    expected = train(
        lone, lambda *at: (sum(loss_of(lone, *at, rank) for rank in range(size)) / size).backward()
    )
    results = run(job, size)
    for weights in results:
        for name in expected:
            np.testing.assert_allclose(weights[name], expected[name], rtol=0, atol=error)
            assert np.array_equal(weights[name], results[0][name])


def ones(*shape, dtype="f8"):
    return Tensor(np.ones(shape, dtype), requires_grad=True)


def test_buckets_travel_while_backward_goes_on():
    """The pass stops halfway, until the last layer's bucket has been averaged."""

    def job(rank, size):
        first, last = ones(2, 2), ones(2, 2)
        parallel = DataParallel([first, last], bucket_cap_mb=0)
        hidden = first * 2

        def pause(_):
            bucket = parallel._reducer._buckets[0]
            bucket.finish()
            assert (bucket.views[0] == 2).all()

        hidden.register_hook(pause)
        (last @ hidden * rank).sum().backward()
        assert (last.grad.numpy() == 2).all()

    run(job, 2)


def test_no_sync_synchronize_hooks_and_close():
    def job(rank, size):
        weight, narrow, outsider = ones(), ones(dtype="f4"), ones()
        parallel = DataParallel(iter([weight, narrow]))
        with parallel.no_sync():
            for _ in range(rank + 1):
                (weight * 2).backward()
        assert weight.grad.item() == 2 * (rank + 1)
        parallel.synchronize()
        assert weight.grad.item() == 3 and narrow.grad is None

        weight.requires_grad_(False).requires_grad_(True)
        weight.register_hook(lambda gradient: gradient * 10)
        if rank:
            (weight + narrow + outsider).backward()
            assert outsider.grad.item() == 1
        else:
            parallel.synchronize()
        assert (weight.grad.item(), narrow.grad.item()) == (5, 0.5)

        parallel.close()
        (weight * rank).backward()
        assert weight.grad.item() == 5 + 10 * rank
        with pytest.raises(RuntimeError, match="closed"):
            parallel.synchronize()
        DataParallel([weight])

    run(job, 2)


def test_differing_models_are_named_and_the_group_goes_on():
    def job(rank, size):
        tied = ones(2)
        for usual, odd, message in [
            ([ones(2, 3)], [ones(3, 2)], "[0] is float64[2, 3] on rank 0, but float64[3, 2] on"),
            ([ones(2)], [ones(2, dtype="f4")], "but float32[2] on rank 2"),
            ([tied], [tied, ones()], "parameters[1] is missing on rank 0"),
            ({"a": tied}, {"b": tied}, "parameters['a'] is float64[2] on rank 0, but missing"),
            ([tied, ones(2)], [tied, tied], "the same tensor as parameters[0]"),
            ([tied, ones()], [tied, Tensor(1.0)], "without gradient"),
        ]:
            with pytest.raises(pyc10d.MismatchError, match=re.escape(message)) as caught:
                DataParallel(odd if rank == 2 else usual)
            assert caught.value.ranks == [2]
        with pytest.raises(pyc10d.MismatchError, match="bucket_cap_mb"):
            DataParallel([tied], bucket_cap_mb=rank)
        DataParallel([tied])

    run(job, 3)


def fail(_):
    raise ZeroDivisionError


def test_passes_that_do_not_belong_together_are_not_averaged():
    def job(rank, size):
        twins, group = [ones(2), ones(2)], pyc10d.new_group()
        for twin in twins:
            DataParallel([twin], group)
        with pytest.raises(pyc10d.MismatchError, match="same backward passes"):
            twins[rank].sum().backward()

        first, last = ones(), ones()
        DataParallel([first, last], bucket_cap_mb=0)

        def failing_pass():
            hidden = first * 2
            hidden.register_hook(fail)
            with pytest.raises(ZeroDivisionError):
                (hidden * last).backward()

        failing_pass()
        (first * last * rank).backward()
        assert first.grad.item() == last.grad.item() == 0.5
        if rank:
            failing_pass()
        with pytest.raises(pyc10d.MismatchError):
            (first * last).backward()

    run(job, 2)


def test_bad_input():
    def job(rank, size):
        taken, frozen = ones(), Tensor(1.0)
        DataParallel([taken, frozen])
        for parameters, options, kind, message in [
            ([np.ones(2)], {}, TypeError, r"parameters\[0\] is a numpy.ndarray"),
            ([ones() * 2], {}, ValueError, "computed from"),
            ([], {}, ValueError, "no parameter needs"),
            ([Tensor(np.broadcast_to(1.0, 2), True)], {}, ValueError, "read-only"),
            ([taken], {}, ValueError, "another DataParallel"),
            ([ones()], {"bucket_cap_mb": -1}, ValueError, "at least 0"),
            ([ones()], {"bucket_cap_mb": "1"}, TypeError, "a number"),
            ([ones()], {"compression": "int8"}, ValueError, "compression"),
        ]:
            with pytest.raises(kind, match=message):
                DataParallel(parameters, **options)
        hidden, inner = taken * 2, taken * 3
        hidden.register_hook(lambda _: inner.backward())
        with pytest.raises(RuntimeError, match="one at a time"):
            hidden.backward()
        with pytest.raises(RuntimeError, match="needs a gradient now"):
            (taken * frozen.requires_grad_()).backward()

    run(job, 1)


@pytest.mark.slow
def test_the_digits_example_learns():
    example = Path(__file__).parents[2] / "examples/parallel_digits.py"
    command = [*pyc10d_run(2), sys.executable, example]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0, done.stderr
    (accuracy,) = re.findall(r"test accuracy (\S+)%", done.stdout)
    assert float(accuracy) >= 95


def test_synchronize_that_raises_on_one_rank_is_not_paired_with_its_next():
    def job(rank, size):
        weight = ones(2)
        parallel = DataParallel([weight], compression="float16")
        if rank:
            weight.grad = np.full(2, 1e9)
            with np.errstate(over="raise"), pytest.raises(FloatingPointError):
                parallel.synchronize()
        weight.grad = np.ones(2)
        with pytest.raises(pyc10d.MismatchError):
            parallel.synchronize()

    run(job, 2)
