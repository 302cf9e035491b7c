"""SGD, Adam and AdamW, in one process."""

import importlib.util
import inspect
import pickle

import numpy as np
import pytest

from pyc10d.optim import SGD, Adam, AdamW
from pyc10d.tensor import Tensor, cross_entropy, no_grad
from support.jobs import require

SHAPES = [(3, 2), (), (4,)]
CASES = [
    (SGD, {}),
    (SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    (SGD, {"lr": 0.1, "momentum": 0.8, "nesterov": True, "maximize": True, "weight_decay": 0.2}),
    (Adam, {}),
    (Adam, {"lr": 0.1, "betas": (0.5, 0.6), "eps": 1e-3, "amsgrad": True}),
    (Adam, {"lr": 0.1, "weight_decay": 0.3, "maximize": True}),
    (Adam, {"lr": 0.1, "weight_decay": 0.3, "decoupled_weight_decay": True}),
    (AdamW, {}),
    (AdamW, {"lr": 0.1, "weight_decay": 0.3, "amsgrad": True, "maximize": True}),
]


@pytest.fixture
def torch():
    require(importlib.util.find_spec("torch"), "torch is not installed")
    return importlib.import_module("torch")


def leaves(shapes=SHAPES, dtype=np.float64):
    random = np.random.default_rng(0)
    return [Tensor(random.normal(size=shape).astype(dtype), True) for shape in shapes]


def descend(optimizer, parameters, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        sum(each.sin().sum() for each in parameters).backward()
        optimizer.step()


@pytest.mark.parametrize("kind", [SGD, Adam, AdamW])
@pytest.mark.torch
def test_the_arguments_are_torchs(torch, kind):
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(each).parameters.values()]
        for each in (kind, getattr(torch.optim, kind.__name__))
    )
    assert ours == theirs


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-5)])
@pytest.mark.parametrize(("kind", "options"), CASES)
@pytest.mark.torch
def test_every_step_is_torchs(torch, kind, options, dtype, tolerance):
    ours, random = leaves(dtype=dtype), np.random.default_rng(1)
    theirs = [torch.tensor(each.numpy(), requires_grad=True) for each in ours]
    optimizers = [
        make([{"params": some[:2]}, {"params": some[2], "lr": 0.03}], **options)
        for make, some in ((kind, ours), (getattr(torch.optim, kind.__name__), theirs))
    ]
    for _ in range(20):
        given = [
            random.normal(size=s).astype(dtype) if random.random() < 0.8 else None for s in SHAPES
        ]
        for mine, other, gradient in zip(ours, theirs, given, strict=True):
            mine.grad = None if gradient is None else gradient.copy()
            other.grad = None if gradient is None else torch.tensor(gradient)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.9
        for mine, other, gradient in zip(ours, theirs, given, strict=True):
            assert np.allclose(mine, other.detach().numpy(), tolerance, tolerance)
            assert gradient is None or np.array_equal(mine.grad, gradient)


@pytest.mark.parametrize(("kind", "options"), CASES)
def test_a_checkpoint_resumes_bit_for_bit(kind, options):
    first = leaves()
    optimizer = kind(first, **options)
    descend(optimizer, first, 3)
    saved, second = optimizer.state_dict(), pickle.loads(pickle.dumps(first))
    descend(optimizer, first, 3)
    resumed = kind(second)
    resumed.load_state_dict(pickle.loads(pickle.dumps(saved)))
    descend(resumed, second, 3)
    assert all(map(np.array_equal, first, second))


def test_a_checkpoint_that_does_not_fit_changes_nothing():
    parameters = leaves()
    source = Adam(parameters, lr=0.5)
    descend(source, parameters, 1)
    saved = source.state_dict()
    for optimizer, given, message in [
        (Adam(leaves()), saved | {"version": 2}, "format 2"),
        (Adam(leaves()), {"state": {}, "param_groups": []}, "no 'version'"),
        (Adam(leaves()), None, "no 'version'"),
        (SGD(leaves()), saved, "saved by Adam"),
        (Adam(leaves()[:2]), saved, r"hold \[3\] parameters"),
        (Adam(leaves([(3, 2), (), (5,)])), saved, r"parameter 2 has the shape \(5,\)"),
    ]:
        before = optimizer.state_dict()
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(given)
        assert optimizer.state_dict() == before


def test_a_closure_is_recorded_and_zero_grad_can_keep_the_memory():
    x = Tensor(np.array([3.0]), requires_grad=True)
    optimizer = SGD([x], lr=0.25)

    def closure():
        (loss := (x * x).sum()).backward()
        return loss

    with no_grad():
        assert optimizer.step(closure).item() == 9
    optimizer.zero_grad(set_to_none=False)
    assert (x.tolist(), x.grad.tolist()) == ([1.5], [0])


def test_a_step_between_forward_and_backward_is_noticed():
    (x,) = leaves([(2,)])
    loss = (x * x).sum()
    descend(SGD([x]), [x], 1)
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda x: SGD(x), TypeError, "list of tensors"),
        (lambda x: SGD({x}), TypeError, "order"),
        (lambda x: SGD([]), ValueError, "empty"),
        (lambda x: SGD([x.numpy()]), TypeError, "numpy.ndarray"),
        (lambda x: SGD([x + 1]), ValueError, "leaf"),
        (lambda x: SGD([{"params": x}, {"params": [x]}]), ValueError, "twice"),
        (lambda x: SGD([{"lr": 1}]), TypeError, "'params'"),
        (lambda x: SGD([{"params": x, "lr": -1}]), ValueError, "lr must be at least 0"),
        (lambda x: SGD([x], lr="1e-3"), TypeError, "lr must be a number"),
        (lambda x: SGD([x], nesterov=True), ValueError, "momentum"),
        (lambda x: SGD([x], differentiable=True), ValueError, "differentiable"),
        (lambda x: Adam([x], lr=np.nan), ValueError, "lr must"),
        (lambda x: Adam([x], betas=0.9), TypeError, "two numbers"),
        (lambda x: Adam([x], betas=(0.9, 1)), ValueError, "below 1"),
    ],
)
def test_mistakes_are_loud(make, error, message):
    with pytest.raises(error, match=message):
        make(leaves()[0])


def test_an_embedding_model_learns_sums_modulo_five():
    table, hidden, head = parameters = leaves([(5, 8), (16, 32), (32, 5)])
    pairs = np.indices((5, 5)).reshape(2, -1).T
    optimizer = Adam(parameters, lr=0.05)
    for _ in range(150):
        optimizer.zero_grad()
        scores = (table[pairs].flatten(1) @ hidden).relu() @ head
        cross_entropy(scores, pairs.sum(1) % 5).backward()
        optimizer.step()
    assert np.array_equal(scores.argmax(1), pairs.sum(1) % 5)
