"""What smooth random inputs do not show: ties, zeros, window geometry, dropout and clipping."""

import inspect
import itertools
import pickle

import numpy as np
import pytest

from pyc10d import tensor
from pyc10d.tensor import Tensor, clip_grad_norm_, clip_grad_value_, dropout
from support.torch_ranks import require_torch

TIED = np.array([[[0.0, 0, 0, 0], [2, -2, 2, 0], [-np.e, 1, 1, -np.e]]])


@pytest.fixture
def torch():
    require_torch()
    import torch

    return torch


def outcome(function, x):
    """The results and the gradient, as arrays."""
    result = function(x.requires_grad_())
    first, *others = result if isinstance(result, tuple) else [result]
    first.sum().backward()
    return [each.detach().numpy() for each in (first, *others, x.grad)]


def assert_same(torch, function, array):
    ours = outcome(lambda x: function(tensor, x), Tensor(array))
    theirs = outcome(lambda x: function(torch.nn.functional, x), torch.tensor(array))
    for own, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(own, other, atol=1e-12)
        assert (own.shape, own.dtype) == (other.shape, other.dtype)


@pytest.mark.torch
def test_ties_and_zeros_are_as_in_torch(torch):
    for function in [
        lambda m, x: x.max(),
        lambda m, x: x.max(2),
        lambda m, x: x.min(dim=-1, keepdim=True),
        lambda m, x: x.sum().max(0),
        lambda m, x: x.std(-1),
        lambda m, x: x.norm(2, (), True),
        # Torch gives these values for no axes too, but an infinite gradient.
        lambda m, x: x.std(()) + x.var([]) if m is tensor else x.std() + x.var(),
        lambda m, x: x.sum().var(0, correction=0) + x.sum().norm(np.inf, [-1]),
        *(lambda m, x, p=p: x.norm(p, -1) for p in (0.5, 1, 2, 3, np.inf)),
        lambda m, x: x.norm(0, -1) * x.sum(),
        lambda m, x: x.split(3, 2),
        lambda m, x: x[:, :0].split(2, 1),
        lambda m, x: x[:, :0].chunk(2, 1),
        lambda m, x: m.max_pool2d(x, 2, 1, 1, return_indices=True),
        lambda m, x: m.max_pool2d(x - np.inf, 3, 1, 1, return_indices=True),
        lambda m, x: m.conv2d(x[None][:0], x[None]),
    ]:
        assert_same(torch, function, TIED)


@pytest.mark.torch
def test_every_small_pooling_is_torchs_or_refused_as_there(torch):
    for length, kernel, stride, padding, is_ceil, flag in itertools.product(
        (1, 4, 5), (1, 2, 3, 5), (1, 2, 3), (0, 1, 2), (False, True), (False, True)
    ):
        image = np.random.default_rng(length).normal(size=(1, length, 6))
        common = kernel, stride, padding
        for function in [
            lambda m, x, a=(*common, is_ceil, flag): m.avg_pool2d(x, *a),
            lambda m, x, a=(*common, 1 + flag, is_ceil, True): m.max_pool2d(x, *a),
        ]:
            try:
                # For a window of nothing but padding, torch's backward writes out of bounds.
                is_refused = function(torch.nn.functional, torch.tensor(image))[0].isinf().any()
            except RuntimeError:
                is_refused = True
            if is_refused:
                with pytest.raises(ValueError):
                    function(tensor, Tensor(image))
            else:
                assert_same(torch, function, image)


@pytest.mark.torch
def test_clipping_is_torchs(torch):
    arrays = [np.random.default_rng(0).normal(size=s).astype("f4") for s in [(3, 2), (), (4,)]]
    for name, *arguments in [
        *(("clip_grad_norm_", limit, p) for limit in (0.5, 100) for p in (1, 2, 3.5, "inf")),
        ("clip_grad_value_", 0.2),
    ]:
        results = []
        for library, wrap in [(tensor, Tensor), (torch.nn.utils, torch.tensor)]:
            *used, unused = [wrap(x, requires_grad=True) for x in [*arrays, arrays[0]]]
            sum((each * each).sum() for each in used).backward()
            total = getattr(library, name)(iter([*used, unused]), *arguments)
            results.append([0 if total is None else total.numpy(), *(x.grad.numpy() for x in used)])
        for own, other in zip(*results, strict=True):
            np.testing.assert_allclose(own, other, rtol=1e-5)
        ours, theirs = (inspect.signature(getattr(m, name)) for m in (tensor, torch.nn.utils))
        assert list(ours.parameters) == list(theirs.parameters)


def test_clipping_counts_a_tensor_once_and_can_refuse_infinity():
    x = Tensor(np.zeros(2, "f2"), True)
    assert clip_grad_norm_(x, 1).item() == 0
    x.grad = [3000, 4000]
    assert clip_grad_norm_([x, x], 5).item() == 5000
    np.testing.assert_allclose(x.grad, [3, 4], rtol=2e-3)
    x.grad = [np.inf, 1]
    with pytest.raises(RuntimeError, match="norm is inf"):
        clip_grad_norm_(x, 1, error_if_nonfinite=True)
    assert x.grad.tolist() == [np.inf, 1]


def test_dropout():
    x = Tensor(np.ones(10_000, "f4"), True)
    result = dropout(x, 0.75, generator=np.random.default_rng(0))
    result.sum().backward()
    assert result.dtype == "f4" and set(result.tolist()) == {0, 4}
    assert result.mean().item() == pytest.approx(1, abs=0.06) and np.array_equal(x.grad, result)
    assert dropout(x, training=False) is x and dropout(x, 0) is x
    assert not dropout(x, 1).numpy().any()
    np.random.seed(0)
    first, second = dropout(x), dropout(x)
    np.random.seed(0)
    plain = Tensor(np.ones(10_000))
    assert dropout(plain, inplace=True) is plain
    assert np.array_equal(plain, first) and not np.array_equal(first, second)


def test_indices_are_the_callers_to_change_and_to_pickle():
    x = Tensor(np.array([[1.0, 2.0]]), True)
    found = x.max(1)
    assert pickle.loads(pickle.dumps(found)).indices.tolist() == [1]
    found.indices.zero_()
    found.values.sum().backward()
    assert x.grad.tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: tensor.conv2d(x[0, 0], x), ValueError, "batch, channels"),
        (lambda x: tensor.conv2d(x, x[:, :1]), ValueError, "weight must be"),
        (lambda x: tensor.conv2d(x, x, groups=3), ValueError, "groups must divide"),
        (lambda x: tensor.conv2d(x, x, np.ones(2)), ValueError, "bias must"),
        (lambda x: tensor.conv2d(x, x, stride=2, padding="same"), ValueError, "stride of 1"),
        (lambda x: tensor.conv2d(x, x, dilation=2), ValueError, "kernel spans"),
        (lambda x: tensor.max_pool2d(x, 1.5), ValueError, "kernel_size must"),
        (lambda x: tensor.avg_pool2d(x.to(int), 2), TypeError, "needs floats"),
        (lambda x: tensor.pad(x, (1,)), ValueError, "two numbers"),
        (lambda x: tensor.pad(x, (-2, -2)), ValueError, "cannot remove 4"),
        (lambda x: tensor.pad(x, (3, 0), "reflect"), ValueError, "at most 2"),
        (lambda x: tensor.pad(x, (1, 0), "edge"), ValueError, "replicate"),
        (lambda x: tensor.pad(x, (1, 0), "reflect", 1), ValueError, "no value"),
        (lambda x: tensor.einsum("ij", x), ValueError, "does not fit"),
        (lambda x: tensor.einsum("...,...", x), ValueError, "2 operands"),
        (lambda x: tensor.einsum("ii...", x), ValueError, "one length"),
        (lambda x: tensor.einsum("abcd,acbd", x, x), ValueError, "one length"),
        (lambda x: tensor.einsum("...->z", x), ValueError, "an operand's"),
        (lambda x: tensor.einsum("..i", x), ValueError, "must be letters"),
        (lambda x: x.split([1, 1], -1), ValueError, "add up to 3"),
        (lambda x: x.split(0), ValueError, "positive"),
        (lambda x: x.split(1.5), TypeError, "integer"),
        (lambda x: x.norm("nuc"), ValueError, "number or 'fro'"),
        (lambda x: x.std(0, False, correction=1), TypeError, "not both"),
        (lambda x: dropout(x, 50), ValueError, "probability"),
        (lambda x: dropout(x, inplace=True), RuntimeError, "in place"),
        (lambda x: clip_grad_norm_({"x": x}, 1), TypeError, "values"),
        (lambda x: clip_grad_norm_(iter([]), 1), ValueError, "used up"),
        (lambda x: clip_grad_value_(x, -1), ValueError, "at least 0"),
    ],
)
def test_mistakes_are_loud(call, error, message):
    with pytest.raises(error, match=message):
        call(Tensor(np.ones((1, 2, 3, 3)), True))
